"""Records the ATen operators that meta tensors pass through, and gives their results CUDA's strides."""

import functools
import gc
import operator
import re
import time
from collections.abc import Callable
from typing import Any, Literal

import torch

from ...errors import first_line
from ..graph import Graph, HostWork, Node
from ..notice import Notice
from ..op import Op
from ..tensor import TensorSpec
from .autocast import Autocast
from .convert import (
    DTYPES,
    JAGGED,
    META,
    PLAIN_TYPES,
    QUANTISED,
    in_schema_order,
    map_tensors,
    meta_tensor,
    plain,
    spec_of,
    tensors_in,
)
from .cuda_strides import with_cuda_strides
from .custom_operators import has_fake_kernel, is_written_in_python
from .decompositions import DECOMPOSITIONS
from .eight_bits import QuantisedWeight
from .footprint import Footprint
from .guesses import Call, Guesser
from .meta_kernels import check_operands, meta_result
from .modes import COMPOSITE, ThreadMode, has_kernel
from .notes import unknown_values
from .randomness import draw
from .selections import KEEPS_ALL, MAX_ASSUMED_BOXES, READS_VALUES, all_kept
from .settings import Settings
from .values import Values
from .watchdog import Limits

aten = torch.ops.aten

_MAX_MEMOISED = 200_000
# Meta kernels are written in Python and cost up to a millisecond, so each distinct call runs one only once.
_memo: dict[tuple[Any, ...], tuple[Op, Any]] = {}

_FREE = frozenset(
    """_unsafe_view unsafe_split unsafe_split_with_sizes set_ resize_ resize_as_ is_same_size record_stream
    is_pinned""".split()
)
_REPEATS = re.compile(r"(?<=\.)\d+(?=\.)")  # One warning stands for a module in all of its layers.
Role = Literal["free", "allocates", "skipped", "composite", "reads_values", "custom", "quantised", "nested", "kernel"]


@functools.cache
def _role(overload: Any) -> Role:
    name = overload.overloadpacket.__name__
    if not torch._C._dispatch_has_kernel(overload.name()) or overload.namespace == "prim":  # As for `dim`.
        return "free"
    own_backward = name.endswith("_backward") and has_kernel(overload, torch._C.DispatchKey.CPU)
    if overload.namespace == "quantized" or name.startswith(("quantize_per_", "quantized_")):
        return "quantised"
    if name.startswith(("_nested_tensor_from", "_nested_view_from_buffer")):
        return "nested"
    if has_kernel(overload, COMPOSITE) and not own_backward:  # Seen under inference_mode.
        return "composite"
    if overload.namespace != "aten" and is_written_in_python(overload):
        return "custom"
    if name.startswith(("empty", "new_empty")):
        return "allocates"
    if overload.is_view or torch.Tag.inplace_view in overload.tags or name in _FREE:
        return "free"
    if name.startswith(("_assert", "_functional_assert")):
        return "skipped"
    return "reads_values" if name in READS_VALUES else "kernel"


@functools.cache
def op_name(overload: Any) -> str:
    name: str = overload.__name__  # `where.self_out` runs the kernel of `where.self`, and `out=` is no argument.
    return name.removesuffix("_out") if overload.namespace == "aten" else f"{overload.namespace}::{name}"


class Recorder(ThreadMode):
    """Records the operators on meta tensors, which stand for the GPU's. Work on CPU tensors just runs."""

    def __init__(
        self,
        settings: Settings,
        stand_in: Callable[[torch.Tensor], torch.Tensor],
        values: Values,
        footprint: Footprint,
    ) -> None:
        self.settings = settings
        self.stand_in = stand_in
        self.values = values
        self.footprint = footprint
        self.autocast = Autocast(DTYPES[name] if (name := settings.precision.autocast) else None)
        self.limits = Limits()
        self.interceptor: Any = None  # A weak reference to the function mode, which is off inside an operator.
        self.in_custom_operator = False
        self.module = ""
        self.nodes: list[Node] = []
        self.notices: dict[Notice, None] = {}  # Each once, in order.
        self.capturable = True
        self._waits: dict[int, None] = {}  # As in `Graph`, each once.
        self._is_detector = False  # Its thresholds on scores are taken to keep everything, unlike those of a router.
        self.buffers = footprint.new_buffers()
        self.live_bytes: list[int] = []
        self.module_calls = self.function_calls = self._views = self.autograd_nodes = 0  # Since the last node.
        self.host: list[HostWork] = []

    def graph(self, outputs: tuple[int, ...]) -> Graph:
        host = *self.host, self.host_work()
        graph = Graph(tuple(self.nodes), (), self.capturable, outputs, host=host, waits=tuple(self._waits))
        return graph.with_notices(self.notices)

    def note(self, notice: Notice) -> None:
        self.notices[notice] = None

    def host_work(self) -> HostWork:
        return HostWork(self.module_calls, self.function_calls, self._views, self.autograd_nodes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.limits.check()
        if QuantisedWeight in types:  # It calls operators on its parts, which come back here.
            return NotImplemented
        kwargs = kwargs or {}
        if func is aten._convolution.default:  # As `torch.jit.trace` stores it: with cuDNN's global flags at the end.
            func, args = aten.convolution.default, args[:9]
        if func is aten._pack_padded_sequence.default:  # It reads the lengths on the host, and joins slices.
            lengths = self.read(args[1], assume=args[0].shape[args[2]]) if args[1].is_meta else args[1]
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, args[0], lengths, args[2])
        role = _role(func)
        if role == "free":
            self._views += 1
            return func(*args, **kwargs)
        if role == "allocates":
            if (result := func(*args, **kwargs)).is_meta and result.layout is torch.strided:
                self.buffers.of(result, made=True)
            return result
        if role == "composite":
            if types and any(tensor.is_nested for tensor in tensors_in(args)):  # It would call itself without end.
                raise RuntimeError(JAGGED)
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if role == "quantised":
            raise RuntimeError(f"{QUANTISED}, and it calls {func.name()}")
        if role == "nested":
            raise RuntimeError(JAGGED)
        if role == "skipped":
            return None
        operands = tensors_in(args)
        if not operands and func is aten.equal.default:  # TorchScript's optimiser compares its constants.
            return args[0] == args[1]
        device = kwargs.get("device")
        if device != META and all(t.is_cpu and not isinstance(t, torch.nn.Parameter) for t in operands):
            return self._on_host(func, args, kwargs)
        if func is aten._to_copy.default and device is not None and device.type == "cpu":
            return self.footprint.note_copy(self.read(args[0]).to(kwargs.get("dtype", args[0].dtype)))
        if func is aten.copy_.default and args[0].is_cpu:
            return self._on_host(func, (args[0], self.read(args[1])), {})
        if role == "reads_values":
            return self._from_values(func, args, kwargs)
        if not all(tensor.is_meta for tensor in operands):
            if func is aten._to_copy.default and args[0].is_cpu:
                self.capturable = False
                source = args[0].detach() if args[0].grad_fn else args[0]
                return self.stand_in(source.to(kwargs.get("dtype", source.dtype)))
            args = map_tensors(self._on_device, args)
        if role == "custom":
            return self._custom(func, args, kwargs)
        if func is aten._grouped_mm.default:
            self._assumed("that all experts get equally many tokens")
            self.capturable &= args[0].dtype == torch.bfloat16
        if func in DECOMPOSITIONS:
            with self:
                if (result := DECOMPOSITIONS[func](*args, **kwargs)) is not NotImplemented:
                    return result
        if func is aten.index.Tensor and any(t.dtype == torch.bool for t in tensors_in(args[1])):
            args = args[0], [index for mask in args[1] for index in self._positions(mask)]
        return self._launch(func, args, kwargs)

    def _custom(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace the body of a custom operator. If its work is done outside PyTorch, record the operator itself."""
        count, outer, self.in_custom_operator = len(self.nodes), self.in_custom_operator, True
        try:
            with torch._C._EnableTorchFunction(), self.interceptor(), self, torch.no_grad():
                result = func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
            if len(self.nodes) > count or not has_fake_kernel(func):
                return result
        except Exception as error:
            if not has_fake_kernel(func):
                cause = f"{func.name()} has no fake kernel, and its body cannot be traced: {first_line(error)}"
                raise RuntimeError(cause) from error
        finally:
            self.in_custom_operator = outer
        return self._launch(func, args, kwargs)

    def _on_host(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = draw(func, args, kwargs)
        if func._schema.is_mutable:
            self.footprint.note_write(result)
        return result

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        host_scalar = tensor.is_cpu and tensor.dim() == 0 and not isinstance(tensor, torch.nn.Parameter)
        return tensor if tensor.is_meta or host_scalar else self.stand_in(tensor)

    def _launch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs: list[torch.Tensor] = []
        described = self.describe(in_schema_order(func, args, kwargs), inputs)
        name = op_name(func)
        tf32 = self.settings.allows_tf32(name)
        # 1, 1.0 and True are equal as keys, but promote differently.
        key = func, described, tuple(map(type, described)), tf32, torch.get_default_dtype()
        if func._schema.is_mutable:
            result = self._mutated(func, args, kwargs)
            op = self.op(name, described, tuple(map(spec_of, tensors_in(result))))
        else:
            known = _memo.get(key)
            if known is None:
                if len(_memo) >= _MAX_MEMOISED:
                    _memo.clear()
                known = _memo[key] = self._infer(func, args, kwargs, described)
                gc.collect(0)  # A meta kernel may leave a cycle that holds the callers' frames, and so their tensors.
            op, form = known
            result = _fill(form, iter(op.outputs))
        results = tensors_in(result)
        self.record(op, inputs, Call(func, args, kwargs, results, torch.Tag.nondeterministic_seeded in func.tags))
        return result

    def _mutated(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        in_place = func.overloadpacket.__name__.endswith("_") and isinstance(args[0], torch.Tensor)
        if in_place and all(tensor.shape == args[0].shape for tensor in tensors_in(args)):
            return args[0]  # Nothing to check or to broadcast.
        return func(*args, **kwargs)

    def _infer(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], described: Any) -> tuple[Op, Any]:
        name = op_name(func)
        if func is aten.native_batch_norm.default:  # The public operator, which chooses between cuDNN and this one.
            name, described = "batch_norm.default", (*described, True)
        check_operands(Op(name, described, ()))
        result = meta_result(func, args, kwargs)
        outputs = tuple(spec_of(tensor)._replace(offset_bytes=0) for tensor in tensors_in(result))
        op = with_cuda_strides(self.op(name, described, outputs))
        return op, map_tensors(lambda _: TensorSpec, result)

    def describe(self, value: Any, found: list[torch.Tensor]) -> Any:
        """Return arguments as an `Op` holds them, and add their tensors to `found`."""
        if isinstance(value, torch.Tensor):
            if not value.is_meta:
                return plain(value.item())
            found.append(value)
            return spec_of(value)
        if isinstance(value, (list, tuple)):
            return tuple([item if type(item) in PLAIN_TYPES else self.describe(item, found) for item in value])
        return plain(value)

    def op(self, name: str, args: tuple[Any, ...], outputs: tuple[TensorSpec, ...]) -> Op:
        """Return the record of a call, with TF32 on if the settings allow it for the operator's kind."""
        return Op(name, args, outputs, self.settings.allows_tf32(name) and outputs[0].dtype == "float32")

    def fused(self, overload: Any, args: Any, kwargs: Any, outputs: tuple[TensorSpec, ...]) -> list[torch.Tensor]:
        """Record one operator where the meta device would run many."""
        inputs: list[torch.Tensor] = []
        op = self.op(op_name(overload), self.describe(in_schema_order(overload, tuple(args), kwargs), inputs), outputs)
        return self.launch_fused(op, inputs, Call(overload, tuple(args), kwargs, []))

    def launch_fused(self, op: Op, inputs: list[torch.Tensor], call: Call) -> list[torch.Tensor]:
        results = [meta_tensor(output) for output in op.outputs]
        Recorder.record(self, op, inputs, call._replace(results=results))
        return results

    def record(self, op: Op, inputs: list[torch.Tensor], call: Call) -> None:
        if self.values.noting:
            self.values.calls.append(call)
        self.append(op, tuple(map(self.buffers.of, inputs)), call.results)

    def append(self, op: Op, reads: tuple[int, ...], results: list[torch.Tensor]) -> None:
        if any(0 not in output.shape for output in op.outputs):  # An empty result launches nothing.
            writes = tuple([self.buffers.of(result, made=True) for result in results])
            self.host.append(self.host_work())
            self.module_calls = self.function_calls = self._views = self.autograd_nodes = 0
            self.live_bytes.append(self.buffers.live_bytes)
            self.nodes.append(Node(op, self.module, reads, writes))
            self.limits.count_operators(1)

    def extend(self, nodes: list[Node], live_bytes: list[int], host: list[HostWork]) -> None:
        """Add nodes that were recorded earlier, with the host's work before each and after the last."""
        *before, after = HostWork(*map(operator.add, self.host_work(), host[0])), *host[1:]
        self.module_calls, self.function_calls, self._views, self.autograd_nodes = after
        self.host += before
        self.live_bytes += live_bytes
        self.nodes += nodes
        self.limits.check()
        if nodes:
            self.limits.count_operators(len(nodes))

    def read(self, tensor: torch.Tensor, *, assume: int = 0) -> torch.Tensor:
        """Return a tensor's values on the CPU. If they cannot be known, say so and fill it with `assume`."""
        if (known := self._values_of(tensor)) is not None:
            return known
        assume = assume or int(self.values.assumptions.answer(False))
        self._assumed(bool(assume) if tensor.dtype == torch.bool else assume)
        return torch.full(tensor.shape, assume, dtype=tensor.dtype, device="cpu")

    def _values_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        self.capturable, self._waits[len(self.nodes)] = False, None
        start = time.thread_time()
        known = self.values.of(tensor) if tensor.is_meta else tensor.detach().cpu()
        if known is None:
            draws_scores = not self._is_detector and self.values.assumptions.answer(True)
            guesser = Guesser(self.values.of, self.values.picked, draws_scores)
            if (known := self.values.of(tensor, guesser)) is not None:
                self._assumed(" and ".join(guesser.assumed))
        self.limits.count_read(time.thread_time() - start, self.notices)
        return known

    def _assumed(self, what: object) -> None:
        self.note(unknown_values(_REPEATS.sub("*", self.module) or "the model", what))

    def _from_values(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, operands = func.overloadpacket.__name__, tensors_in(args)
        self._is_detector |= name == "nms"
        found = [self._values_of(tensor) if name in KEEPS_ALL else self.read(tensor) for tensor in operands]
        if name == "masked_select" and (mask := found[1]) is not None and found[0] is None:
            result = args[0].new_empty(int(torch.broadcast_tensors(args[0], mask)[1].sum()), device=META)
        elif any(values is None for values in found):
            self._assumed(f"{MAX_ASSUMED_BOXES:,} boxes at most, all kept" if name == "nms" else "that all is selected")
            args, result = all_kept(name, args)
        else:
            values = iter(found)
            result = func(*map_tensors(lambda _: next(values), args), **kwargs)
        known = all(tensor.is_cpu for tensor in tensors_in(result))
        result = map_tensors(self.stand_in, result) if known else result
        if results := tensors_in(result):
            inputs: list[torch.Tensor] = []
            described = self.describe(in_schema_order(func, map_tensors(self._on_device, args), kwargs), inputs)
            op = self.op(op_name(func), described, tuple(map(spec_of, results)))
            self.record(op, inputs, Call((lambda: ()) if known else None, (), {}, results))
        return result

    def _positions(self, index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if index is None or index.dtype != torch.bool:
            return (index,)
        return tuple(self._from_values(aten.nonzero.default, (index,), {}).unbind(1))


def _fill(form: Any, outputs: Any) -> Any:
    if form is TensorSpec:
        return meta_tensor(next(outputs))
    return type(form)(_fill(item, outputs) for item in form) if type(form) in (list, tuple) else form
