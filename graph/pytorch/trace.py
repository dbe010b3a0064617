"""Runs a stand-in of a model on meta tensors, and returns the operators that CUDA would have run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...errors import TilewaveError
from ..config import RunConfig
from ..misses import MissError, log_miss
from .assumptions import Assumptions
from .environment import isolated
from .inputs import Arguments, readings
from .quantise import STORED_PRECISION
from .reuse.seen import SeenCalls
from .reuse.survey import Survey
from .reuse.tracer import ReusingTracer
from .run import CallTracer, Traced
from .step_run import StepTracer
from .values import NotNotedError
from .watchdog import EndlessError

_Start = Callable[[], CallTracer]


@isolated
def trace_call(
    model: nn.Module,
    inputs: Any,
    config: RunConfig,
    cast: bool = True,
    gradients: bool = False,
    seen: SeenCalls | None = None,
) -> Traced:
    """Trace one call of `model` in eval mode, or one training step. Neither the model nor the inputs are changed.

    Without `cast`, the inputs are meta tensors that the model gets as they are.
    With `gradients`, the graph of a training step says when each gradient is complete.
    With `seen`, the calls of submodules are kept there, and those that it has are not made again.
    """
    if not isinstance(model, nn.Module):
        raise TilewaveError(f"expected a torch.nn.Module, got a {type(model).__name__}{_advice(model)}")
    start = functools.partial(StepTracer, config, gradients) if config.train else functools.partial(CallTracer, config)
    torch.set_grad_enabled(False)
    try:
        if seen and (traced := _with_reuse(model, inputs, config, cast, seen)):
            return traced
        return _first_that_runs(model, readings(model, inputs), cast, start, start)
    except RecursionError as error:
        raise TilewaveError("the model or its inputs are nested too deeply, or contain themselves") from error


def _advice(model: Any) -> str:
    if isinstance(model, type):
        return f". Build the model first: {model.__name__}(...)"
    return ". Call it from the forward of a module" if callable(model) else ""


def _with_reuse(model: nn.Module, inputs: Any, config: RunConfig, cast: bool, seen: SeenCalls) -> Traced | None:
    """Trace a call with the help of earlier ones. Return None if it needs a plain trace, as one that fails does."""
    try:
        if config.train or config.arithmetic.autocast:
            raise MissError("it is a training step" if config.train else "autocast is on")
        survey = Survey(model, seen.forms, seen.guards)
        if config.arithmetic.linear or any(STORED_PRECISION in each.state for each in survey.outlines.values()):
            raise MissError("its linear layers have 8 bits")
        first, again = functools.partial(ReusingTracer, config, survey, seen), functools.partial(_again, config)
        return _first_that_runs(model, seen.readings(model, survey.form, inputs), cast, first, again)
    except EndlessError:
        raise
    except (MissError, TilewaveError) as miss:
        log_miss("the whole model", miss)
    return None


def _again(config: RunConfig) -> CallTracer:
    log_miss("the whole model", "it reads the values of a tensor, or its branch for CUDA fails")
    return CallTracer(config)


def _first_that_runs(model: nn.Module, calls: list[Arguments], cast: bool, first: _Start, again: _Start) -> Traced:
    """Trace each reading of the inputs in turn. If none runs, raise the error of the likeliest."""
    errors = []
    for arguments in calls:
        try:
            return _traced(model, arguments, cast, first, again)
        except EndlessError:
            raise
        except TilewaveError as error:
            errors.append(error)
    raise errors[0]


def _traced(model: nn.Module, arguments: Arguments, cast: bool, first: _Start, again: _Start) -> Traced:
    """Trace a call, again with its calls noted if it asks for values, and with other assumptions if it fails."""
    noting, errors = False, list[BaseException]()
    assumptions: Assumptions | None = Assumptions()
    while assumptions:
        tracer = again() if noting or errors else first()
        values = tracer.stand_ins.values
        values.noting, values.assumptions = noting, assumptions
        try:
            traced = tracer.trace(model, arguments, cast)
            if noting or not values.asked:
                return traced
        except EndlessError:
            if noting or not values.asked:
                raise
        except (NotNotedError, TilewaveError) as error:  # TorchScript turns the first into an error of its own.
            if noting or not values.asked:
                errors.append(error)
                assumptions = assumptions.retry()
        noting |= values.asked
    raise errors[0]
