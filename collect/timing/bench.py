"""Measures one item in two steps: preparing, which may share the GPU, and timing, which must not."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ...graph.config import RunConfig
from ...graph.op import Op
from ...graph.passes.cudnn_benchmark import is_benchmarked, plain_twin
from ...graph.pytorch.inputs import Arguments
from ...graph.pytorch.tf32 import allow_tf32
from ...graph.zoo.recipe import Recipe
from ..gpu import stopping
from ..gpu.benchmark_thread import BenchmarkThread
from ..gpu.timers import Function, Timer
from ..plan.cost import rough_us
from ..runnable.networks import bind_network
from ..runnable.operands import Operands

MAX_CALLS = 10
_GRAPH_US = 120  # A slow operator needs fewer calls to make the graph's own launch time negligible.
_OP_BUDGET_US = 4_000
NETWORK_BUDGET_US = 40_000
_EAGER_RUNS = 2
_PLAIN_ROUNDS = 16
_PLAIN_CALLS = 2
_PLAIN_HEAD_START_CYCLES = 2_000_000  # About a millisecond.
_MAY_COMPILE = ("convolution", "_scaled_dot_product_cudnn")


@dataclass
class Prepared:
    """An operator or a network that is ready to be timed."""

    call: Function  # Also keeps the operands alive, which the captured graph does not.
    replay: Function
    op: Op | None  # None for a network.
    row: dict[str, Any] = field(default_factory=dict)
    finish: "Callable[[], Prepared] | None" = None  # What is left to do with the device to itself, before timing.
    thread: BenchmarkThread | None = None  # The one that has the plans for `call`.


class OutOfTimeError(Exception):
    """Preparing stopped at its deadline. The plans built so far stay cached, so the next try gets further."""


class _Until(TorchDispatchMode):
    """Stops a call at a deadline, so that other workers need not wait for dozens of kernels to compile."""

    def __init__(self, deadline: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.deadline = deadline

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.startswith(_MAY_COMPILE) and time.monotonic() > self.deadline:
            raise OutOfTimeError
        return func(*args, **kwargs or {})


def warm_up(call: Function) -> None:
    """Call a network twice: to compile it and build its plans, and then for what a model or an optimiser makes late."""
    call()
    call()


def fits_a_graph(op: Op) -> bool:
    """Tell whether a CUDA graph can hold an operator. Others are timed as plain calls."""
    if op.kind == "fake_quant":  # The host reads a learned scale, and checks the zero points of channels.
        by_channel = op.args[-2] if op.base_name == "_fused_moving_avg_obs_fq_helper" else "per_channel" in op.name
        return not by_channel and "learnable" not in op.name
    if op.base_name == "index_fill":  # The host reads a value that is given as a tensor.
        return not op.name.endswith("Tensor")
    if op.kind == "deform_conv":  # See `_on_default_stream`.
        return False
    return not op.traits.waits_for_host or op.base_name == "histc"  # A histogram has a fixed size.


def _on_default_stream(call: Function) -> Any:
    """Run a call on the stream that torchvision 0.26 gives its deformable kernels, whichever one is current."""
    own, default = torch.cuda.current_stream(), torch.cuda.default_stream()
    default.wait_stream(own)
    with torch.cuda.stream(default):
        result = call()
    own.wait_stream(default)
    return result


def _with_head_start(call: Function) -> Function:
    """Delay the GPU before each of the timer's runs of calls, so that it waits for the host only where it must."""
    places = itertools.cycle(range(stopping.MIN_SAMPLES + 1))  # The first call of a run is not timed.

    def replay() -> Any:
        if next(places) == 0:
            torch.cuda._sleep(_PLAIN_HEAD_START_CYCLES)
        return call()

    return replay


class Bench:
    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.operands = Operands(timer.device)
        self._rehearsal, self._benchmarking = BenchmarkThread(timer.device), BenchmarkThread(timer.device)

    def prepare(self, subject: Op | Recipe, deadline: float = math.inf) -> Prepared:
        if isinstance(subject, Op):
            return self._prepare_cudnn_benchmark(subject) if is_benchmarked(subject) else self.prepare_op(subject)
        model, example = subject.build()
        return self.prepare_network(model, ((example,), {}), subject.config, deadline)

    def _prepare_cudnn_benchmark(self, op: Op) -> Prepared:
        """Compile the kernels in a rehearsal. cuDNN times them in `finish`, when no other worker can disturb it."""
        allow_tf32(op.tf32, op.tf32)
        call, prepare = self.operands.bind(plain_twin(op)), functools.partial(self.prepare_op, plain_twin(op))
        self._rehearsal.run(call)
        return Prepared(call, call, op, finish=functools.partial(self._benchmarking.run, prepare))

    def prepare_op(self, op: Op) -> Prepared:
        allow_tf32(op.tf32, op.tf32)
        call, on_gpu = self.operands.bind(op), self.timer.device.type == "cuda"
        if on_gpu and op.kind == "deform_conv":
            call = functools.partial(_on_default_stream, call)
        call()  # Builds the plan, which may compile a kernel.
        memory = self.timer.peak_bytes(call)
        start = time.perf_counter()
        call()
        host_us = (time.perf_counter() - start) * 1e6
        captured = on_gpu and fits_a_graph(op)
        calls = max(1, min(MAX_CALLS, round(_GRAPH_US / rough_us(op)))) if captured else 1
        row = {"calls": calls, "host_us": round(host_us), "workspace_bytes": memory and memory[0] - memory[1]}
        replay = _with_head_start(call) if on_gpu and not captured else self.timer.capture(call, calls)
        kernels = self.timer.kernels(replay, calls) if op.traits.kernel_choice else None
        return Prepared(call, replay, op, row | {"kernels": kernels})

    def prepare_network(
        self, model: nn.Module, arguments: Arguments, config: RunConfig, deadline: float = math.inf
    ) -> Prepared:
        call, resident_bytes = bind_network(model, arguments, config, self.timer.device)
        if deadline < math.inf:
            with _Until(deadline):  # Nothing is compiled under a dispatch mode.
                call()  # Builds the plans.
        else:
            warm_up(call)
        memory = self.timer.peak_bytes(call)
        return Prepared(call, self.timer.capture(call, 1), None, {"peak_bytes": memory and resident_bytes + memory[0]})

    def time(self, prepared: Prepared) -> dict[str, Any]:
        timing = self.timer.time(prepared.replay, _OP_BUDGET_US if prepared.op else NETWORK_BUDGET_US)
        median_us = statistics.median(timing.samples_us)
        row = prepared.row | {
            "spread": round(stopping.spread(timing.samples_us), 3),
            "replays": len(timing.samples_us),
            "causes_slow_state": timing.causes_slow_state,
        }
        if prepared.op:
            return row | {"us": float(f"{median_us / row['calls']:.4g}")}
        eager_us = min(self.timer.wall_us(prepared.call) for _ in range(_EAGER_RUNS))
        return row | {"graph_us": median_us, "eager_us": eager_us}


def _visit_us(call: Function, timer: Timer) -> list[float]:
    call()  # Brings its code and objects back into the host's caches.
    return [timer.wall_us(call) for _ in range(_PLAIN_CALLS)]


def plain_calls_us(networks: Sequence[Prepared], timer: Timer) -> Iterator[float]:
    """Yield each network's time, as in a loop that calls it again and again.

    A shared host flips between a fast and a slow state. So each network gets many short visits, in changing order, and
    a trimmed mean: a median would land in one state or the other.
    """
    samples: list[list[float]] = [[] for _ in networks]
    rng = random.Random(0)
    for _ in range(_PLAIN_ROUNDS):
        for index in rng.sample(range(len(networks)), len(networks)):
            network = networks[index]
            visit = functools.partial(_visit_us, network.call, timer)
            samples[index] += network.thread.run(visit) if network.thread else visit()
    cut = _PLAIN_ROUNDS * _PLAIN_CALLS // 10
    return (statistics.fmean(sorted(own)[cut : len(own) - cut]) for own in samples)
