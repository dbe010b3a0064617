"""Twenty networks from twenty fields, each after a published design. They are only for scoring: never train on them."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def conv(rank, c_in, c_out, size=3, stride=1, gap=1, groups=1, norm="BatchNorm", activation=nn.ReLU):
    """Return a convolution with its norm and activation."""
    layer = getattr(nn, f"Conv{rank}d")(c_in, c_out, size, stride, gap * (size // 2), gap, groups, bias=False)
    return nn.Sequential(layer, getattr(nn, f"{norm}{rank}d")(c_out, affine=True), activation())


def mlp(*widths, activation=nn.ReLU):
    return nn.Sequential(*[layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())][:-1])


def repeated(count, make):
    return nn.Sequential(*map(make, range(count)))


def attend(q, k, v, **options):
    """Return attention with heads 64 wide over sequences of shape (batch, tokens, width)."""
    heads = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2)


class Residual(nn.Sequential):
    def __init__(self, *layers, shortcut=None, scale=1):
        super().__init__(nn.Sequential(*layers), shortcut or nn.Identity())
        self.scale = scale

    def forward(self, x):
        branch, shortcut = (path(x) for path in self)
        return shortcut + (branch if self.scale == 1 else self.scale * branch)


class Concat(nn.Sequential):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


class SelfAttention(nn.Module):
    def __init__(self, width, causal=False):
        super().__init__()
        self.causal, self.qkv, self.out = causal, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        return self.out(attend(*self.qkv(x).chunk(3, -1), is_causal=self.causal))


def conformer(width=256):
    """Conformer (Gulati et al., 2020), without relative positions, turns mel frames into CTC log-probabilities."""

    def block(_):
        halves = (mlp(width, 4 * width, width, activation=nn.SiLU) for _ in range(2))
        first, last = (Residual(nn.LayerNorm(width), half, scale=0.5) for half in halves)
        gate = nn.Conv1d(width, 2 * width, 1), nn.GLU(1)
        in_time = nn.Conv1d(width, width, 31, padding=15, groups=width), nn.BatchNorm1d(width), nn.SiLU()
        local = Swap(), *gate, *in_time, nn.Conv1d(width, width, 1), Swap()
        mixers = Residual(nn.LayerNorm(width), SelfAttention(width)), Residual(nn.LayerNorm(width), *local)
        return nn.Sequential(first, *mixers, last, nn.LayerNorm(width))

    subsample = nn.Conv2d(1, width, 3, 2), nn.ReLU(), nn.Conv2d(width, width, 3, 2), nn.ReLU()
    frames = Swap(), nn.Flatten(2), nn.Linear(19 * width, width)
    return nn.Sequential(*subsample, *frames, repeated(12, block), nn.Linear(width, 1025), nn.LogSoftmax(-1))


class LlamaBlock(nn.Module):
    def __init__(self, width, length, kv_width=192, inner=1536):
        super().__init__()
        self.norms = repeated(2, lambda _: nn.RMSNorm(width, 1e-5))
        self.q, self.k, self.v, self.out = (nn.Linear(width, n, False) for n in (width, kv_width, kv_width, width))
        self.gate, self.up = nn.Linear(width, inner, False), nn.Linear(width, inner, False)
        self.down = nn.Linear(inner, width, False)
        angles = torch.arange(length)[:, None, None] * 1e4 ** -(torch.arange(64) % 32 / 32)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotate(self, x):
        heads = x.unflatten(-1, (-1, 64))
        first, second = heads.chunk(2, -1)
        return (heads * self.cos + torch.cat([-second, first], -1) * self.sin).flatten(2).type_as(x)

    def forward(self, x):
        y = self.norms[0](x)
        q, k = self.rotate(self.q(y)), self.rotate(self.k(y))
        x = x + self.out(attend(q, k, self.v(y), is_causal=True, enable_gqa=True))
        y = self.norms[1](x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def llama(width=576, words=32000):
    """A small Llama (Touvron et al., 2023) with grouped queries scores the next token at each position."""
    blocks = repeated(12, lambda _: LlamaBlock(width, 1024))
    return nn.Sequential(nn.Embedding(words, width), blocks, nn.RMSNorm(width, 1e-5), nn.Linear(width, words, False))


class Translator(nn.Module):
    """The base Transformer (Vaswani et al., 2017) scores a translation given its source."""

    def __init__(self, length=48):
        super().__init__()
        self.words, self.transformer = nn.Embedding(37000, 512), nn.Transformer(batch_first=True)
        self.places = nn.Parameter(torch.randn(length, 512))
        self.future = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, ids):
        source, target = (part * 512**0.5 + self.places for part in self.words(ids).chunk(2, 1))
        return F.linear(self.transformer(source, target, tgt_mask=self.future, tgt_is_causal=True), self.words.weight)


class Yolo(nn.Module):
    """YOLOv3 (Redmon and Farhadi, 2018) predicts boxes and their classes at three scales."""

    def __init__(self):
        super().__init__()
        layer = partial(conv, 2, activation=partial(nn.LeakyReLU, 0.1))

        def stage(c, depth):
            blocks = repeated(depth, lambda _: Residual(layer(c, c // 2, 1), layer(c // 2, c)))
            return nn.Sequential(layer(c // 2, c, 3, 2), blocks)

        def scale(c_in, c):
            neck = layer(c_in, c, 1), repeated(2, lambda _: nn.Sequential(layer(c, 2 * c), layer(2 * c, c, 1)))
            return nn.Sequential(*neck), nn.Sequential(layer(c, 2 * c), nn.Conv2d(2 * c, 255, 1))

        self.fine = nn.Sequential(layer(3, 32), stage(64, 1), stage(128, 2), stage(256, 8))
        self.middle, self.coarse = stage(512, 8), stage(1024, 4)
        necks, heads = zip(scale(1024, 512), scale(768, 256), scale(384, 128), strict=True)
        self.necks, self.heads = nn.ModuleList(necks), nn.ModuleList(heads)
        self.ups = nn.ModuleList(nn.Sequential(layer(c, c // 2, 1), nn.Upsample(scale_factor=2)) for c in (512, 256))

    def forward(self, images):
        middle = self.middle(fine := self.fine(images))
        scales = [self.necks[0](self.coarse(middle))]
        for up, neck, skip in zip(self.ups, self.necks[1:], (middle, fine), strict=True):
            scales.append(neck(torch.cat([up(scales[-1]), skip], 1)))
        return torch.cat([head(x).flatten(2) for head, x in zip(self.heads, scales, strict=True)], 2)


def volume_unet():
    """The 3D nnU-Net (Isensee et al., 2021) labels the organs in a patch of a CT scan."""
    layer = partial(conv, 3, norm="InstanceNorm", activation=nn.LeakyReLU)

    def level(c, below, *deeper):
        inner = layer(c, below, 3, 2), layer(below, below), level(below, *deeper) if deeper else nn.Identity()
        branch = nn.Sequential(*inner, nn.ConvTranspose3d(below, c, 2, 2))
        return nn.Sequential(Concat(branch, nn.Identity()), layer(2 * c, c), layer(c, c))

    return nn.Sequential(layer(1, 32), layer(32, 32), level(32, 64, 128, 256, 320), nn.Conv3d(32, 14, 1))


def esrgan():
    """The six-block generator of Real-ESRGAN (Wang et al., 2021) enlarges an image four times."""
    plain, leaky = partial(nn.Conv2d, kernel_size=3, padding=1), nn.LeakyReLU(0.2)

    def dense(_):
        grow = (Concat(nn.Identity(), nn.Sequential(plain(c, 32), leaky)) for c in (64, 96, 128, 160))
        return Residual(*grow, plain(192, 64), scale=0.2)

    trunk = Residual(repeated(6, lambda _: Residual(repeated(3, dense), scale=0.2)), plain(64, 64))
    ups = repeated(2, lambda _: nn.Sequential(nn.Upsample(scale_factor=2), plain(64, 64), leaky))
    return nn.Sequential(plain(3, 64), trunk, ups, plain(64, 64), leaky, plain(64, 3))


class DiffusionTransformer(nn.Module):
    """DiT-S/2 (Peebles and Xie, 2023) predicts the noise in a latent image at a given time step."""

    def __init__(self, width=384, depth=12):
        super().__init__()
        self.patches, self.places = nn.Conv2d(4, width, 2, 2), nn.Parameter(torch.randn(256, width))
        self.step, self.condition = nn.Buffer(torch.randn(1, 1, 256)), mlp(256, width, width, activation=nn.SiLU)
        self.norm, self.head = nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, 32)
        self.modulations = repeated(2 * depth, lambda _: nn.Linear(width, 3 * width))
        pairs = ((SelfAttention(width), mlp(width, 4 * width, width, activation=nn.GELU)) for _ in range(depth))
        self.branches = nn.ModuleList(branch for pair in pairs for branch in pair)

    def forward(self, latents):
        x = self.patches(latents).flatten(2).mT + self.places
        condition = F.silu(self.condition(self.step.repeat(len(x), 1, 1)))
        for modulation, branch in zip(self.modulations, self.branches, strict=True):
            shift, scale, gate = modulation(condition).chunk(3, -1)
            x = x + gate * branch(self.norm(x) * (1 + scale) + shift)
        return F.pixel_shuffle(self.head(self.norm(x)).mT.unflatten(2, (16, 16)), 2)


class Average(nn.Sequential):
    def forward(self, x):
        first, *others = (branch(x) for branch in self)
        return sum(others, first) / len(self)


def hifi_gan():
    """The V1 generator of HiFi-GAN (Kong et al., 2020) turns mel frames into a waveform."""

    def unit(width, size, gap):
        wide, narrow = (nn.Conv1d(width, width, size, 1, d * (size // 2), d) for d in (gap, 1))
        return Residual(nn.LeakyReLU(0.1), wide, nn.LeakyReLU(0.1), narrow)

    def stage(width, rate):
        branches = (nn.Sequential(*(unit(width, size, gap) for gap in (1, 3, 5))) for size in (3, 7, 11))
        up = nn.ConvTranspose1d(2 * width, width, 2 * rate, rate, rate // 2)
        return nn.Sequential(nn.LeakyReLU(0.1), up, Average(*branches))

    stages = map(stage, (256, 128, 64, 32), (8, 8, 2, 2))
    return nn.Sequential(nn.Conv1d(80, 512, 7, 1, 3), *stages, nn.LeakyReLU(), nn.Conv1d(32, 1, 7, 1, 3), nn.Tanh())


class PatchForecaster(nn.Module):
    """PatchTST (Nie et al., 2023), with layer norms, forecasts each series from patches of its own past."""

    def __init__(self, width=128, patches=41):
        super().__init__()
        self.embed, self.places = nn.Linear(16, width), nn.Parameter(torch.randn(patches, width))
        self.encoder = repeated(3, lambda _: nn.TransformerEncoderLayer(width, 16, 256, 0.2, "gelu", batch_first=True))
        self.head = nn.Linear(patches * width, 96)

    def forward(self, series):
        mean, spread = series.mean(-1, keepdim=True), series.std(-1, keepdim=True) + 1e-5
        patches = ((series - mean) / spread).flatten(0, 1).unfold(1, 16, 8)
        forecast = self.head(self.encoder(self.embed(patches) + self.places).flatten(1))
        return forecast.unflatten(0, series.shape[:2]) * spread + mean


class RadianceField(nn.Module):
    """NeRF (Mildenhall et al., 2020) renders each ray's colour from samples along it."""

    def __init__(self, width=256, samples=192):
        super().__init__()
        self.depths, self.octaves = nn.Buffer(torch.linspace(2, 6, samples)), nn.Buffer(2.0 ** torch.arange(10))
        self.early, self.late = mlp(63, *[width] * 5), mlp(width + 63, *[width] * 3)
        self.density, self.features, self.colour = mlp(width, 1), mlp(width, width), mlp(width + 27, 128, 3)

    def encode(self, x, octaves):
        angles = (x[..., None] * self.octaves[:octaves]).flatten(-2)
        return torch.cat([x, angles.sin(), angles.cos()], -1)

    def forward(self, rays):
        origins, directions = rays[:, None].chunk(2, -1)
        points = self.encode(origins + directions * self.depths[:, None], 10)
        x = self.late(torch.cat([self.early(points).relu(), points], -1)).relu()
        views = self.encode(directions, 4).expand(-1, len(self.depths), -1)
        colours = self.colour(torch.cat([self.features(x), views], -1)).sigmoid()
        thickness = self.density(x).relu() * (4 / len(self.depths))
        return ((thickness - thickness.cumsum(1)).exp() * (1 - (-thickness).exp()) * colours).sum(1)


class SpyNet(nn.Module):
    """SPyNet (Ranjan and Black, 2017) refines optical flow from coarse to fine by warping one frame to the other."""

    def __init__(self):
        super().__init__()
        widths = list(pairwise((8, 32, 64, 32, 16, 2)))
        levels = ([layer for a, b in widths for layer in (nn.Conv2d(a, b, 7, 1, 3), nn.ReLU())] for _ in range(5))
        self.levels = nn.ModuleList(nn.Sequential(*layers[:-1]) for layers in levels)

    def forward(self, pair):
        flow = torch.zeros_like(pair[:, :2, ::32, ::32])
        for level, factor in zip(self.levels, (16, 8, 4, 2, 1), strict=True):
            first, second = F.avg_pool2d(pair, factor).chunk(2, 1)
            flow = F.interpolate(flow, scale_factor=2, mode="bilinear")
            ys, xs = (torch.linspace(-1, 1, side, device=pair.device) for side in flow.shape[2:])
            grid = torch.stack([xs + flow[:, 0], ys[:, None] + flow[:, 1]], -1)
            flow = flow + level(torch.cat([first, F.grid_sample(second, grid, align_corners=True), flow], 1))
        return flow


class DynamicGraph(nn.Module):
    """DGCNN (Wang et al., 2019) labels each point of a cloud by convolving over its nearest neighbours."""

    def __init__(self):
        super().__init__()
        self.edges = nn.ModuleList(nn.Sequential(conv(2, 2 * c, 64, 1), conv(2, 64, 64, 1)) for c in (3, 64, 64))
        self.summary = conv(1, 192, 1024, 1)
        self.head = nn.Sequential(conv(1, 1216, 512, 1), conv(1, 512, 256, 1), nn.Conv1d(256, 13, 1))

    def forward(self, x):
        stages = []
        for edges in self.edges:
            nearest = (2 * x.mT @ x - x.square().sum(1, keepdim=True)).topk(20).indices
            neighbours = x.gather(2, nearest.flatten(1)[:, None].expand(-1, x.shape[1], -1)).unflatten(2, (-1, 20))
            centres = x[..., None].expand_as(neighbours)
            stages.append(x := edges(torch.cat([neighbours - centres, centres], 1)).amax(-1))
        local = torch.cat(stages, 1)
        overall = self.summary(local).amax(2, keepdim=True).expand(-1, -1, local.shape[2])
        return self.head(torch.cat([local, overall], 1))


def alpha_go(width=256):
    """AlphaGo Zero (Silver et al., 2017) gives a Go position's move probabilities and value."""
    blocks = (Residual(conv(2, width, width), conv(2, width, width, activation=nn.Identity)) for _ in range(19))
    policy = nn.Sequential(conv(2, width, 2, 1), nn.Flatten(), nn.Linear(722, 362), nn.LogSoftmax(1))
    value = nn.Sequential(conv(2, width, 1, 1), nn.Flatten(), mlp(361, 256, 1), nn.Tanh())
    return nn.Sequential(conv(2, 17, width), *(nn.Sequential(b, nn.ReLU()) for b in blocks), Concat(policy, value))


def c3d():
    """C3D (Tran et al., 2015), with batch norms, recognises the action in a clip of sixteen frames."""
    early = conv(3, 3, 64), nn.MaxPool3d((1, 2, 2)), conv(3, 64, 128)
    late = (nn.Sequential(nn.MaxPool3d(2), conv(3, a, b), conv(3, b, b)) for a, b in pairwise((128, 256, 512, 512)))
    return nn.Sequential(*early, *late, nn.MaxPool3d(2, padding=(0, 1, 1)), nn.Flatten(), mlp(8192, 4096, 4096, 101))


class MeshGraphNet(nn.Module):
    """MeshGraphNets (Pfaff et al., 2021) steps a fluid forward by passing messages along the edges of a mesh."""

    def __init__(self, nodes=1900, width=128, depth=15):
        super().__init__()

        def update(c_in):
            return nn.Sequential(mlp(c_in, width, width, width), nn.LayerNorm(width))

        self.receivers = nn.Buffer(torch.arange(nodes).repeat_interleave(6))
        self.senders = nn.Buffer((self.receivers + torch.tensor([-39, -38, -1, 1, 38, 39]).repeat(nodes)) % nodes)
        self.nodes, self.edges, self.head = update(11), update(3), mlp(width, width, width, 3)
        self.steps = repeated(depth, lambda _: nn.ModuleList([update(3 * width), update(2 * width)]))

    def ends(self, x):
        return x.index_select(1, self.senders), x.index_select(1, self.receivers)

    def forward(self, state):
        offsets = torch.sub(*self.ends(state[..., :2]))
        x, edges = self.nodes(state), self.edges(torch.cat([offsets, offsets.norm(dim=-1, keepdim=True)], -1))
        for on_edges, on_nodes in self.steps:
            edges = edges + on_edges(torch.cat([edges, *self.ends(x)], -1))
            x = x + on_nodes(torch.cat([x, torch.zeros_like(x).index_add_(1, self.receivers, edges)], -1))
        return self.head(x)


class NextItem(nn.Module):
    """SASRec (Kang and McAuley, 2018) scores every item as the next in a user's history."""

    def __init__(self, width=128):
        super().__init__()
        self.items, self.places = nn.Embedding(26745, width), nn.Parameter(torch.randn(200, width))
        branches = (b for _ in range(2) for b in (SelfAttention(width, causal=True), mlp(width, width, width)))
        self.encoder = nn.Sequential(*(Residual(nn.LayerNorm(width), b, nn.Dropout(0.2)) for b in branches))

    def forward(self, ids):
        return F.linear(self.encoder(self.items(ids) + self.places)[:, -1], self.items.weight)


class NoiseSuppressor(nn.Module):
    """NSNet2 (Braun and Tashev, 2020) masks the noise in a spectrogram of speech."""

    def __init__(self):
        super().__init__()
        self.window, self.embed = nn.Buffer(torch.hann_window(512).sqrt()), nn.Linear(257, 400)
        self.memory, self.gains = nn.GRU(400, 400, 2, batch_first=True), mlp(400, 600, 600, 257)

    def forward(self, audio):
        magnitudes = torch.stft(audio, 512, 256, window=self.window, return_complex=True).abs().mT
        return magnitudes * self.gains(self.memory(self.embed((magnitudes + 1e-6).log()).relu())[0]).sigmoid()


def deeplab():
    """DeepLabv3 (Chen et al., 2017) on MobileNetV2, without its image pooling, labels each pixel of a scene."""
    layer = partial(conv, 2, activation=nn.ReLU6)

    def block(c_in, c_out, stride, gap):
        wide = layer(c_in, 6 * c_in, 1), layer(6 * c_in, 6 * c_in, 3, stride, gap, groups=6 * c_in)
        return (Residual if c_in == c_out else nn.Sequential)(*wide, layer(6 * c_in, c_out, 1, activation=nn.Identity))

    stem = layer(3, 32, 3, 2), layer(32, 32, groups=32), layer(32, 16, 1, activation=nn.Identity)
    widths = 16, 24, 24, 32, 32, 32, 64, 64, 64, 64, 96, 96, 96, 160, 160, 160, 320
    blocks = (block(a, b, 2 if a < b <= 64 else 1, 2 if a == 160 else 1) for a, b in pairwise(widths))
    pyramid = Concat(conv(2, 320, 256, 1), *(conv(2, 320, 256, gap=gap) for gap in (6, 12, 18)))
    head = conv(2, 1024, 256, 1), nn.Conv2d(256, 21, 1), nn.Upsample(scale_factor=16, mode="bilinear")
    return nn.Sequential(*stem, *blocks, pyramid, *head)


def ecg_net():
    """The residual network of Ribeiro et al. (2020) finds six abnormalities in a twelve-lead electrocardiogram."""

    def block(c_in, c_out):
        layers = conv(1, c_in, c_out, 17), nn.Dropout(0.2), nn.Conv1d(c_out, c_out, 17, 4, 8, bias=False)
        shortcut = nn.Sequential(nn.MaxPool1d(4), nn.Conv1d(c_in, c_out, 1, bias=False))
        return nn.Sequential(Residual(*layers, shortcut=shortcut), nn.BatchNorm1d(c_out), nn.ReLU(), nn.Dropout(0.2))

    blocks = (block(*pair) for pair in pairwise((64, 128, 196, 256, 320)))
    return nn.Sequential(conv(1, 12, 64, 17), *blocks, nn.Flatten(), nn.Linear(5120, 6), nn.Sigmoid())


def inpainter():
    """The completion network of Iizuka et al. (2017) fills the masked part of an image."""
    down = (nn.Sequential(conv(2, c, 2 * c, 3, 2), conv(2, 2 * c, 2 * c)) for c in (64, 128))
    dilated = (conv(2, 256, 256, gap=gap) for gap in (1, 2, 4, 8, 16, 1, 1))
    first, second = ((nn.ConvTranspose2d(2 * c, c, 4, 2, 1), nn.BatchNorm2d(c), nn.ReLU()) for c in (128, 64))
    up = *first, conv(2, 128, 128), *second, conv(2, 64, 32)
    return nn.Sequential(conv(2, 4, 64, 5), *down, *dilated, *up, nn.Conv2d(32, 3, 3, 1, 1), nn.Sigmoid())


def ids(*shape):
    return torch.empty(shape, dtype=torch.int64, device="meta")


# Each field's network, its input, its layout, and its precisions in inference and in training.
NETWORKS = {
    "speech recognition": (conformer, (8, 1, 1000, 80), "nchw", "fp16", "amp-bf16"),
    "language modelling": (llama, ids(2, 1024), "nchw", "bf16", "amp-bf16"),
    "translation": (Translator, ids(32, 96), "nchw", "fp16", "amp-fp16"),
    "object detection": (Yolo, (8, 3, 416, 416), "nhwc", "fp16", "amp-fp16"),
    "medical volumes": (volume_unet, (1, 1, 80, 96, 96), "nchw", "fp16", "amp-fp16"),
    "super-resolution": (esrgan, (4, 3, 64, 64), "nchw", "fp16", "fp32"),
    "image generation": (DiffusionTransformer, (16, 4, 32, 32), "nchw", "bf16", "amp-bf16"),
    "vocoding": (hifi_gan, (8, 80, 32), "nchw", "fp32", "fp32"),
    "forecasting": (PatchForecaster, (32, 21, 336), "nchw", "fp32", "fp32"),
    "view synthesis": (RadianceField, (1024, 6), "nchw", "fp16", "tf32"),
    "optical flow": (SpyNet, (2, 6, 256, 448), "nchw", "fp32", "fp32"),
    "point clouds": (DynamicGraph, (8, 3, 2048), "nchw", "fp32", "fp32"),
    "board games": (alpha_go, (64, 17, 19, 19), "nhwc", "fp16", "amp-bf16"),
    "video actions": (c3d, (4, 3, 16, 112, 112), "nchw", "fp16", "amp-bf16"),
    "fluid simulation": (MeshGraphNet, (2, 1900, 11), "nchw", "fp32", "fp32"),
    "recommendation": (NextItem, ids(256, 200), "nchw", "fp32", "amp-bf16"),
    "speech enhancement": (NoiseSuppressor, (16, 48000), "nchw", "fp32", "fp32"),
    "scene parsing": (deeplab, (4, 3, 512, 512), "nhwc", "bf16", "amp-bf16"),
    "cardiology": (ecg_net, (32, 12, 4096), "nchw", "fp32", "fp32"),
    "inpainting": (inpainter, (8, 4, 256, 256), "nchw", "fp16", "amp-fp16"),
}
