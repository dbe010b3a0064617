"""Turns an `Op` back into a call on real tensors: an operator, its gradient or an optimiser's step."""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import TilewaveError
from ...graph.arguments import OptimizerStep, Recurrent
from ...graph.kinds import UNKNOWN
from ...graph.op import Op
from ...graph.operators.algorithms import is_by_algorithm
from ...graph.operators.gradients import forward_of
from ...graph.operators.optimizers import optimizer_of
from ...graph.pytorch.convert import DTYPES, constant, tensors_in
from ...graph.tensor import TensorSpec
from ..gpu import cudnn
from .plausible import MAKERS

_POOL_BYTES = {"cuda": 256 * 2**20, "cpu": 16 * 2**20}
_POOLED = frozenset(("float32", "float16", "bfloat16"))  # Rarer dtypes are not worth the memory of a pool.
_EIGHT_BIT_LIMITS = {"int8": 127, "float8_e4m3fn": 448, "float8_e5m2": 57344}
_ALIGN_BYTES = 512  # As PyTorch's allocator aligns a fresh tensor.
_POSITIVE = frozenset(("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "pow"))  # NaN takes another code path.
# Repeated in place, these drive their operand to zero or infinity, where division is slower than on real data.
_MEASURED_OUT_OF_PLACE = frozenset(("silu_", "hardswish_", "mish_", "div_", "sqrt_", "rsqrt_", "pow_", "reciprocal_"))
_INDEX_ONE_DIMENSION = frozenset(
    "embedding index_select gather index_add index_copy index_fill scatter scatter_add scatter_reduce".split()
)
_RATE = 1e-9  # Thousands of steps must leave the weights as they were drawn.
_RECURRENT = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn_tanh": nn.RNN, "rnn_relu": nn.RNN}


class Operands:
    """Hands out views of pools of random numbers, which is far quicker than drawing each operand afresh.

    Zeros would draw less power, and so run faster than real data.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pools: dict[tuple[str, str], Tensor] = {}
        self._used: dict[tuple[str, str], int] = {}

    def bind(self, op: Op) -> Callable[[], Any]:
        """Return a function that runs the operator once."""
        if is_by_algorithm(op):
            return cudnn.bind(op, self.fresh(op.inputs))
        if op.kind == "optimizer":
            return self._optimizer(op)
        return self._gradient(op) if op.is_gradient else self.call_of(op)

    def fresh(self, specs: Iterable[TensorSpec]) -> list[Tensor]:
        """Return the operands of a new call, which it must only read."""
        self._used.clear()
        return [self.floats(spec, "read") for spec in specs]

    def call_of(self, op: Op) -> functools.partial[Any]:
        packet, _, overload_name = op.name.partition(".")
        if packet in _MEASURED_OUT_OF_PLACE:
            return self.call_of(op._replace(name=f"{op.base_name}.{overload_name}"))
        library, _, packet = packet.rpartition("::")
        if library == "torchvision":
            importlib.import_module(library)
        overload = getattr(getattr(getattr(torch.ops, library or "aten"), packet, None), overload_name, None)
        if overload is None or op.kind == UNKNOWN:
            raise TilewaveError(f"the collector does not run the operator {op.name}")
        self._used.clear()
        if op.kind == "recurrent":
            return self._recurrent(op)
        args, kwargs = [], {}
        for position, (argument, value) in enumerate(zip(overload._schema.arguments, op.args, strict=False)):
            real = self._argument(op, position, value)
            if isinstance(argument.type, torch.TensorType) and not isinstance(real, Tensor):
                real = torch.tensor(real)  # A number that stays on the host.
            if argument.kwarg_only:
                kwargs[argument.name] = real
            else:
                args.append(real)
        return functools.partial(overload, *args, **kwargs)

    def refresh(self) -> None:
        """Redraw the values that in-place operators have worn down."""
        for (_, use), pool in self._pools.items():
            if use == "overwritten":
                pool.normal_()

    def _argument(self, op: Op, position: int, value: Any) -> Any:
        if isinstance(value, str):
            return constant(value, self.device)
        if not isinstance(value, tuple):
            return value
        if not isinstance(value, TensorSpec):
            if op.base_name in ("index", "index_put"):
                sizes = op.inputs[0].shape
                return [part and self._integers(part, size) for part, size in zip(value, sizes, strict=False)]
            return [self._argument(op, position, part) for part in value]
        if make := MAKERS.get(op.base_name, {}).get(position):
            return self._filled(value, make(op, value, self.device))
        if "float" not in value.dtype and "complex" not in value.dtype and op.kind != "matmul_8bit":
            return self._integers(value, _index_bound(op))
        if op.base_name == "bernoulli" and position == (1 if op.in_place else 0):
            return self.floats(value, "probability")
        positive = op.base_name in _POSITIVE or (op.kind == "batch_norm" and position == 4)  # The variance.
        overwritten = op.in_place and position == 0
        return self.floats(value, "overwritten" if overwritten else "positive" if positive else "read")

    def _filled(self, spec: TensorSpec, values: Tensor) -> Tensor:
        """Return a tensor with these values. Along a broadcast dimension, it has the first of them."""
        tensor = _view(torch.zeros(spec.span + 16, dtype=DTYPES[spec.dtype], device=self.device), spec, 0)
        distinct = tuple(slice(None if stride else 1) for stride in spec.strides)
        tensor[distinct].copy_(values.expand(spec.shape)[distinct])
        return tensor

    def floats(self, spec: TensorSpec, use: str) -> Tensor:
        key, step = (spec.dtype, use), _ALIGN_BYTES // spec.item_bytes
        capacity = _POOL_BYTES[self.device.type] // spec.item_bytes // (1 if use == "read" else 4)
        start, length = self._used.get(key, 0), -(-(spec.span + 16) // step) * step
        if start + length > capacity or spec.dtype not in _POOLED:
            return _view(self._draw(length, *key), spec, 0)
        if key not in self._pools:
            self._pools[key] = self._draw(capacity, *key)
        self._used[key] = start + length
        return _view(self._pools[key], spec, start)

    def _draw(self, length: int, dtype: str, use: str) -> Tensor:
        if limit := _EIGHT_BIT_LIMITS.get(dtype):  # Scaled as quantising scales them, so that they fill the format.
            values = torch.empty(length, dtype=torch.bfloat16, device=self.device).normal_(std=limit / 4)
            return values.clamp_(-limit, limit).to(DTYPES[dtype])
        flat = torch.empty(length, dtype=DTYPES[dtype], device=self.device)
        if use == "probability":
            return flat.uniform_()
        return flat.uniform_(0.5, 1.5) if use == "positive" else flat.normal_()

    def _integers(self, spec: TensorSpec, bound: int) -> Tensor:
        length = spec.span + 16
        if spec.dtype == "bool":
            return _view(torch.rand(length, device=self.device) < 0.9, spec, 0)
        low = 0 if bound else 1  # Plain integers may be divisors.
        return _view(torch.randint(low, bound or 100, (length,), dtype=DTYPES[spec.dtype], device=self.device), spec, 0)

    def _recurrent(self, op: Op) -> functools.partial[Any]:
        """Call the layer through a module, which puts all weights in one block, as cuDNN wants."""
        rnn = Recurrent.of(op)
        projected, hidden = (state.shape[-1] for state in (rnn.hx if op.base_name == "lstm" else (rnn.hx, rnn.hx)))
        options: dict[str, Any] = {"device": self.device, "dtype": DTYPES[rnn.params[0].dtype]}
        options |= {"bias": rnn.has_biases, "batch_first": rnn.batch_first, "bidirectional": rnn.bidirectional}
        options |= {"proj_size": projected} if projected != hidden else {}
        options |= {"nonlinearity": "relu"} if op.base_name == "rnn_relu" else {}
        options |= {"dropout": rnn.dropout} if rnn.num_layers > 1 else {}
        module = _RECURRENT[op.base_name](rnn.input.shape[-1], hidden, rnn.num_layers, **options)
        return functools.partial(module.train(rnn.train), self.floats(rnn.input, "read"), self._argument(op, 1, rnn.hx))

    def _gradient(self, op: Op) -> Callable[[], Any]:
        (grad, wanted, *_), forward = op.args, forward_of(op)
        call = self.call_of(forward)
        grad = self.floats(grad, "read")
        if forward.kind == "conv":  # Its forward call would build a plan that nothing needs.
            source, weight, _, *options = call.args
            mask = [part in wanted for part in range(3)]
            backward = torch.ops.aten.convolution_backward.default
            return functools.partial(backward, grad, source, weight, None, *options, mask)
        operands = tensors_in([call.args, tuple(call.keywords.values())])
        if isinstance(call.func, nn.Module):
            operands += call.func.parameters()
        leaves = [operands[index].requires_grad_() for index in wanted]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(self._on_both_sides, _from_its_side):
            result = tensors_in(call())[0]
            if forward.kind == "recurrent" and Recurrent.of(op).batch_first:  # The record has the steps first.
                result = result.transpose(0, 1)

        def differentiate() -> Any:
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(result, leaves, grad, retain_graph=True)

        return differentiate

    def _on_both_sides(self, saved: Tensor) -> tuple[Tensor, Tensor]:
        return saved.detach(), saved.detach().to(self.device)

    def _optimizer(self, op: Op) -> Callable[[], Any]:
        step = OptimizerStep.of(op)
        weights = [torch.randn(size, dtype=DTYPES[step.flat.dtype], device=self.device) for size in step.sizes]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        return new_optimizer(optimizer_of(op), weights).step


def new_optimizer(name: str, weights: Sequence[Tensor]) -> torch.optim.Optimizer:
    """Return PyTorch's default optimiser of that name, without the checks that forbid capturing its step."""
    make = functools.partial(torch.optim.SGD, momentum=0.9) if name == "sgd" else torch.optim.AdamW
    optimizer = make(weights, lr=_RATE, foreach=True)
    for check in dir(optimizer):  # They refuse AdamW, since a replay would not count the step. That costs no time.
        if check.endswith("graph_capture_health_check"):
            setattr(optimizer, check, lambda: None)
    return optimizer


def _from_its_side(saved: tuple[Tensor, Tensor]) -> Tensor:
    """Pick the copy that attention's gradient wants of its dropout seed: the host's, or in a capture the GPU's."""
    return saved[saved[1].is_cuda and torch.cuda.is_current_stream_capturing()]


def _view(flat: Tensor, spec: TensorSpec, start: int) -> Tensor:
    return flat.as_strided(spec.shape, spec.strides, start + spec.offset_bytes // spec.item_bytes).detach()


def _index_bound(op: Op) -> int:
    """Return the size of the dimension that an operator's integers index, or 0 if they are not indices."""
    if op.base_name.startswith("nll_loss"):
        scores = op.inputs[op.base_name.endswith("backward")]  # It follows the gradient.
        return scores.shape[:2][-1]
    if op.base_name in _INDEX_ONE_DIMENSION:
        source, dim, *_ = op.args
        return int(source.shape[0 if op.base_name == "embedding" else dim])
    return 0
