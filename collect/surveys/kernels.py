"""Asks the libraries which kernels they would launch, for far more shapes than could be timed.

A call is captured and never run, so a survey needs a GPU's presence but only the host's time.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import TilewaveError
from ...graph.arguments import Conv
from ...graph.op import Op
from ...graph.pytorch.convert import DTYPES
from ...graph.pytorch.tf32 import allow_tf32
from ...graph.tensor import TensorSpec
from ...graph.zoo.survey import GRADIENT_KINDS
from ..gpu.device import cuda_device, reserved_bytes, usable_cores
from ..gpu.launched import kernels_launched_by, names_kernels
from ..runs.budget import check_budget
from .batches import Ask, Questions, Surveyed, batch_seeds, run_survey

_OPERAND_BYTES = 2**29
_SPARE_BYTES = 3 * 2**29  # For results and workspaces, so that the allocator seldom asks the driver.
_WORKER_BYTES = 5 * 2**30


def survey(
    out: Path,
    *,
    seconds: float,
    seed: int = 0,
    train: bool = False,
    device: str = "cuda",
    workers: int | None = None,
    on_progress: Callable[[Surveyed], None] = lambda _: None,
) -> Surveyed:
    """Survey forward operators, or with `train` their gradients."""
    check_budget(seconds)
    hardware = cuda_device(device, "a survey asks cuDNN and cuBLAS for their kernels, so it needs a CUDA GPU")
    if not names_kernels():
        raise TilewaveError("a survey records the names of kernels, so it needs a driver for CUDA 12.3 or later")
    workers = workers or max(1, min(usable_cores(), hardware.describe().memory_bytes // _WORKER_BYTES))
    run = hardware.new_run(workers=workers, source=f"survey {seed}")
    questions = Questions(
        "survey", functools.partial(_asker, device), batch_seeds(seed, GRADIENT_KINDS if train else ())
    )
    return run_survey(questions, out, run, seconds, on_progress)


def _asker(device: str) -> Ask:
    return functools.partial(kernels_text, _KernelProbe(torch.device(device)).launches)


def kernels_text(launches: Callable[[Op], list[dict[str, Any]]], op: Op) -> str:
    """List the kernels that an operator launches, one to a line. The list is empty if the operator fails."""
    if op.kind != "matmul" and Conv.of(op).depthwise:  # cuDNN would take long to compile a kernel for many of them.
        return ""
    try:
        return "\n".join(f"{min(launch['launches'], 2)} {launch['name']}" for launch in launches(op))
    except RuntimeError:
        return ""


class _KernelProbe:
    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device.index or 0)
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        memory = torch.empty(_OPERAND_BYTES, dtype=torch.uint8, device="cuda")  # Never read, so operands share it.
        self._views = {name: memory.view(DTYPES[name]) for name in ("float32", "float16", "bfloat16")}
        square = self._views["float32"][:64].view(8, 8)
        # The libraries set themselves up in their first call, which cannot be captured.
        torch.addmm(square[0], square @ square, torch.conv2d(square[None, None], square[None, None, :1, :1])[0, 0])
        torch.cuda.synchronize()
        self._reserve()

    def _reserve(self) -> None:
        torch.cuda.empty_cache()
        torch.empty(_SPARE_BYTES, dtype=torch.uint8, device="cuda")
        self._limit_bytes = reserved_bytes() + _SPARE_BYTES // 4

    def launches(self, op: Op) -> list[dict[str, Any]]:
        if reserved_bytes() > self._limit_bytes:  # A rare, huge workspace must not stay cached.
            self._reserve()
        allow_tf32(op.tf32, op.tf32)
        return kernels_launched_by(call_on(self._views, op))


def call_on(memory: Mapping[str, Tensor], op: Op) -> Callable[[], Any]:
    """Return a surveyed operator's call. Its operands are views of one block, which `memory` has for each dtype."""

    def placed(args: Sequence[Any]) -> list[Any]:
        return [memory[x.dtype].as_strided(x.shape, x.strides) if isinstance(x, TensorSpec) else x for x in args]

    if op.is_gradient:
        grad, wanted, source, weight, _, *options = placed(op.args)
        mask = [part in wanted for part in range(3)]
        return functools.partial(torch.ops.aten.convolution_backward, grad, source, weight, None, *options, mask)
    args = op.inputs if op.base_name == "addmm" else op.args  # Its `beta` and `alpha` go only by keyword.
    return functools.partial(getattr(torch.ops.aten, op.base_name), *placed(args))
