"""Networks that play games. Each returns its policy and its value side by side, so that a step trains both."""

from itertools import pairwise
from random import Random

from torch import nn

from .draws import chance
from .records import Built
from .recurrent import Outputs
from .style import Style
from .wiring import Apply, Branches, folded, perceptron, residual


def board_game(rng: Random, size: int) -> Built:
    """Build a residual tower like AlphaZero's for a board of `size` squares a side."""
    style, planes = Style(activation=rng.choice(("relu", "relu", "mish"))), rng.choice((3, 17, 22, 112, 119))
    c, excited, squares = rng.choice((64, 96, 128, 192, 256, 384)), chance(rng, 0.4), size * size
    layers = [style.unit(planes, c, 3)]
    for _ in range(rng.randint(4, 20)):
        tail = style.squeeze_excite(rng, c) if excited else nn.Identity()
        layers += [residual(style.unit(c, c, 3), style.unit(c, c, 3, act=False), tail), style.act()]
    thin = rng.choice((2, 4, 32))
    policy = nn.Sequential(style.unit(c, thin), nn.Flatten(), nn.Linear(thin * squares, squares + 1), nn.LogSoftmax(1))
    value = nn.Sequential(style.unit(c, thin // 2), nn.Flatten(), perceptron(thin // 2 * squares, 256, 1), nn.Tanh())
    return Built(nn.Sequential(*layers, Branches("cat", policy, value)), (planes, size, size))


def actor_critic(rng: Random, size: int) -> Built:
    """Build an agent like DQN's or IMPALA's over a few steps of frames with `size` pixels a side."""
    frames, steps, scale = rng.choice((1, 3, 4, 4)), rng.choice((1, 1, 4, 8, 20)), rng.choice((1, 1, 2, 4))
    layers: list[nn.Module] = [Apply(lambda x: x / 255)]
    if chance(rng, 0.5):
        style, c, side = Style(norm_kind="none", preactivation=True), 32 * scale, -(-size // 8)
        for cin, cout in pairwise((frames, c // 2, c, c)):
            layers += [style.conv(cin, cout, 3), nn.MaxPool2d(3, 2, 1)]
            layers += [residual(style.unit(cout, cout, 3), style.unit(cout, cout, 3)) for _ in range(2)]
        layers.append(nn.ReLU())
    else:
        c, side = 64 * scale, (size // 4 - 5) // 2 - 1
        for cin, cout, k, stride in ((frames, c // 2, 8, 4), (c // 2, c, 4, 2), (c, c, 3, 1)):
            layers += [nn.Conv2d(cin, cout, k, stride), nn.ReLU()]
    width = rng.choice((256, 512))
    torso = folded(steps, *layers, nn.Flatten(), nn.Linear(c * side * side, width), nn.ReLU())
    core = Outputs(nn.LSTM(width, width, batch_first=True)) if chance(rng, 0.4) else nn.Identity()
    policy = nn.Sequential(nn.Linear(width, rng.choice((4, 6, 15, 18))), nn.LogSoftmax(-1))
    heads = Branches("cat", policy, nn.Linear(width, 1), dim=-1)
    return Built(nn.Sequential(nn.Unflatten(1, (steps, frames)), torso, core, heads), (steps * frames, size, size))
