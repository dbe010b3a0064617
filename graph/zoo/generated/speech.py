"""Networks that recognise and separate speech, whole or as a stream."""

from itertools import pairwise
from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attention import feed_forward
from .draws import chance
from .records import Built
from .recurrent import Outputs
from .style import Style
from .wiring import Apply, Layer, gate, residual, transpose

_MAX_STREAMS = 256


class Spectral(nn.Module):
    """Run `body` on a waveform's log spectrogram. With `masks`, its result filters the waveform."""

    def __init__(self, points: int, hop: int, body: Layer, *, masks: bool = False) -> None:
        super().__init__()
        self.points, self.hop, self.body, self.masks = points, hop, body, masks
        self.window = nn.Buffer(torch.hann_window(points))

    def forward(self, x: Tensor) -> Tensor:
        window = self.window.float()
        spectrum = torch.stft(x.float(), self.points, self.hop, window=window, return_complex=True).transpose(1, 2)
        result = self.body(spectrum.abs().square().log1p().to(x.dtype))
        if not self.masks:
            return result
        frames = (torch.fft.irfft(spectrum * result.float()) * window).transpose(1, 2)
        length = (frames.shape[2] - 1) * self.hop + self.points  # `istft` would wait for the host.
        return functional.fold(frames, (1, length), (1, self.points), stride=(1, self.hop)).flatten(1).to(x.dtype)


def _tasnet(rng: Random) -> nn.Module:
    style, k = Style(norm_kind="group", norm_groups=1, activation="prelu", dims=1), rng.choice((16, 32, 40))
    bases, c, wide = rng.choice(((512, 128, 512), (256, 128, 256), (128, 64, 256), (256, 256, 512)))
    blocks = [
        residual(style.unit(c, wide), style.unit(wide, wide, 3, groups=wide, dilation=1 << level), style.conv(wide, c))
        for level in [*range(rng.randint(4, 8))] * rng.randint(1, 3)
    ]
    mask = gate(style.norm(bases), style.conv(bases, c), *blocks, style.conv(c, bases), nn.Sigmoid())
    encoder, decoder = nn.Conv1d(1, bases, k, k // 2, bias=False), nn.ConvTranspose1d(bases, 1, k, k // 2, bias=False)
    return nn.Sequential(nn.Unflatten(1, (1, -1)), encoder, nn.ReLU(), mask, decoder)


def speech(rng: Random, size: int) -> Built:
    """Build a CRNN over mel bands, a spectral masker or a Conv-TasNet over `size` samples."""
    task, (points, hop) = rng.choice("tag tag mask separate".split()), rng.choice(((400, 160), (512, 128), (1024, 320)))
    if task == "separate":
        return Built(_tasnet(rng), (size,))
    bins, hidden, both = points // 2 + 1, rng.choice((64, 128, 256, 400)), chance(rng, 0.6)
    layers, width = list[nn.Module](), bins
    if task == "tag":
        bands, widths = rng.choice((40, 64, 80, 128)), rng.choice(((32, 32), (32, 64, 128), (64, 128, 256)))
        layers += [nn.Linear(bins, bands, bias=False), Apply(lambda x: x[:, None])]
        for cin, c in pairwise((1, *widths)):
            layers += [Style().unit(cin, c, 3), rng.choice((nn.MaxPool2d, nn.AvgPool2d))((rng.randint(1, 2), 2))]
        layers, width = [*layers, transpose(), nn.Flatten(2)], widths[-1] * (bands >> len(widths))
    rnn = rng.choice((nn.LSTM, nn.GRU))(width, hidden, rng.randint(1, 3), batch_first=True, bidirectional=both)
    head = nn.Linear(hidden * (1 + both), bins if task == "mask" else rng.choice((10, 29, 527))), nn.Sigmoid()
    return Built(Spectral(points, hop, nn.Sequential(*layers, Outputs(rnn), *head), masks=task == "mask"), (size,))


class RingBuffer(nn.Module):
    """Write a chunk into each stream's ring buffer in one of three ways, and return all that the buffers hold."""

    def __init__(self, frames: int, width: int, write: str) -> None:
        super().__init__()
        self.write, self.position = write, nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.held = nn.Buffer(torch.empty(_MAX_STREAMS, frames, width))

    def forward(self, x: Tensor) -> Tensor:
        held, chunk = self.held[: len(x)].detach(), x.shape[1]
        if self.write == "shift":
            held[:, :-chunk] = held[:, chunk:].clone()
            held[:, -chunk:] = x
            return held
        slots = (self.position.add_(chunk) + torch.arange(chunk, device=x.device)) % held.shape[1]
        if self.write == "index_copy":
            return held.index_copy_(1, slots, x.to(held.dtype))
        held[:, slots] = x.to(held.dtype)
        return held


class CachedAttention(nn.Module):
    def __init__(self, c: int, frames: int, write: str) -> None:
        super().__init__()
        self.qkv = nn.Linear(c, 3 * c)
        self.keys, self.values = RingBuffer(frames, c, write), RingBuffer(frames, c, write)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in (q, self.keys(k), self.values(v)))
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def streaming(rng: Random, size: int) -> Built:
    """Build an encoder that takes one chunk of each of up to 256 streams, and remembers `size` frames."""
    c, chunk, k = rng.choice((128, 160, 192, 256)), rng.choice((1, 4, 8, 16)), rng.choice((0, 7, 15, 31))
    write, layers = rng.choice(("index_copy", "index_put", "shift")), list[nn.Module]()
    for _ in range(rng.randint(2, 8)):
        layers.append(residual(nn.LayerNorm(c), CachedAttention(c, size, write), nn.Linear(c, c)))
        if k:
            causal = RingBuffer(chunk + k - 1, c, "shift"), transpose(), nn.Conv1d(c, c, k, groups=c), transpose()
            layers.append(residual(nn.LayerNorm(c), *causal, nn.SiLU(), nn.Linear(c, c)))
        layers.append(residual(nn.LayerNorm(c), feed_forward(c, 4 * c)))
    return Built(nn.Sequential(nn.Linear(80, c), *layers, nn.Linear(c, rng.choice((29, 500, 1025)))), (chunk, 80))
