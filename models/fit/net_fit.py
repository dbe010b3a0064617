"""Trains the networks of one operator kind: the one that times each kernel, and the chooser that a survey teaches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...datasets.schema import Gpu
from ...features.hardware import Floats
from ...features.kernels import Kernel
from ...features.table import Columns
from ..measured.samples import Samples
from ..measured.surveyed import KernelPicks
from ..nn import layers
from ..nn.descent import dense_layer, descend, row_sampler
from ..operators import kernel_net
from ..operators.kernel_table import KernelTable, matrix
from ..operators.kind_model import Chooser
from .sizes import NetConfig, chooser_config, timer_config

_TIME_LOSS_WEIGHT = 12.0  # Against the cross-entropy of the choice of kernel.


def with_true_kernels(samples: Samples) -> Columns:
    """Return each row's kernel columns. Rows are in the order of their GPUs."""
    parts = [
        KernelTable(samples.kernels, gpu).columns(part.columns, part.kernel)
        for index, gpu in enumerate(samples.gpus)
        if len(part := samples.take(samples.gpu == index))
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class _Training:
    """What both networks share: encoded features, a trunk, the scores of the kernels, and the descent."""

    def __init__(self, table: KernelTable, config: NetConfig, seed: int, device: str) -> None:
        self.table, self.config, self.seed, self.device = table, config, seed, torch.device(device)
        self.generator = torch.Generator().manual_seed(seed)
        self.fixed: dict[str, Floats] = {}
        self.weights: dict[str, Tensor] = {}

    def tensor(self, values: Any) -> Tensor:
        found = torch.as_tensor(values, device=self.device)
        return found.float() if found.is_floating_point() else found

    def encode(self, prefix: str, values: Floats, names: list[str], ramps: int = 0) -> Tensor:
        """Fit an encoding to these feature values, keep it with the weights, and return them encoded."""
        encoding = layers.fit_encoding(prefix, values, names, ramps)
        self.fixed |= encoding
        tensors, raw = {name: self.tensor(part) for name, part in encoding.items()}, self.tensor(values)
        width = layers.encode(encoding, prefix, values[:1]).shape[1]
        encoded = raw.new_empty(len(raw), width)
        for start in range(0, len(raw), 65536):
            encoded[start : start + 65536] = layers.encode(tensors, prefix, raw[start : start + 65536])
        return encoded

    def add(self, shapes: dict[str, tuple[int, int]]) -> None:
        for name, sides in shapes.items():
            self.weights |= {k: self.tensor(v) for k, v in dense_layer(name, *sides, self.generator).items()}

    def add_table(self, name: str, *sizes: int) -> None:
        self.weights[name] = torch.zeros(*sizes, device=self.device)

    def add_trunk(self, inputs: int) -> None:
        width = self.config.width
        sides = (f"block{block}.{side}" for block in range(self.config.blocks) for side in ("in", "out"))
        self.add({"input": (inputs, width)} | dict.fromkeys(sides, (width, width)))

    def choice_loss(self, sizes: Floats, sm_count: Floats, kernel: Any) -> Callable[..., Tensor]:
        table, width = self.table, self.config.width
        names, routes = len(table.family_of_name), len(table.parts["route"])
        self.add({"choice": (width, names), "route": (width, routes), "fit": (width, 3)})
        self.add_table("class.bias", len(table.name))
        parts = {name: self.tensor(part) for name, part in table.parts.items()}
        size_rows, tiles, sms, truth = map(self.tensor, (sizes, table.tiles, sm_count[:, None], kernel))

        def loss(hidden: Tensor, rows: Tensor) -> Tensor:
            fit = kernel_net.tile_fit(size_rows[rows], tiles, sms[rows])
            return F.cross_entropy(kernel_net.choice_logits(self.weights, hidden, fit, parts), truth[rows])

        return loss

    def run(self, loss: Callable[[Tensor], Tensor], rows: int, effort: float) -> dict[str, Floats]:
        config = self.config
        draw = row_sampler(rows, config.batch, self.seed, self.device)

        def is_hidden(name: str) -> bool:
            return name.endswith(("input.weight", "in.weight", "out.weight", "time.op.weight", "waves.weight"))

        steps = config.steps(rows, effort)
        descend(self.weights, lambda: loss(draw()), steps, rate=config.rate, decay=config.decay, hidden=is_hidden)
        return {name: value.detach().cpu().numpy() for name, value in self.weights.items()}


def fit_timer(
    samples: Samples, *, seed: int, effort: float = 1.0, device: str = "cpu", config: NetConfig | None = None
) -> dict[str, Floats]:
    """Train the network that times an operator given its kernel, and predicts that kernel where no survey does."""
    config, table = config or timer_config(len(samples)), KernelTable(samples.kernels, samples.gpus[0])
    fit, columns, waves = _Training(table, config, seed, device), samples.columns, with_true_kernels(samples)
    op_input = fit.encode("op", matrix(columns, list(columns)), list(columns), config.ramps)
    kernel_input = fit.encode("kernel", matrix(waves, list(waves)), list(waves))
    fit.add_trunk(op_input.shape[1])
    head, kernel_width = config.head, kernel_input.shape[1]
    stems = ("time", *(f"time.block{block}" for block in range(config.head_blocks)))
    fit.add({f"{stem}.{side}": (head, head) for stem in stems for side in ("in", "out")})
    fit.add({"time.op": (config.width, head), "time.waves": (kernel_width, head), "terms": (head, kernel_net.TERMS)})
    fit.add_table("time.kernel", len(table.family_of_name), head)
    fit.add_table("time.family", int(table.family_of_name.max()) + 1, head)  # Rare kernels borrow from their family.
    choice_loss = None
    if table.has_choice:
        sm_count = np.array([gpu.sm_count for gpu in samples.gpus], dtype=np.float32)[samples.gpu]
        choice_loss = fit.choice_loss(matrix(columns, kernel_net.SIZES), sm_count, samples.kernel)
    anchor, target, weight = map(fit.tensor, (kernel_net.anchors(columns | waves), samples.target, samples.weight))
    name, family = fit.tensor(table.name[samples.kernel]), fit.tensor(table.family_of_name)

    def loss(rows: Tensor) -> Tensor:
        hidden = layers.trunk(fit.weights, op_input[rows])
        embeddings = fit.weights["time.kernel"] + fit.weights["time.family"].index_select(0, family)
        embedding = embeddings.index_select(0, name[rows])
        terms = kernel_net.log_terms(fit.weights, hidden, embedding, kernel_input[rows], anchor[rows])
        errors = F.smooth_l1_loss(terms.logsumexp(1), target[rows], beta=0.02, reduction="none")
        timing = _TIME_LOSS_WEIGHT * (errors * weight[rows]).mean()
        return timing + choice_loss(hidden, rows) if choice_loss else timing

    found = fit.run(loss, len(samples), effort)
    found["time.kernel"] = found["time.kernel"] + found.pop("time.family")[table.family_of_name]
    return fit.fixed | _halved(found)


def fit_chooser(
    picks: KernelPicks, kernels: list[Kernel], gpu: Gpu, *, seed: int, effort: float = 1.0, device: str = "cpu"
) -> Chooser:
    """Train the network that predicts a library's kernel. Features that the survey never varied mark its limits."""
    low, high = picks.values.min(0), picks.values.max(0)
    limits = {name: float(value) for name, value, fixed in zip(picks.features, low, low == high, strict=True) if fixed}
    features = [name for name in picks.features if name not in limits]
    config = chooser_config(len(picks.kernel))
    fit = _Training(KernelTable(kernels, gpu), config, seed, device)
    encoded = fit.encode("op", picks.values[:, low < high], features, config.ramps)
    fit.add_trunk(encoded.shape[1])
    sizes = picks.values[:, [picks.features.index(name) for name in kernel_net.SIZES]]
    choice_loss = fit.choice_loss(sizes, picks.sm_count, picks.kernel)
    found = fit.run(lambda rows: choice_loss(layers.trunk(fit.weights, encoded[rows]), rows), len(sizes), effort)
    return Chooser(features, limits, fit.fixed | _halved(found))


def _halved(weights: dict[str, Floats]) -> dict[str, Floats]:
    """Round to 16 bits, in which the weights are then stored."""
    return {name: values.astype(np.float16).astype(np.float32) for name, values in weights.items()}
