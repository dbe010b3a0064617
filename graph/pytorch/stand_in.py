"""Copies a model and its inputs to the meta device, in the wanted precision and layout, without touching them."""

import copy
import functools
import types
import weakref
from collections import OrderedDict, deque
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

from ..memory import allocated
from ..notice import Notice
from ..tensor import TensorSpec
from .closures import CODE, Closures, uncompiled
from .convert import DTYPES, META, meta_tensor, spec_of, tensors_in
from .footprint import Footprint
from .holders import ATOMS, attributes, built, holds_tensors, is_record, set_attribute
from .notes import COMPILED, OTHER_MODE, SCRIPTED
from .side_effects import SideEffects
from .values import Values
from .wrappers import Unwrapped, adapt, compiler_of, content_of, hooks_of, wrapped_name

_CONTAINERS = frozenset((dict, OrderedDict, set))
_COMPILER_NOTICES = {"other backend": COMPILED, "other mode": OTHER_MODE}
_REGISTRIES = frozenset(vars(nn.Module()))


class StandIns:
    """Makes the copies that a trace runs on. Of a model it copies only what can hold a module or a tensor."""

    def __init__(self, dtype: str | None, layout: str | None, train: bool = False) -> None:
        self.device = META
        self.dtype = dtype
        self.layout = layout
        self.train = train
        self.parameters: dict[int, torch.Tensor] = {}  # The stand-ins, by their ids.
        self.dropped_bytes = 0  # Of the stand-ins that quantising has replaced.
        self.values = Values()
        self.footprint = Footprint()
        self.side_effects = SideEffects(self.footprint)
        self.has_wrappers = False
        self.compiled: set[int] = set()  # The ids of the stand-ins whose modules Inductor compiles.
        self._closures = Closures()
        self.notices: dict[Notice, None] = {}
        self._results: dict[int, weakref.ref[torch.Tensor]] = {}
        self._lazy: list[torch.Tensor] = []
        self._arguments: list[int] = []  # Their keys among the copies.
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
        self.footprint.stand_ins.add(id(result))
        self._copies[id(original)] = original, result
        return result

    def own(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the stand-in of a tensor of the user's that a gradient could reach, and any other tensor as it is."""
        foreign = id(tensor) not in self.parameters if isinstance(tensor, nn.Parameter) else not tensor.is_meta
        if not (foreign and tensor.requires_grad):
            return tensor
        if (result := self._results.get(id(tensor))) and result() is tensor:
            return tensor
        with torch._C._DisableTorchDispatch():  # It was there before the call, so it is no work of the call's.
            return self.tensor(tensor)

    def own_module(self, module: nn.Module) -> nn.Module:
        if id(module) in self.footprint.stand_ins:
            return module
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            stand_in: nn.Module = self.whole(module)
        return stand_in

    def note_results(self, results: Any) -> None:
        """Tell `own` what the traced call has made. A gradient may pass through a result on the host."""
        for result in tensors_in(results):
            if result.is_cpu and result.grad_fn:
                self._results[id(result)] = weakref.ref(result)

    def lay_out_lazy_weights(self) -> None:
        """Give the weights of lazy modules their layout, once a first call has given them their shapes."""
        for tensor in self._lazy:
            if not nn.parameter.is_lazy(tensor):
                tensor.data = meta_tensor(_converted(spec_of(tensor), tensor.dtype, self.layout))

    def resident_bytes(self) -> int:
        built = [tensor for tensor in self._lazy if not nn.parameter.is_lazy(tensor)]
        return self.values.source_bytes() + sum(allocated(tensor.nbytes) for tensor in built) - self.dropped_bytes

    def arguments(self, arguments: Any) -> tuple[Any, list[torch.Tensor]]:
        """Return a copy of a call's arguments, and the tensors in it."""
        known = set(self._copies)
        result = self.of(arguments, cast=True)
        made = {key: copied for key, (_, copied) in self._copies.items() if key not in known}
        if not any(isinstance(copied, nn.Module | nn.Parameter) for copied in made.values()):  # Else the model's too.
            self._arguments = list(made)
        return result, [copied for copied in made.values() if isinstance(copied, torch.Tensor)]

    def forget_arguments(self) -> bool:
        """Have the arguments copied afresh next time, as a call may change them. Say whether there were any."""
        for key in self._arguments:
            self.footprint.stand_ins.discard(id(self._copies.pop(key)[1]))
        return bool(self._arguments)

    def whole(self, value: Any, *, cast: bool | None = None) -> Any:
        """Copy `value`, and then point the closures in it at the copies."""
        result = self.of(value, cast=cast)
        while self._closures.open:
            cell = self._closures.open.pop()
            if self._is_copied(held := cell.cell_contents) or isinstance(held, CODE):
                cell.cell_contents = self.of(held)
        return result

    def of(self, value: Any, *, cast: bool | None = None) -> Any:
        """Return the stand-in of any value. Its closures still hold the originals; see `whole`."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if isinstance(value, torch.Tensor):
            return self.tensor(value, cast=cast) if cast or value.layout is torch.strided else value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, nn.Module):
            return self._module(value)
        if kind is tuple and ATOMS.issuperset(map(type, value)):
            return value
        if isinstance(value, dict):
            result = self._remember(value, {} if kind is dict else copy.copy(value))
            for key, item in list(value.items()):  # Another thread may be adding to it.
                result[key] = self.of(item, cast=cast)
            return result
        if isinstance(value, list | deque):
            result = self._remember(value, [] if kind is list else copy.copy(value))
            result.clear()
            result.extend([self.of(item, cast=cast) for item in list(value)])
            return result
        if kind is PackedSequence:  # Its batch sizes stay on the host.
            data, _, *orders = value
            return PackedSequence(self.of(data, cast=cast), value.batch_sizes, *map(self.of, orders))
        if kind in (tuple, set) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return self._remember(value, getattr(kind, "_make", kind)([self.of(item, cast=cast) for item in (*value,)]))
        return self._other(value, cast)

    def _other(self, value: Any, cast: bool | None) -> Any:
        kind: type = type(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.of(value.__func__), self.of(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if isinstance(value, RemovableHandle):  # Removing a hook must remove the stand-in's.
            handle = copy.copy(value)
            hooks, key, extra = value.__getstate__()[0], value.id, [ref() for ref in value.extra_dict_ref]
            handle.__setstate__((self.of(hooks), key, self.of(extra)))
            return handle
        if is_record(kind) and holds_tensors(value):
            result = self._remember(value, (kind if kind is types.SimpleNamespace else object).__new__(kind))
            for name, item in attributes(value).items():
                set_attribute(result, name, self.of(item, cast=cast))
            return result
        self.side_effects.watch(value)
        return self._remember(value, value)

    def _function(self, function: types.FunctionType) -> Any:
        if source := uncompiled(function):
            self.notices[COMPILED] = None
            return self.of(source)
        self.side_effects.watch(function)
        return self._remember(function, self._closures.copy(function, self.of))

    def _is_copied(self, value: Any) -> bool:
        return id(value) in self._copies

    def _remember(self, original: Any, result: Any) -> Any:
        self._copies[id(original)] = original, result
        return result

    def _module(self, module: nn.Module) -> Any:
        result, compiler = self._copy_of_module(module), compiler_of(module)
        if compiler in _COMPILER_NOTICES:
            self.notices[_COMPILER_NOTICES[compiler]] = None
        if compiler and compiler != "other backend":
            self.compiled.add(id(content_of(result)))
        return result

    def _copy_of_module(self, module: nn.Module) -> Any:
        if inner := wrapped_name(built(module)):
            self.has_wrappers = True
            wrapper = Unwrapped(inner, self.of(module._modules[inner]), self.of(hooks_of(module)))
            self.footprint.stand_ins.add(id(wrapper))
            return self._remember(module, wrapper)
        if isinstance(module, torch.jit.ScriptModule):
            return self._remember(module, self._scripted(module))
        result = self._remember(module, object.__new__(type(module)))
        self.footprint.stand_ins.add(id(result))
        state = result.__dict__
        for registry in ("_parameters", "_buffers"):  # First, since a plain attribute may name the same tensor.
            state[registry] = self.of(tensors, cast=True) if (tensors := module.__dict__[registry]) else {}
        for name, item in module.__dict__.copy().items():
            if (kind := type(item)) in ATOMS:  # Nearly all attributes are of these two sorts, so they skip a call.
                state[name] = item
            elif kind in _CONTAINERS and not item and name in _REGISTRIES:
                state[name] = kind()
            elif name not in state and name != "_compiled_call_impl":
                state[name] = self.of(item)
        adapt(result, self.device)
        return result

    def _scripted(self, module: nn.Module) -> nn.Module:
        """Have a scripted module copy itself, as its state lives in C++, and then swap its tensors one by one."""
        self.notices[SCRIPTED] = None
        result = copy.deepcopy(module)
        for source, target in zip(module.modules(), result.modules(), strict=True):
            self.footprint.stand_ins.add(id(target))
            for registry in ("_parameters", "_buffers"):
                for name, tensor in getattr(source, registry).items():
                    getattr(target, registry)[name] = self.of(tensor, cast=True)
            if hasattr(source, "_flat_weights"):  # A recurrent layer reads its parameters from this list.
                target._flat_weights = self.of(source._flat_weights, cast=True)
        return result


def require_grad(tensor: torch.Tensor, leaf: bool) -> None:
    """Make a tensor require a gradient, as a leaf or not. A model may overwrite an input only if it is no leaf."""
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
