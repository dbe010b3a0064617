"""Twenty networks from twenty fields, each after a published design. They are only for scoring: never train on them."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def conv(rank, c_in, c_out, size=3, stride=1, dilation=1, groups=1):
    """Return a convolution with its batch norm and ReLU."""
    layer, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    padding = dilation * (size - 1) // 2
    return nn.Sequential(layer(c_in, c_out, size, stride, padding, dilation, groups, False), norm(c_out), nn.ReLU())


def mlp(*widths, activation=nn.GELU):
    return nn.Sequential(*[layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())][:-1])


def repeated(count, make):
    return nn.Sequential(*map(make, range(count)))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, bias=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if bias is None:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


def encoder(width, heads, depth):
    def layer(_):
        attention = Residual(nn.LayerNorm(width), Attention(width, heads))
        return nn.Sequential(attention, Residual(nn.LayerNorm(width), mlp(width, 4 * width, width)))

    return repeated(depth, layer)


class TriangleUpdate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.sides, self.out = nn.Linear(width, 4 * width), nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))

    def forward(self, pairs):
        left, right = F.glu(self.sides(pairs)).chunk(2, -1)
        return self.out(torch.einsum("bikc,bjkc->bijc", left, right))


class Pairformer(nn.Module):
    def __init__(self, width=384, pair=64, depth=6):
        super().__init__()
        self.embed, self.left, self.right = nn.Linear(21, width), nn.Linear(width, pair), nn.Linear(width, pair)
        parts = lambda: (TriangleUpdate(pair), mlp(pair, 4 * pair, pair))  # noqa: E731
        self.pairs = repeated(depth, lambda _: nn.Sequential(*(Residual(nn.LayerNorm(pair), p) for p in parts())))
        self.biases = repeated(depth, lambda _: nn.Linear(pair, 12))
        self.attentions = repeated(depth, lambda _: Attention(width, 12))

    def forward(self, residues):
        x = self.embed(residues)
        pairs = self.left(x)[:, :, None] + self.right(x)[:, None]
        for update, bias, attention in zip(self.pairs, self.biases, self.attentions, strict=True):
            pairs = update(pairs)
            x = x + attention(x, bias(pairs).permute(0, 3, 1, 2))
        return x


class SchNet(nn.Module):
    def __init__(self, width=128, depth=5):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, 5, 50))
        self.embed, self.energy = nn.Linear(10, width), mlp(width, 64, 1, activation=nn.Softplus)
        self.filters = repeated(depth, lambda _: mlp(50, width, width, activation=nn.Softplus))
        self.updates = repeated(depth, lambda _: mlp(width, width, width, activation=nn.Softplus))

    def forward(self, atoms):
        places, x = atoms[..., :3], self.embed(atoms[..., 3:])
        distances = (places[:, :, None] - places[:, None]).norm(dim=-1, keepdim=True)
        basis = torch.exp(-10 * (distances - self.centres) ** 2)
        for filters, update in zip(self.filters, self.updates, strict=True):
            x = x + update((filters(basis) * x[:, None]).sum(2))
        return self.energy(x).sum(1)


def basenji():
    widths = 144, 168, 200, 240, 288, 336
    tower = (nn.Sequential(conv(1, *pair, 5), nn.MaxPool1d(2)) for pair in pairwise(widths))
    dilated = repeated(7, lambda i: Residual(conv(1, 336, 168, 3, dilation=round(1.5**i)), conv(1, 168, 336, 1)))
    return nn.Sequential(conv(1, 4, 144, 15), nn.MaxPool1d(2), *tower, dilated, Swap(), mlp(336, 768, 1643))


class FourierMixer(nn.Module):
    def __init__(self, width, blocks=8):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, blocks, 2 * width // blocks, 2 * width // blocks) * 0.02)

    def forward(self, x):
        modes = torch.view_as_real(torch.fft.rfft2(x.float(), dim=(1, 2), norm="ortho"))
        mixed = modes.reshape(*modes.shape[:3], self.weight.shape[1], -1).to(x.dtype)
        for weight in self.weight:
            mixed = F.softshrink(torch.einsum("...gi,gio->...go", mixed, weight), 0.01)
        modes = torch.view_as_complex(mixed.float().reshape(modes.shape).contiguous())
        return torch.fft.irfft2(modes, x.shape[1:3], dim=(1, 2), norm="ortho").to(x.dtype)


class FourCastNet(nn.Module):
    def __init__(self, width=384):
        super().__init__()
        parts = lambda: (FourierMixer(width), mlp(width, 4 * width, width))  # noqa: E731
        self.patches, self.head = nn.Conv2d(20, width, 8, 8), nn.Linear(width, 20 * 64)
        self.blocks = repeated(6, lambda _: nn.Sequential(*(Residual(nn.LayerNorm(width), p) for p in parts())))

    def forward(self, state):
        return F.pixel_shuffle(self.head(self.blocks(self.patches(state).permute(0, 2, 3, 1))).permute(0, 3, 1, 2), 8)


def deep_conv_net():
    def stage(c_in, c_out, size):
        return nn.Sequential(nn.Conv2d(c_in, c_out, size), nn.BatchNorm2d(c_out), nn.ELU(), nn.MaxPool2d((1, 3)))

    later = (stage(*pair, (1, 10)) for pair in pairwise((25, 50, 100, 200)))
    return nn.Sequential(nn.Conv2d(1, 25, (1, 10)), stage(25, 25, (22, 1)), *later, nn.Flatten(), nn.Linear(1400, 4))


class FeatureTransformer(nn.Module):
    def __init__(self, columns=54, width=192):
        super().__init__()
        self.scale, self.shift = (nn.Parameter(torch.randn(columns, width)) for _ in range(2))
        self.encoder, self.head = encoder(width, 8, 4), nn.Linear(width, 7)

    def forward(self, rows):
        return self.head(self.encoder(rows[..., None] * self.scale + self.shift)[:, 0])


class CrossNetwork(nn.Module):
    def __init__(self, fields=22, width=40):
        super().__init__()
        self.tables = repeated(fields, lambda i: nn.Embedding(1000 * (1 + i * i), width))
        self.crosses = repeated(4, lambda _: mlp(fields * width, 256, fields * width, activation=nn.Identity))
        self.deep = mlp(fields * width, 1024, 512, 256, 1, activation=nn.ReLU)

    def forward(self, ids):
        x = first = torch.cat([table(ids[:, field]) for field, table in enumerate(self.tables)], 1)
        for cross in self.crosses:
            x = first * cross(x) + x
        return self.deep(x).sigmoid()


class XVector(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (80, 512, 5, 1), (512, 512, 3, 2), (512, 512, 3, 3), (512, 512, 1, 1), (512, 1500, 1, 1)
        self.frames = nn.Sequential(*(conv(1, *sizes, dilation=gap) for *sizes, gap in layers))
        self.attend = nn.Sequential(nn.Conv1d(1500, 128, 1), nn.Tanh(), nn.Conv1d(128, 1500, 1), nn.Softmax(2))
        self.speaker = mlp(3000, 512, 512, 5994, activation=nn.ReLU)

    def forward(self, mels):
        x = self.frames(mels)
        weights = self.attend(x)
        mean = (weights * x).sum(2)
        return self.speaker(torch.cat([mean, ((weights * x * x).sum(2) - mean**2).clamp(1e-4).sqrt()], 1))


class ConvTasNet(nn.Module):
    def __init__(self, basis=512, width=128, inner=384):
        super().__init__()

        def block(index):
            gap = 2 ** (index % 6)
            widen, spread = nn.Conv1d(width, inner, 1), nn.Conv1d(inner, inner, 3, 1, gap, gap, inner)
            steps = (step for layer in (widen, spread) for step in (layer, nn.PReLU(), nn.GroupNorm(1, inner)))
            return Residual(*steps, nn.Conv1d(inner, width, 1))

        self.encode, self.decode = nn.Conv1d(1, basis, 32, 16), nn.ConvTranspose1d(basis, 1, 32, 16)
        self.masks = nn.Sequential(nn.Conv1d(basis, width, 1), repeated(12, block), nn.Conv1d(width, 2 * basis, 1))

    def forward(self, mixture):
        x = self.encode(mixture).relu()
        return self.decode((self.masks(x).sigmoid().unflatten(1, (2, -1)) * x[:, None]).flatten(0, 1))


class Crnn(nn.Module):
    def __init__(self):
        super().__init__()
        stages = zip(pairwise((1, 64, 128, 256, 256, 512)), (2, 2, 1, 1, 1), strict=True)
        self.image = nn.Sequential(*(nn.Sequential(conv(2, *pair), nn.MaxPool2d((2, s))) for pair, s in stages))
        self.context, self.letters = nn.LSTM(512, 256, 2, bidirectional=True), nn.Linear(512, 96)

    def forward(self, lines):
        return self.letters(self.context(self.image(lines).squeeze(2).permute(2, 0, 1))[0]).log_softmax(-1)


class StereoNet(nn.Module):
    def __init__(self, shifts=24):
        super().__init__()
        blocks = repeated(4, lambda _: Residual(conv(2, 32, 32), conv(2, 32, 32)))
        self.features = nn.Sequential(conv(2, 3, 32, 5, 2), conv(2, 32, 32, 5, 2), blocks)
        self.filter = nn.Sequential(repeated(4, lambda _: conv(3, 32, 32)), nn.Conv3d(32, 1, 3, 1, 1))
        self.register_buffer("shifts", torch.arange(float(shifts))[:, None, None])

    def forward(self, pair):
        left, right = map(self.features, pair.chunk(2, 1))
        costs = torch.stack([left - right.roll(shift, -1) for shift in range(len(self.shifts))], 2)
        disparity = (self.filter(costs).squeeze(1).softmax(1) * self.shifts).sum(1, keepdim=True)
        return F.interpolate(disparity, scale_factor=4, mode="bilinear")


def hourglass(width=256):
    def block():
        return Residual(conv(2, width, width // 2, 1), conv(2, width // 2, width // 2), conv(2, width // 2, width, 1))

    def level(depth):
        inner = level(depth - 1) if depth else block()
        return Residual(nn.MaxPool2d(2), block(), inner, block(), nn.Upsample(scale_factor=2))

    stem = conv(2, 3, 64, 7, 2), nn.MaxPool2d(2), conv(2, 64, width, 1)
    return nn.Sequential(*stem, repeated(2, lambda _: nn.Sequential(level(3), block())), nn.Conv2d(width, 17, 1))


class DivisiveNorm(nn.Conv2d):
    def __init__(self, width):
        super().__init__(width, width, 1)

    def forward(self, x):
        return x * F.conv2d(x * x, self.weight.abs(), self.bias.abs()).rsqrt()


def image_codec(width=160, code=224):
    widths = 3, width, width, width, code
    down = [layer for a, b in pairwise(widths) for layer in (nn.Conv2d(a, b, 5, 2, 2), DivisiveNorm(b))]
    up = [layer for a, b in pairwise(widths[::-1]) for layer in (nn.ConvTranspose2d(a, b, 5, 2, 2, 1), DivisiveNorm(b))]
    return nn.Sequential(*down[:-1], *up[:-1])


class DiffusionPolicy(nn.Module):
    def __init__(self, widths=(7, 256, 512, 1024, 1024, 512, 256)):
        super().__init__()

        def block(c_in, c_out):
            return nn.Sequential(nn.Conv1d(c_in, c_out, 5, 1, 2), nn.GroupNorm(8, c_out), nn.Mish())

        self.condition, self.actions = mlp(7, 512, 384, activation=nn.Mish), nn.Conv1d(widths[-1], 7, 1)
        layers = ((block(a, b), nn.Linear(384, 2 * b), block(b, b), nn.Conv1d(a, b, 1)) for a, b in pairwise(widths))
        self.layers = nn.ModuleList(map(nn.ModuleList, layers))

    def forward(self, x):
        condition = self.condition(x[..., 0])
        for first, film, second, skip in self.layers:
            scale, shift = film(condition)[..., None].chunk(2, 1)
            x = second(first(x) * scale + shift) + skip(x)
        return self.actions(x)


class JointGraph(nn.Module):
    def __init__(self, c_in, c_out):
        super().__init__()
        self.mix, self.edges = nn.Conv2d(c_in, 3 * c_out, 1), nn.Parameter(torch.rand(3, 25, 25) / 25)

    def forward(self, x):
        return torch.einsum("nkctv,kvw->nctw", self.mix(x).unflatten(1, (3, -1)), self.edges).contiguous()


def skeleton_gcn():
    def block(c_in, c_out):
        in_time = nn.Conv2d(c_out, c_out, (9, 1), (1 + (3 < c_in < c_out), 1), (4, 0))
        layers = JointGraph(c_in, c_out), nn.BatchNorm2d(c_out), nn.ReLU(), in_time, nn.BatchNorm2d(c_out), nn.ReLU()
        return (Residual if c_in == c_out else nn.Sequential)(*layers)

    blocks = (block(*pair) for pair in pairwise((3, 64, 64, 64, 128, 128, 256, 256)))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 60))


class PointPillars(nn.Module):
    def __init__(self, pillars=9000, side=320):
        super().__init__()
        self.side, self.points, self.head = side, mlp(9, 64, 64, activation=nn.ReLU), nn.Conv2d(384, 72, 1)
        self.register_buffer("cells", torch.randperm(side * side)[:pillars])
        widths = 64, 64, 128, 256
        stages = (nn.Sequential(conv(2, a, b, 3, 2), conv(2, b, b), conv(2, b, b)) for a, b in pairwise(widths))
        self.stages = nn.ModuleList(stages)
        self.ups = repeated(3, lambda i: nn.ConvTranspose2d(widths[i + 1], 128, 2**i, 2**i))

    def forward(self, pillars):
        features = self.points(pillars).amax(2)
        canvas = features.new_zeros(len(features), self.side**2, 64).index_copy_(1, self.cells, features)
        x, scales = canvas.mT.unflatten(2, (self.side, -1)), []
        for stage, up in zip(self.stages, self.ups, strict=True):
            scales.append(up(x := stage(x)).relu())
        return self.head(torch.cat(scales, 1))


class LateInteraction(nn.Module):
    def __init__(self, width=384):
        super().__init__()
        self.encode = nn.Sequential(nn.Embedding(30522, width), encoder(width, 12, 6), nn.Linear(width, 96))

    def forward(self, ids):
        queries, passages = (F.normalize(self.encode(part), dim=-1) for part in (ids[:, :32], ids[:, 32:]))
        return torch.einsum("aqd,bpd->abqp", queries, passages).amax(-1).sum(-1).log_softmax(-1)


def fast_speech(width=256):
    def block(_):
        local = nn.Conv1d(width, 1024, 9, 1, 4), nn.ReLU(), nn.Conv1d(1024, width, 1)
        attention = Residual(Attention(width, 2)), nn.LayerNorm(width)
        return nn.Sequential(*attention, Residual(Swap(), *local, Swap()), nn.LayerNorm(width))

    frames = Swap(), nn.Upsample(scale_factor=6), Swap()
    return nn.Sequential(nn.Embedding(1000, width), repeated(4, block), *frames, repeated(4, block), mlp(width, 80))


def style_transfer():
    def layer(c_in, c_out, size=3, stride=1):
        convolution = nn.Conv2d(c_in, c_out, size, stride, size // 2, padding_mode="reflect")
        return nn.Sequential(convolution, nn.InstanceNorm2d(c_out, affine=True), nn.ReLU())

    down = layer(3, 32, 9), layer(32, 64, 3, 2), layer(64, 128, 3, 2)
    up = (nn.Sequential(nn.Upsample(scale_factor=2), layer(c, c // 2)) for c in (128, 64))
    blocks = repeated(5, lambda _: Residual(layer(128, 128), layer(128, 128)))
    return nn.Sequential(*down, blocks, *up, nn.Conv2d(32, 3, 9, 1, 4))


class SiameseTracker(nn.Module):
    def __init__(self):
        super().__init__()
        stages = (nn.Sequential(conv(2, a, b, 3, 2), conv(2, b, b)) for a, b in pairwise((3, 48, 96, 192)))
        self.features = nn.Sequential(*stages, conv(2, 192, 256, 3, dilation=2))
        self.head = nn.Sequential(conv(2, 256, 256), conv(2, 256, 256), nn.Conv2d(256, 30, 1))

    def forward(self, frames):
        scene, target = self.features(frames), self.features(frames[..., :127, :127])[..., 4:11, 4:11]
        filters = target.flatten(0, 1)[:, None]
        matches = F.conv2d(scene.flatten(0, 1)[None], filters, groups=len(filters))
        return self.head(matches[0].unflatten(0, (len(frames), -1)))


def ids(*shape):
    return torch.empty(shape, dtype=torch.int64, device="meta")


# Each field's network, its input, its layout, and its precisions in inference and in training.
NETWORKS = {
    "protein structure": (Pairformer, (1, 200, 21), "nchw", "bf16", "amp-bf16"),
    "molecular energy": (SchNet, (48, 29, 13), "nchw", "fp32", "fp32"),
    "genomics": (basenji, (4, 4, 32768), "nchw", "fp16", "amp-bf16"),
    "weather": (FourCastNet, (2, 20, 360, 720), "nchw", "fp32", "amp-bf16"),
    "brain signals": (deep_conv_net, (64, 1, 22, 1000), "nchw", "fp32", "fp32"),
    "tables": (FeatureTransformer, (512, 54), "nchw", "fp16", "fp32"),
    "click prediction": (CrossNetwork, ids(4096, 22), "nchw", "fp16", "tf32"),
    "speaker recognition": (XVector, (32, 80, 300), "nchw", "fp32", "amp-fp16"),
    "source separation": (ConvTasNet, (4, 1, 32000), "nchw", "fp32", "fp32"),
    "handwriting": (Crnn, (32, 1, 32, 256), "nchw", "fp16", "fp32"),
    "stereo depth": (StereoNet, (2, 6, 256, 512), "nchw", "fp16", "amp-bf16"),
    "human pose": (hourglass, (8, 3, 256, 256), "nhwc", "fp16", "amp-bf16"),
    "image compression": (image_codec, (4, 3, 512, 384), "nchw", "fp32", "fp32"),
    "robot control": (DiffusionPolicy, (64, 7, 16), "nchw", "bf16", "fp32"),
    "skeleton actions": (skeleton_gcn, (16, 3, 150, 25), "nchw", "fp32", "amp-fp16"),
    "lidar detection": (PointPillars, (2, 9000, 32, 9), "nhwc", "fp16", "amp-fp16"),
    "retrieval": (LateInteraction, ids(32, 212), "nchw", "bf16", "amp-bf16"),
    "speech synthesis": (fast_speech, ids(8, 110), "nchw", "fp16", "fp32"),
    "style transfer": (style_transfer, (4, 3, 256, 256), "nchw", "fp32", "amp-fp16"),
    "tracking": (SiameseTracker, (8, 3, 255, 255), "nhwc", "fp16", "fp32"),
}
