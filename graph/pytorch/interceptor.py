"""Catches, above the dispatcher, the calls that the meta device would take apart or answer differently from CUDA."""

import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any

import torch
import torch.nn.functional as F
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode

from ..op import Op
from . import notes
from .attention import without_causal_bias
from .convert import META, map_tensors, tensors_in
from .device_queries import QUERIES, asked_by, is_gpu
from .eight_bits import QuantisedWeight
from .fused_operators import FUSED_OPERATORS
from .guesses import Call
from .higher_order import has_eager_kernel, nothing, run_higher_order, with_globals
from .recorder import Recorder
from .stand_in import StandIns

_FUNCTIONS = frozenset((BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType))


class Interceptor(TorchFunctionMode):
    """Hands each call of a function in `_HANDLERS` to the method that says what CUDA would do."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        recorder.interceptor = weakref.ref(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and QuantisedWeight in types:  # The weight takes over, and its calls come back here.
            return NotImplemented
        kwargs = kwargs or {}
        self.recorder.limits.check()
        self.recorder.function_calls += 1
        if kwargs and is_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": META}
        if handler := _HANDLERS.get(func):
            return handler(self, func, args, kwargs)
        if type(func) not in _FUNCTIONS and isinstance(func, HigherOrderOperator):  # The second test is slow.
            if not has_eager_kernel(func):
                return func(*args, **kwargs)
            with self:
                return run_higher_order(self.recorder, func, args, kwargs)
        if func in FUSED_OPERATORS or self.recorder.autocast.stack[-1]:
            return self._call(func, args, kwargs)
        return func(*args, **kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.recorder.autocast.dtype is None:
            return self._launch(func, args, kwargs)
        return self.recorder.autocast.call(func, args, kwargs, self._launch, FUSED_OPERATORS)

    def _launch(self, func: Any, args: Any, kwargs: Any) -> Any:
        record = FUSED_OPERATORS.get(func)
        return record(self.recorder, func, args, kwargs) if record else func(*args, **kwargs)

    def attention(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self._call(func, *without_causal_bias(self.recorder, args, kwargs))

    def step_into(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Keep this mode on for the calls that the function makes."""
        with self:
            return with_globals(func, has_torch_function=nothing, has_torch_function_unary=nothing)(*args, **kwargs)

    def can_drop_padding(self, func: Any, args: Any, kwargs: Any) -> bool:
        """Answer no when `TransformerEncoder` checks its mask on the host. Where it could, its fast path has run."""
        self.recorder.capturable = False
        return False

    def is_valid(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Let unknown values pass when `torch.distributions` checks its arguments."""
        return self.recorder.read(args[0].all(), assume=1) if args[0].is_meta else func(*args)

    def set_item(self, func: Any, args: Any, kwargs: Any) -> Any:
        target, index, value = args
        if target.is_meta and isinstance(value, int | float):  # CUDA leaves the number on the host.
            value = torch.full((), value, dtype=target.dtype, device="cpu")
        return func(target, index, value)

    def to(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(args[0], META, *args[2:], **kwargs) if args[1:] and is_gpu(args[1]) else func(*args, **kwargs)

    def cuda(self, func: Any, args: Any, kwargs: Any) -> Any:
        return args[0].to(META)

    def to_host(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(args[0].cpu(), *args[1:], **kwargs)

    def query(self, func: Any, args: Any, kwargs: Any) -> Any:
        return QUERIES[func](self.recorder, func, *args)

    def address(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Stop a kernel from being launched on the null address of a meta tensor, which would break a real GPU."""
        if args[0].is_meta and (self.recorder.in_custom_operator or asked_by("triton")):
            raise RuntimeError("it launches a kernel of its own, which cannot be traced")
        return func(*args)

    def to_type(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Stay on the meta device in `x.type(torch.cuda.HalfTensor)` and `x.type(y.type())`, which name a device."""
        if not args[1:] and not kwargs:
            return self.query(func, args, kwargs)
        kind = args[1] if args[1:] else None
        name = kind if isinstance(kind, str) else f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
        if not name.startswith(("torch.cuda.", "torch.meta.")):
            return func(*args, **kwargs)
        return args[0].to(META, getattr(torch, name.rpartition(".")[2]).dtype)

    def note(self, func: Any, args: Any, kwargs: Any) -> None:
        self.recorder.note(*args)

    def opaque(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, operands, outputs = args
        inputs: list[torch.Tensor] = []
        described = self.recorder.describe([tensor for tensor in operands if tensor.is_meta], inputs)
        op = Op(f"{name.replace('.', '_')}.default", described, tuple(outputs))
        return self.recorder.launch_fused(op, inputs, Call(None, (), {}, []))

    def from_data(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Build `torch.tensor(data, device=...)` on the host first, as the meta device would drop its values."""
        if tensors_in(args) or kwargs.get("device") not in (META, "meta"):
            return func(*args, **kwargs)
        with torch._C._DisableTorchDispatch():
            values = func(*args, **kwargs | {"device": "cpu"})
        return values.to(META)


class StepInterceptor(Interceptor):
    """Also keeps autograd away from the user's own tensors, such as a parameter that a closure holds."""

    def __init__(self, recorder: Recorder, stand_ins: StandIns) -> None:
        super().__init__(recorder)
        self._stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self._stand_ins.own, (args, kwargs))
        result = super().__torch_function__(func, types, args, kwargs)
        if func in (F.embedding, F.embedding_bag) and kwargs.get("sparse") and result.requires_grad:
            raise RuntimeError("sparse gradients are not supported: build the embedding with sparse=False")
        self._stand_ins.note_results(result)
        return result


_HANDLERS: dict[Any, Callable[[Interceptor, Any, Any, Any], Any]] = {
    torch._nested_tensor_from_mask_left_aligned: Interceptor.can_drop_padding,
    F.scaled_dot_product_attention: Interceptor.attention,
    F.multi_head_attention_forward: Interceptor.step_into,
    **dict.fromkeys((torch.autograd.backward, torch.autograd.grad, torch.Tensor.backward), Interceptor.step_into),
    torch._is_all_true: Interceptor.is_valid,
    torch.Tensor.__setitem__: Interceptor.set_item,
    torch.Tensor.to: Interceptor.to,
    torch.Tensor.cuda: Interceptor.cuda,
    **dict.fromkeys(QUERIES, Interceptor.query),
    torch.Tensor.data_ptr: Interceptor.address,
    torch.Tensor.type: Interceptor.to_type,
    **dict.fromkeys((torch.Tensor.tolist, torch.Tensor.numpy), Interceptor.to_host),
    **dict.fromkeys((torch.Tensor.__array__, torch.Tensor.__format__), Interceptor.to_host),
    notes.note: Interceptor.note,
    notes.opaque: Interceptor.opaque,
    torch.tensor: Interceptor.from_data,
    torch.as_tensor: Interceptor.from_data,
}
