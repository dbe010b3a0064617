"""Networks that forecast time series."""

from random import Random

import torch
from torch import Tensor, nn

from .draws import chance
from .records import Built
from .wiring import Apply, Dag, Learned, folded, perceptron, residual, transpose


def _temporal_convolutions(rng: Random, variables: int, steps: int, horizon: int) -> nn.Module:
    c, k = rng.choice((25, 32, 64, 128, 150, 256)), rng.choice((2, 3, 3, 5, 7))

    def causal(dilation: int) -> nn.Module:
        conv = nn.Conv1d(c, c, k, padding=(k - 1) * dilation, dilation=dilation)
        return nn.Sequential(conv, Apply(lambda x: x[..., :steps].contiguous()), nn.ReLU(), nn.Dropout(0.1))

    blocks = [residual(causal(1 << level), causal(1 << level)) for level in range(rng.randint(3, 7))]
    return nn.Sequential(nn.Conv1d(variables, c, 1), *blocks, Apply(lambda x: x[..., -1]), nn.Linear(c, horizon))


def _patch_transformer(rng: Random, variables: int, steps: int, horizon: int) -> nn.Module:
    c, heads, patch = rng.choice((64, 128, 128, 256, 512)), rng.choice((4, 8)), rng.choice((8, 16, 24))
    count, ratio, first = (steps - patch) // (patch // 2) + 1, rng.choice((2, 4)), chance(rng, 0.5)
    layers = [Apply(lambda x: x.unfold(1, patch, patch // 2)), nn.Linear(patch, c), Learned("add", count, c)]
    for _ in range(rng.randint(2, 6)):
        layers.append(nn.TransformerEncoderLayer(c, heads, ratio * c, 0.1, "gelu", batch_first=True, norm_first=first))
    return folded(variables, *layers, nn.Flatten(), nn.Linear(count * c, horizon))


def _n_beats(rng: Random, variables: int, steps: int, horizon: int) -> nn.Module:
    c, dag, rest, hidden, forecasts = rng.choice((128, 256, 512)), Dag(), 0, 0, []
    for index in range(rng.randint(3, 15)):
        if index:  # A block reads what the blocks before it have not explained.
            rest = dag.add(nn.Identity(), rest, dag.add(nn.Linear(c, steps), hidden))
        hidden = dag.add(nn.Sequential(perceptron(steps, c, c, c, c), nn.ReLU()), rest)
        forecasts.append(dag.add(nn.Linear(c, horizon), hidden))
    dag.add(nn.Identity(), *forecasts)
    return folded(variables, dag)


class EncoderDecoder(nn.Module):
    """Read a series with a recurrent layer, and then feed each forecast back in to get the next."""

    def __init__(self, encoder: nn.RNNBase, decoder: nn.RNNBase, horizon: int) -> None:
        super().__init__()
        self.encoder, self.decoder, self.horizon = encoder, decoder, horizon
        self.head = nn.Linear(decoder.hidden_size, decoder.input_size)

    def forward(self, x: Tensor) -> Tensor:
        state, forecasts = self.encoder(x)[1], [x[:, -1:]]
        for _ in range(self.horizon):
            hidden, state = self.decoder(forecasts[-1], state)
            forecasts.append(self.head(hidden))
        return torch.cat(forecasts[1:], 1)


def _encoder_decoder(rng: Random, variables: int, steps: int, horizon: int) -> nn.Module:
    kind, c, depth = rng.choice((nn.LSTM, nn.GRU)), rng.choice((40, 64, 128, 256, 512)), rng.randint(1, 3)
    encoder, decoder = (kind(variables, c, depth, batch_first=True) for _ in range(2))
    return nn.Sequential(transpose(), EncoderDecoder(encoder, decoder, horizon // 12))


def forecaster(rng: Random, size: int) -> Built:
    """Build a TCN, a patch transformer, an N-BEATS or a recurrent forecaster that looks back `size` steps."""
    variables, horizon = rng.choice((1, 7, 8, 12, 21)), rng.choice((12, 24, 48, 96, 192))
    draw = rng.choice((_temporal_convolutions, _patch_transformer, _n_beats, _encoder_decoder))
    standardise = Apply(lambda x: (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1e-5))
    return Built(nn.Sequential(standardise, transpose(), draw(rng, variables, size, horizon)), (size, variables))
