"""Surveys cuDNN's heuristic for the gradients of convolutions. That needs cuDNN, but neither a GPU nor a driver."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch

from ...datasets.schema import Gpu, Run
from ...errors import TilewaveError
from ...graph.op import Op
from ..gpu.cudnn import UnsupportedError
from ..gpu.device import library_versions, new_run, usable_cores
from ..runs.budget import check_budget
from .batches import Ask, Questions, Surveyed, batch_seeds, run_survey
from .cudnn_heuristic import Heuristic

_KINDS = "conv_data_grad", "conv_filter_grad"
_FIRST_CUDNN = 90800  # That takes a described GPU.


def survey_heuristic(
    out: Path,
    like: Run,
    *,
    seconds: float,
    seed: int = 0,
    workers: int | None = None,
    on_progress: Callable[[Surveyed], None] = lambda _: None,
) -> Surveyed:
    """Survey for the GPU of an earlier run, whose version of cuDNN must be the installed one."""
    check_budget(seconds)
    software = library_versions(with_cuda=True)
    _check_cudnn(software["cudnn"], like)
    method = {"heuristic": True, "workers": workers or usable_cores(), "source": f"heuristic {seed}"}
    questions = Questions("heuristic", functools.partial(_asker, like.gpu), batch_seeds(seed, _KINDS))
    return run_survey(questions, out, new_run(like.gpu, software, method), seconds, on_progress)


def _check_cudnn(installed: str, like: Run) -> None:
    if (torch.backends.cudnn.version() or 0) < _FIRST_CUDNN:
        raise TilewaveError("asking cuDNN's heuristic needs a PyTorch that was built for CUDA, with cuDNN 9.8 or later")
    if not (measured := like.software.get("cudnn")):
        raise TilewaveError(f"the dataset of {like.gpu.name} names no version of cuDNN, so there is none to ask")
    if measured != installed:
        raise TilewaveError(
            f"{like.gpu.name} was measured with cuDNN {measured}, but this PyTorch has cuDNN {installed},"
            f" which may choose otherwise. Install the PyTorch that measured it: {like.software.get('torch')}"
        )


def _asker(gpu: Gpu) -> Ask:
    heuristic = Heuristic(gpu)

    def ask(op: Op) -> str:
        try:
            return str(heuristic.choice(op) or "")
        except UnsupportedError:
            return ""

    return ask
