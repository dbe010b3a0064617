"""Traces one call of a model's stand-in."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ...errors import TilewaveError, first_line
from ..config import RunConfig
from ..graph import Graph, Memory
from ..memory import by_last_use, with_inputs_freed
from ..passes.inductor.compile import compile_graph
from ..passes.pipeline import apply_passes
from . import fast_paths, wrappers
from .cleanup import afterwards, cleans_up
from .convert import map_tensors, spec_of
from .device_queries import move_stored_device
from .footprint import HeldInputs
from .holders import outputs_of
from .inputs import Arguments, check_sizes
from .interceptor import Interceptor
from .notes import COMPILED, OTHER_MODE
from .patches import ActiveTrace, apply_patches
from .quantise import quantise
from .randomness import OwnDraws
from .recorder import Recorder
from .settings import Settings
from .stand_in import StandIns
from .torch_state import keep_torch_state
from .torchscript import ScriptMode

R = TypeVar("R")

_MAX_SHOWN = 8  # Inputs in an error message.
GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{when}_hooks")
    for when in ("forward", "forward_pre", "backward", "backward_pre")
]


class Traced(NamedTuple):
    """A traced call."""

    graph: Graph  # As recorded, before any pass.
    config: RunConfig
    arguments: Arguments  # What the inputs were taken to mean.
    result: Any
    inputs: tuple[int, ...]  # The buffers behind the tensors of the arguments.
    wrapped: tuple[str, ...] = ()  # The modules that are wrapped in `torch.compile`.

    def after_passes(self) -> Graph:
        """Return the graph as it runs under the config."""
        graph = apply_passes(self.graph, self.config)
        if self.config.compile is None:
            return compile_graph(graph, self.wrapped) if self.wrapped else graph
        moot = (COMPILED,) if self.config.compile else (COMPILED, OTHER_MODE)
        return (
            graph.with_notices([notice for notice in graph.notices if notice not in moot]) if graph.notices else graph
        )


def _set_training(modules: Collection[nn.Module], training: bool) -> bool:
    """Do what `train` does, at a tenth of its cost. Return False, with nothing done, if a module has its own way."""
    hooks = "train", "eval", "__setattr__"
    if any(getattr(kind, name) is not getattr(nn.Module, name) for kind in set(map(type, modules)) for name in hooks):
        return False
    if any("train" in vars(module) or "eval" in vars(module) for module in modules):
        return False
    for module in modules:
        vars(module)["training"] = training
    return True


class CallTracer:
    """Calls a stand-in of a model in eval mode, and records its operators."""

    recorder_type: type[Recorder] = Recorder

    def __init__(self, config: RunConfig, stand_ins: StandIns | None = None) -> None:
        self.config, self.precision = config, config.arithmetic
        self.stand_ins = stand_ins or StandIns(self.precision.dtype, config.layout, config.train)
        self.settings = Settings(config, self.stand_ins)
        self.inputs: list[torch.Tensor] = []
        self._spent_bytes = 0  # Of the inputs of an earlier call.
        self._start()

    def _start(self) -> None:
        stand_ins = self.stand_ins
        self.recorder = self.recorder_type(self.settings, stand_ins.tensor, stand_ins.values, stand_ins.footprint)
        self.autocast = self.recorder.autocast
        self.scripts = ScriptMode(self.stand_ins)

    @cleans_up
    def trace(self, original: nn.Module, arguments: Arguments, cast: bool) -> Traced:
        # A checkpoint's node holds the stand-in, and Python cannot collect a cycle through autograd's nodes.
        afterwards(self._start)
        afterwards(self.stand_ins.values.calls.clear)
        afterwards(self.stand_ins.side_effects.undo)
        self.settings.keep()
        args, kwargs = self._arguments(arguments, cast)
        input_bytes = self.stand_ins.values.source_bytes()
        check_sizes(self.inputs, args[0] if args else None)
        try:
            model, modules = self._stand_in(original)
            result = self._call(model, args, kwargs)
            if self._has_constant_work():  # The model may cache it, so only a second call shows the steady state.
                del result
                self._start()
                self.stand_ins.lay_out_lazy_weights()
                if cast and self.stand_ins.forget_arguments():
                    args, kwargs = self._arguments(arguments, cast)
                    self._spent_bytes = input_bytes
                result = self._call(model, args, kwargs)
            self._after_call(result)
        except TilewaveError:
            raise
        except (Exception, SystemExit) as error:
            raise self._failure(error) from error
        for module in modules.values():  # Without these cycles the stand-in is freed at once, which is cheaper.
            module.__dict__.pop("_call_impl", None)
        self.recorder.notices |= self.stand_ins.notices
        graph = self._graph(outputs_of(result))
        graph = dataclasses.replace(graph, memory=self._memory(graph, input_bytes))
        if not self.config.train and (dropped := self._held.dropped()):
            graph = with_inputs_freed(graph, set(self._buffers(dropped)) - set(graph.outputs))
        wrapped = tuple(name for name, module in modules.items() if id(module) in self.stand_ins.compiled)
        return Traced(graph, self.config, arguments, result, self._buffers(self.inputs), wrapped)

    def _arguments(self, arguments: Arguments, cast: bool) -> Arguments:
        if cast:
            arguments, self.inputs = self.stand_ins.arguments(arguments)
        else:
            map_tensors(self.inputs.append, arguments)
        self._held = HeldInputs(*arguments)
        return arguments

    def _stand_in(self, original: nn.Module) -> tuple[nn.Module, dict[str, nn.Module]]:
        model = self.stand_ins.whole(original)
        named = wrappers.named_modules if self.stand_ins.has_wrappers else nn.Module.named_modules
        modules = dict(named(model))
        if not _set_training(modules.values(), self.config.train):
            with OwnDraws():
                model.train() if self.config.train else model.eval()
            modules = dict(named(model))
        quantise(model, self.config, self.stand_ins)
        for name, module in modules.items():
            self._prepare(name, module, module._call_impl)
        self._watch_code(set(map(type, modules.values())))
        return model, modules

    def _prepare(self, name: str, module: nn.Module, call: Callable[..., Any]) -> None:
        if not isinstance(module, torch.jit.ScriptModule):
            fast_paths.install(module, lambda: self.autocast.dtype is not None, self.settings.compiles)
            if "device" in vars(module):
                move_stored_device(self.recorder, module)
        module.__dict__["_call_impl"] = self._named(name, call)

    def _watch_code(self, classes: set[type]) -> None:
        for kind in classes:
            if not issubclass(kind, torch.jit.ScriptModule):
                self.stand_ins.side_effects.watch_class(kind)
        for hook in (hook for hooks in GLOBAL_HOOKS for hook in hooks.values()):
            self.stand_ins.side_effects.watch(hook)

    def _failure(self, error: BaseException) -> TilewaveError:
        shapes = ", ".join(str(spec_of(tensor)) for tensor in self.inputs[:_MAX_SHOWN]) or "these inputs"
        where = f" in {self.recorder.module[:200]}" if self.recorder.module else ""
        cause = first_line(error)
        if isinstance(error, SystemExit):
            cause = f"it called sys.exit({error.code!r})"
        elif isinstance(error, RecursionError):
            cause = "it is nested too deeply, or calls itself without end"
        elif "TorchScript interpreter" in cause:  # The cause follows a traceback of its own.
            cause = str(error).strip().splitlines()[-1][:300]
        return TilewaveError(f"the model cannot run on {shapes}{where}: {cause}")

    def _after_call(self, result: Any) -> None:
        """Record what follows the model's call, which in inference is nothing."""

    def _graph(self, outputs: list[torch.Tensor]) -> Graph:
        return self.recorder.graph(self._buffers(outputs))

    def _buffers(self, tensors: list[torch.Tensor]) -> tuple[int, ...]:
        return tuple(self.recorder.buffers.of(tensor) for tensor in tensors if tensor.is_meta)

    def _memory(self, graph: Graph, input_bytes: int) -> Memory:
        values, buffers = self.stand_ins.values, self.recorder.buffers
        resident = self.stand_ins.resident_bytes() - input_bytes - self._spent_bytes, input_bytes
        if values.noting:
            return Memory(*resident, by_last_use(graph).live_bytes)
        result_bytes = buffers.bytes_of(graph.outputs)
        return Memory(*resident, tuple(self.recorder.live_bytes), result_bytes, buffers.live_bytes - result_bytes)

    def _call(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._recorded(lambda: model(*args, **kwargs))

    @cleans_up
    def _recorded(self, call: Callable[[], R]) -> R:
        keep_torch_state()
        torch.set_grad_enabled(self.config.train)
        self.autocast.set_flags()
        in_graph = self.config.mode == "graph"
        apply_patches(ActiveTrace(self.stand_ins, self.recorder, self.scripts, self.autocast, in_graph))
        with self._interceptor(), self.recorder:
            return self.recorder.limits.enforce(call)

    def _interceptor(self) -> Interceptor:
        return Interceptor(self.recorder)

    def _named(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def call_under_name(*args: Any, **kwargs: Any) -> Any:
            outer, self.recorder.module = self.recorder.module, name
            self.recorder.module_calls += 1
            result = call(*args, **kwargs)
            self.recorder.module = outer  # Not restored on an error, so that the message can name the module.
            return result

        return call_under_name

    def _has_constant_work(self) -> bool:
        """Return whether some operator does not depend on the inputs."""
        varying = set(map(self.recorder.buffers.of, self.inputs))
        for node in self.recorder.nodes:
            if varying.isdisjoint(node.reads):
                return True
            varying.update(node.writes)
        return False
