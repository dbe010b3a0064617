"""Draws a seeded, endless sequence of jobs: networks with their operators, random layers, staircases, decoding."""

import contextlib
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from ...errors import TilewaveError
from ...graph.graph import Graph
from ...graph.kinds import UNKNOWN
from ...graph.op import Op
from ...graph.zoo.faithful import is_faithful
from ...graph.zoo.recipe import Recipe
from ..layers import draws, weighted
from ..layers.kinds import SAMPLING, layer_draws
from ..layers.large import large_layer
from ..layers.setting import Setting
from ..plan.cost import rough_us, touched_bytes
from ..plan.items import Item, Job
from .decoding import draw_decoding_ops, draw_decoding_step
from .recipes import draw_network, draw_step

_MAX_OP_BYTES = 1_200_000_000
_MAX_LARGE_OP_BYTES = 4_500_000_000
_MAX_HELD_BYTES = 4_000_000_000
_MAX_WEIGHTS = 330_000_000
_MAX_NODES = 1500
_COMPLETE_SHARE = 0.04  # Of the networks. These have all their operators measured.
_LAYER_FAMILIES = 16


@dataclass(frozen=True)
class Sweep:
    """The sweep of inference. Its seed and an index decide each job."""

    seed: int
    small: bool = False  # Sizes that a CPU gets through quickly.

    name: ClassVar = "sweep"
    train: ClassVar = False
    mix: ClassVar = {"network": 84, "layers": 11, "decoding": 2, "staircase": 2, "large": 1}  # Of the jobs.
    layer_mix: ClassVar = {"conv": 36, "linear": 17, "other": 47}
    neighbours: ClassVar = 3  # Of a network's layers.

    def job(self, index: int) -> Job:
        rng = random.Random(f"{self.seed}/{index}")
        form = draws.weighted(rng, self.mix | ({"large": 0} if self.small else {}))
        form = "layers" if form == "decoding" and self.small else form
        if form == "network":
            return self._network(rng)
        family = f"{form}_{rng.randrange(_LAYER_FAMILIES)}"
        if form == "decoding":
            step = draw_decoding_step(rng)
            return [*(Item(op, family) for op in draw_decoding_ops(rng, 40)), *filter(None, [step])]
        ops = {"layers": self._layers, "staircase": self._staircase, "large": self._large}[form](rng)
        return [Item(op, family) for op in ops]

    def _affordable(self, ops: Iterable[Op], limit_us: float) -> list[Op]:
        limit_us = 6 if self.small else limit_us
        known = (op for op in ops if op.kind != UNKNOWN)
        return [op for op in known if rough_us(op) <= limit_us and touched_bytes(op) <= _MAX_OP_BYTES]

    def _setting(self, rng: random.Random) -> Setting:
        precision = "fp32" if self.small else draws.precision(rng)
        return Setting(precision, draws.layout(rng, precision))

    def _network(self, rng: random.Random) -> Job:
        item = (draw_step if self.train else draw_network)(rng, small=self.small)
        assert isinstance(item.subject, Recipe)
        fitted = self._fit(item.subject, (8000 if rng.random() < 0.9 else 30_000) * (1 + 2 * item.subject.train))
        if fitted is None:
            return []
        recipe, graph = fitted
        distinct = list(dict.fromkeys(node.op for node in graph.nodes))
        complete = rng.random() < _COMPLETE_SHARE
        ops = self._affordable(distinct, 5000)
        ops = [op for op in ops if complete or rng.random() < SAMPLING[op.kind].kept[self.train]]
        setting = Setting(recipe.precision.removeprefix("amp-"), recipe.layout, recipe.train)
        real_layers = [layer for op in distinct if (layer := weighted.layer_of(op))]
        for layer in rng.sample(real_layers, min(self.neighbours, len(real_layers))):
            ops += self._affordable(_valid(weighted.neighbour(rng, layer).ops, setting), 500)
        # Operators come first: each builds one plan, while a network builds all that are missing at one go.
        job = [Item(op, item.family) for op in ops]
        return [*job, item._replace(subject=recipe)] if graph.capturable and is_faithful(graph) else job

    def _fit(self, recipe: Recipe, limit_us: float) -> tuple[Recipe, Graph] | None:
        """Shrink the batch until the network is affordable. Return None if it cannot be built, or stays too large."""
        max_weights = _MAX_WEIGHTS // 30 if self.small else _MAX_WEIGHTS
        with contextlib.suppress(Exception):  # Many published networks reject a drawn size, each in its own way.
            if sum(weight.numel() for weight in recipe.build()[0].parameters()) > max_weights:
                return None
            while len((graph := recipe.trace()).nodes) <= _MAX_NODES * (1 + recipe.train):
                ops = [node.op for node in graph.nodes]
                time_ratio = sum(map(rough_us, ops)) / (2.5 * len(ops) + 150 if self.small else limit_us)
                held_bytes = max(graph.memory.live_bytes) if graph.memory else 0
                excess = max(time_ratio, max(map(touched_bytes, ops)) / _MAX_OP_BYTES, held_bytes / _MAX_HELD_BYTES)
                if excess <= 1:
                    return recipe, graph
                if recipe.batch == 1:
                    break
                recipe = recipe._replace(batch=max(1, recipe.batch >> int(excess).bit_length()))
        return None

    def _layers(self, rng: random.Random) -> list[Op]:
        ops: list[Op] = []
        for _ in range(150):
            setting, form = self._setting(rng), draws.weighted(rng, self.layer_mix)
            if form == "other":
                found = _valid(self._other_layer, rng, setting)
            else:
                found = _valid((weighted.random_conv if form == "conv" else weighted.random_linear)(rng).ops, setting)
            ops += self._affordable(found, 400 if rng.random() < 0.85 else 4000)
        return ops

    def _staircase(self, rng: random.Random) -> list[Op]:
        """Draw one layer over a run of widths or batch sizes."""
        setting = self._setting(rng)
        is_conv = rng.random() < 0.7
        layer = weighted.random_conv(rng)._replace(groups=1) if is_conv else weighted.random_linear(rng)
        layer = layer._replace(c_in=draws.rounded(layer.c_in, 32), c_out=draws.rounded(layer.c_out, 32))
        axis = draws.weighted(rng, {"c_out": 6, "c_in": 2, "batch": 2})
        top = 2 * max(getattr(layer, axis), 32)
        steps = set()
        for _ in range(40):
            steps.add(draws.rounded(rng.uniform(top / 16, top), 1 if axis == "batch" else rng.choice((1, 8, 8))))
        ops = [op for step in sorted(steps) for op in _valid(layer._replace(**{axis: step}).ops, setting)]  # type: ignore[arg-type]
        return self._affordable(ops, 600)

    def _large(self, rng: random.Random) -> list[Op]:
        """Draw a part of a large language model."""
        setting = self._setting(rng)
        setting = replace(setting, precision="strict-fp32") if rng.random() < 0.4 else setting
        known = (op for op in dict.fromkeys(_valid(large_layer, rng, setting)) if op.kind != UNKNOWN)
        return [op for op in known if 100 < rough_us(op) < 40_000 and touched_bytes(op) <= _MAX_LARGE_OP_BYTES]

    def _other_layer(self, rng: random.Random, setting: Setting) -> list[Op]:
        draw, seed = draws.weighted(rng, layer_draws(self.train)), rng.random()
        return setting.ops(lambda: draw(random.Random(seed), setting))  # The tracer may call it twice.


def _valid(ops_of: Callable[..., list[Op]], *arguments: object) -> list[Op]:
    """Return the operators of a draw, or none if its sizes do not fit, as when a filter is larger than its input."""
    try:
        return ops_of(*arguments)
    except TilewaveError:
        return []
