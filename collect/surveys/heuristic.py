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
from .batches import Ask, Questions, Surveyed, batch_seeds, check_budget, run_survey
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
    if (torch.backends.cudnn.version() or 0) < _FIRST_CUDNN:
        raise TilewaveError("asking cuDNN's heuristic needs a PyTorch that was built for CUDA, with cuDNN 9.8 or later")
    software = library_versions(with_cuda=True)
    if (theirs := like.software.get("cudnn", "none")) != software["cudnn"]:
        raise TilewaveError(
            f"{like.gpu.name} was measured with cuDNN {theirs}, but this PyTorch has cuDNN {software['cudnn']},"
            f" which may choose otherwise. Install the PyTorch that measured it: {like.software.get('torch')}"
        )
    method = {"heuristic": True, "workers": workers or usable_cores(), "source": f"heuristic {seed}"}
    questions = Questions("heuristic", functools.partial(_asker, like.gpu), batch_seeds(seed, _KINDS))
    return run_survey(questions, out, new_run(like.gpu, software, method), seconds, on_progress)


def _asker(gpu: Gpu) -> Ask:
    heuristic = Heuristic(gpu)

    def ask(op: Op) -> str:
        try:
            return str(heuristic.choice(op) or "")
        except UnsupportedError:
            return ""

    return ask
