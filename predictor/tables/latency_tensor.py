"""Predicts the latency of each choice of a differentiable search."""

import functools
import statistics
import warnings
from collections.abc import Sequence
from random import Random
from typing import Any

import torch

from ...errors import TilewaveError
from ...graph.config import RunConfig
from ...graph.pytorch.blocks import Factory, build_sequence
from ...graph.pytorch.convert import map_tensors, meta_tensor, spec_of
from ...graph.pytorch.quantise import config_for_block
from ...graph.pytorch.trace import trace_call
from ..predictor import Predictor
from .entries import ROUNDS, block_times, even_draws

_MAX_CELLS = 20_000


def latency_tensor(
    predictor: Predictor,
    choices: Sequence[Sequence[functools.partial[Any]]],
    inputs: Any,
    *,
    precision: str | None = None,
    layout: str | None = None,
    fold_bn: bool = False,
    cudnn_benchmark: bool = False,
    compile: bool | None = None,
) -> torch.Tensor:
    """Return each choice's milliseconds inside a network, as a float32 CPU tensor of [positions, most choices].

    `(alpha.softmax(-1) * table).sum()` is then the expected latency, less the CUDA graph's own launch of 2.5 us.

    choices: for each position of a sequence, a list of `functools.partial` blocks that give the same output shape.
    inputs: as for `Predictor.predict`, like the options. They go to the first position.

    A choice that launches no kernel, such as `nn.Identity`, costs zero. A position with fewer choices than others is
    padded with the time of its slowest, so that padding never looks cheap. What had to be guessed gives a warning.
    """
    if not isinstance(predictor, Predictor):
        raise TilewaveError(f"latency_tensor takes a tilewave.Predictor first, not a {type(predictor).__name__}")
    config = RunConfig(precision, layout, fold_bn, cudnn_benchmark, compile=compile)
    _check_form(choices)
    _check_shapes(choices, inputs, config)
    rng, most = Random(0), max(map(len, choices))
    cells = [[(index, pick) for pick in range(len(position))] for index, position in enumerate(choices)]
    paths = zip(*(even_draws(rng, row, ROUNDS * most) for row in cells), strict=True)
    networks = [[((index, pick), choices[index][pick]) for index, pick in path] for path in paths]
    times_ms, messages = block_times(predictor, networks, inputs, config)
    for message in messages:
        warnings.warn(message, stacklevel=2)
    rows = [[statistics.fmean(times_ms[cell]) for cell in row] for row in cells]
    return torch.tensor([row + [max(row)] * (most - len(row)) for row in rows], dtype=torch.float32, device="cpu")


def _check_form(choices: Any) -> None:
    if not isinstance(choices, list | tuple) or not choices:
        raise TilewaveError("choices must be a list of one or more positions, each a list of functools.partial blocks")
    for index, position in enumerate(choices):
        if not isinstance(position, list | tuple):
            raise TilewaveError(
                f"choices[{index}] is a {type(position).__name__}, not a list. Give a fixed block as a list of one"
            )
        if not position:
            raise TilewaveError(f"choices[{index}] is empty. To skip a position, give it partial(nn.Identity)")
        for pick, block in enumerate(position):
            if not isinstance(block, functools.partial):
                raise TilewaveError(
                    f"choices[{index}][{pick}] is a {type(block).__name__}, "
                    "not a functools.partial such as partial(nn.Conv2d, 16, 16, 1)"
                )
    if (cells := len(choices) * max(map(len, choices))) > _MAX_CELLS:
        raise TilewaveError(
            f"the table would have {cells:,} cells, and the most is {_MAX_CELLS:,}. Split the positions among calls"
        )


def _check_shapes(choices: Sequence[Sequence[Factory]], inputs: Any, config: RunConfig) -> None:
    for index, position in enumerate(choices):
        results = []
        for pick, block in enumerate(position):
            given = map_tensors(_fresh, inputs) if index else inputs  # A block may reshape its input in place.
            try:
                model = build_sequence([block])
                results.append(trace_call(model, given, config_for_block(model, config), cast=not index).result)
            except TilewaveError as error:
                raise TilewaveError(f"choices[{index}][{pick}]: {error}") from error
            if (own := _shapes(results[-1])) != (first := _shapes(results[0])):
                raise TilewaveError(
                    f"choices[{index}][{pick}] gives {own}, but choices[{index}][0] gives {first}. "
                    "The choices of a position must give the same output shape"
                )
        inputs = (results[0],)


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    return meta_tensor(spec_of(tensor)) if tensor.is_meta else tensor


def _shapes(result: Any) -> str:
    tensors: list[torch.Tensor] = []
    map_tensors(tensors.append, result)
    return " and ".join(str(spec_of(tensor)) for tensor in tensors) or "no tensor"
