"""Sets the sizes of an operator kind's networks and boosters, from its number of rows and the effort."""

import math
from typing import NamedTuple

MAX_TREE_ROWS = 300_000  # Trees of this size gain little from more.
MAX_WORKSPACE_ROWS = 200_000
MAX_TUNING_ROWS = 20_000
GPU_ROWS = 60_000  # Smaller networks train faster side by side on the CPU.


def rounds_for(effort: float) -> int:
    return max(20, round(300 * effort**0.5))


class NetConfig(NamedTuple):
    """A network's size, and how it is trained."""

    width: int
    blocks: int
    batch: int
    epochs: float
    rate: float
    decay: float
    ramps: int = 0
    head: int = 0  # The width of the part that times a kernel.
    head_blocks: int = 0

    def steps(self, rows: int, effort: float) -> int:
        return math.ceil(effort * min(max(self.epochs * rows / self.batch, 2000), 10 * rows))


def timer_config(rows: int) -> NetConfig:
    if rows > 300_000:
        return NetConfig(256, 2, 4096, 85, 8e-3, 0.08, head=256, head_blocks=2)
    if rows > 60_000:
        return NetConfig(160, 2, 2048, 85, 8e-3, 0.08, head=160, head_blocks=2)
    return NetConfig(64, 2, 256, 40, 8e-3, 0.05, head=48)


def chooser_config(rows: int) -> NetConfig:
    if rows > 600_000:
        return NetConfig(320, 3, 8192, 85, 6e-3, 0.15, ramps=24)
    return NetConfig(192, 3, 4096, 85, 6e-3, 0.15, ramps=24)
