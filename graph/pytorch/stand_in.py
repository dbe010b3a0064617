"""Copies a model and its inputs to the meta device, in the wanted precision and layout, without touching them."""

import copy
import dataclasses
import functools
import types
import weakref
from collections import OrderedDict, UserDict
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

from ..memory import allocated
from ..tensor import TensorSpec
from .convert import DTYPES, META, meta_tensor, spec_of, tensors_in
from .values import Values

_ATOMS = frozenset((type(None), bool, int, float, str, types.FunctionType))
_CONTAINERS = frozenset((dict, OrderedDict, set))
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class StandIns:
    """Like `copy.deepcopy`, but it copies only what can hold a module or a tensor, and no tensor's values."""

    def __init__(self, dtype: str | None, layout: str | None, train: bool = False) -> None:
        self.dtype = dtype
        self.layout = layout
        self.train = train
        self.parameters: dict[int, torch.Tensor] = {}  # The stand-ins, by their ids.
        self.values = Values()
        self.warnings: dict[str, None] = {}
        self._modules: set[int] = set()  # The ids of the stand-ins.
        self._results: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._lazy: list[torch.Tensor] = []
        self._copies: dict[int, tuple[Any, Any]] = {}  # The original is kept alive, so that its id stays its own.

    def create(self, spec: TensorSpec, original: torch.Tensor) -> torch.Tensor:
        result = meta_tensor(spec)
        self.values.note_source(result, original)
        return result

    def tensor(self, original: torch.Tensor, *, cast: bool | None = None) -> torch.Tensor:
        """Return a tensor's stand-in. `Module.to` casts parameters and buffers, but not loose tensors."""
        if id(original) in self._copies:
            known: torch.Tensor = self._copies[id(original)][1]
            return known
        is_parameter = isinstance(original, nn.Parameter)
        cast = is_parameter if cast is None else cast
        dtype = DTYPES[self.dtype] if cast and self.dtype and original.is_floating_point() else original.dtype
        result: torch.Tensor
        if nn.parameter.is_lazy(original):
            lazy_type: Any = type(original)
            result = lazy_type(requires_grad=original.requires_grad, device=META, dtype=dtype)
            self._lazy.append(result)
        else:
            result = self.create(_converted(spec_of(original), dtype, self.layout if cast else None), original)
            if is_parameter:
                result = nn.Parameter(result, original.requires_grad)
            elif self.train and original.requires_grad:
                require_grad(result, leaf=original.is_leaf or not cast)
        if is_parameter:
            self.parameters[id(result)] = result
        self._copies[id(original)] = original, result
        return result

    def own(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace a tensor that a gradient must not reach, since it is the user's."""
        foreign = id(tensor) not in self.parameters if isinstance(tensor, nn.Parameter) else not tensor.is_meta
        if not (foreign and tensor.requires_grad) or id(tensor) in self._results:
            return tensor
        with _disable_current_modes():  # It was there before the call, so it is no work of the call's.
            return self.tensor(tensor)

    def own_module(self, module: nn.Module) -> nn.Module:
        if id(module) in self._modules:
            return module
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            stand_in: nn.Module = self.of(module)
        return stand_in

    def note_results(self, results: Any) -> None:
        """Tell `own` what the traced call has made. A gradient may pass through a result on the host."""
        for result in tensors_in(results):
            if result.is_cpu and result.grad_fn:
                self._results[id(result)] = result

    def resident_bytes(self) -> int:
        built = [tensor for tensor in self._lazy if not nn.parameter.is_lazy(tensor)]
        return self.values.source_bytes() + sum(allocated(tensor.nbytes) for tensor in built)

    def of(self, value: Any, *, cast: bool | None = None) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind in _CONTAINERS and not value:
            return kind()
        if isinstance(value, torch.Tensor):
            return self.tensor(value, cast=cast)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, nn.Module):
            return self._module(value)
        if kind is tuple and _ATOMS.issuperset(map(type, value)):
            return value
        if isinstance(value, dict | UserDict):
            result = self._remember(value, {} if kind is dict else copy.copy(value))
            for key, item in value.items():
                result[key] = self.of(item, cast=cast)
            return result
        if kind is list:
            result = self._remember(value, [])
            result += [self.of(item, cast=cast) for item in value]
            return result
        if kind in (tuple, set) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(kind, "_make", kind)(self.of(item, cast=cast) for item in value)
        return self._other(value, cast)

    def _other(self, value: Any, cast: bool | None) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.of(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if isinstance(value, RemovableHandle):  # Removing a hook must remove the stand-in's.
            handle = copy.copy(value)
            hooks, key, extra = value.__getstate__()[0], value.id, [ref() for ref in value.extra_dict_ref]
            handle.__setstate__((self.of(hooks), key, self.of(extra)))
            return handle
        if isinstance(value, types.SimpleNamespace) or (cast and dataclasses.is_dataclass(type(value))):
            result = self._remember(value, copy.copy(value))
            for name, item in getattr(value, "__dict__", {}).items():
                result.__dict__[name] = self.of(item, cast=cast)
            return result
        return value

    def _remember(self, original: Any, result: Any) -> Any:
        self._copies[id(original)] = original, result
        return result

    def _module(self, module: nn.Module) -> Any:
        if isinstance(module, _WRAPPERS):
            return self.of(module.module)
        if "_orig_mod" in module._modules or module.__dict__.get("_compiled_call_impl"):
            self.warnings["torch.compile is not modelled: this is the time of the unfused operators"] = None
            if "_orig_mod" in module._modules:
                return self.of(module._modules["_orig_mod"])
        if isinstance(module, torch.jit.ScriptModule):
            return self._remember(module, self._scripted(module))
        result = self._remember(module, object.__new__(type(module)))
        self._modules.add(id(result))
        state = result.__dict__
        for registry in ("_parameters", "_buffers"):  # First, since a plain attribute may name the same tensor.
            state[registry] = self.of(module.__dict__[registry], cast=True)
        for name, item in module.__dict__.items():
            if (kind := type(item)) in _ATOMS:  # Nearly all attributes are of these two sorts, so they skip a call.
                state[name] = item
            elif kind in _CONTAINERS and not item:
                state[name] = kind()
            elif name not in state:
                state[name] = self.of(item)
        state.pop("_compiled_call_impl", None)
        return result

    def _scripted(self, module: nn.Module) -> nn.Module:
        """Its state lives in C++, so only it can copy itself. Then its tensors are swapped one by one."""
        self.warnings["TorchScript is traced as plain operators: fusion and autocast inside it are not modelled"] = None
        result = copy.deepcopy(module)
        for source, target in zip(module.modules(), result.modules(), strict=True):
            self._modules.add(id(target))
            for registry in ("_parameters", "_buffers"):
                for name, tensor in getattr(source, registry).items():
                    getattr(target, registry)[name] = self.of(tensor, cast=True)
        return result


def require_grad(tensor: torch.Tensor, leaf: bool) -> None:
    """A model may overwrite an input that is no leaf."""
    if leaf:
        tensor.requires_grad_()
    else:
        with torch.enable_grad():
            tensor.detach_().copy_(tensor.clone().requires_grad_())


@functools.lru_cache(maxsize=50_000)
def _converted(spec: TensorSpec, dtype: torch.dtype, layout: str | None) -> TensorSpec:
    """Return what `Tensor.to` makes of a tensor: it keeps the strides if they already suggest the wanted order."""
    name = str(dtype).removeprefix("torch.")
    if layout and len(spec.shape) in (4, 5):
        nhwc = layout == "nhwc"
        if name != spec.dtype or spec.suggests_channels_last != nhwc:
            return TensorSpec.dense(spec.shape, name, nhwc)
    return TensorSpec(spec.shape, spec.strides, name) if spec.is_dense else TensorSpec.dense(spec.shape, name)
