"""The profile of a GPU: all that a prediction needs to know about it, and where that knowledge came from."""

import re
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from ..datasets.schema import Gpu
from ..errors import TilewaveError
from ..features.scaling import UNITS, Rates
from ..graph.config import RunConfig
from ..graph.notice import Notice
from ..graph.op import Op

# A model was trained on the GPU's timings, adapted to a user's or to public ones, or only scaled by a spec sheet.
GpuSource = Literal["measured", "calibrated", "fitted", "sheet"]
PeakSource = Literal["measured", "driver", "sheet", "fitted"]
_PEAK_SOURCES: dict[PeakSource, str] = {
    "measured": "measured by microbenchmarks",
    "driver": "from the driver's clocks and bus width, not measured",
    "sheet": "from the spec sheet, not measured",
    "fitted": "fitted to the calibration's timings, not measured by microbenchmarks",
}
_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_EIGHT_BITS_SINCE = {"fp8": 8.9, "int8": 8.0}  # Compute capabilities. Older cards have int8, but not bfloat16.


class GpuProfile(NamedTuple):
    """A GPU as `load_gpu` resolved it. It holds no weights, so it is cheap to keep and to pickle."""

    gpu: Gpu  # Its sizes.
    peaks: Rates  # The most that it can do.
    peak_source: PeakSource  # Of the peaks that are not in `measured_peaks`.
    measured_peaks: tuple[str, ...]  # The fields of `peaks` that microbenchmarks measured.
    key: str  # A short name, such as "h200".
    location: str  # A name or path that loads it again from any directory.
    source: GpuSource
    software: dict[str, str]  # The versions of the libraries that the model's timings ran with.
    lacks: tuple[str, ...] = ()  # The precisions that it cannot run.
    knows_kernels: bool = True  # False if the model has seen only another generation, which runs other kernels.
    notices: tuple[Notice, ...] = ()  # For every prediction.

    @property
    def name(self) -> str:
        return self.gpu.name

    @property
    def memory_bytes(self) -> int:
        return self.gpu.memory_bytes

    def require(self, precision: str | None) -> None:
        """Raise a TilewaveError if the GPU cannot run this precision."""
        precision = precision and precision.removeprefix("amp-")
        if precision in self.lacks or self._lacks_8_bits(precision):
            others = "fp32" if "fp16" in self.lacks else "fp32 or fp16" if "bf16" in self.lacks else "bf16"
            raise TilewaveError(f"{self.name} has no tensor cores for {precision}. Use {others}")

    def _lacks_8_bits(self, precision: str | None) -> bool:
        since = _EIGHT_BITS_SINCE.get(precision or "")
        return since is not None and ("bf16" in self.lacks or 0 < float(self.gpu.capability) < since)

    def configure(self, config: RunConfig) -> RunConfig:
        """Return the config with the version of PyTorch that the GPU was timed with. Raise if it cannot run so."""
        self.require(config.precision)
        version = re.match(r"\d+\.\d+", self.software.get("torch", ""))
        return replace(config, pytorch=version[0]) if version and version[0] != config.pytorch else config

    def as_run(self, op: Op) -> Op:
        """Return the operator as this GPU runs it, or raise a TilewaveError if it cannot."""
        if op.base_name == "_scaled_mm":
            self.require("fp8")
        if not self.lacks:
            return op
        self.require(lacked_by(op, self.lacks))
        if "tf32" not in self.lacks or self.source == "measured":  # Training kept the flag that the card ignored.
            return op
        return op._replace(tf32=False)

    def describe_peaks(self) -> str:
        """Say where the peaks came from, in words that follow "The peaks are"."""
        if self.peak_source == "measured" or not self.measured_peaks:
            return _PEAK_SOURCES[self.peak_source]
        names = " and ".join(name.partition("_")[0] for name in self.measured_peaks)
        return f"{names} {_PEAK_SOURCES['measured']}; the others {_PEAK_SOURCES[self.peak_source]}"

    def peaks_record(self) -> dict[str, Any]:
        """Return the `peaks` entry of the commands' JSON."""
        return {
            "source": self.peak_source,
            "measured": list(self.measured_peaks),
            "memory_gb_per_s": self.peaks.memory_bytes / 1e3,
            "l2_gb_per_s": self.peaks.l2_bytes / 1e3 if "l2_bytes" in self.measured_peaks else None,
            **{f"{unit}_tflops": self.peaks.flops(unit) / 1e6 for unit in UNITS},
            "launch_us": 1 / self.peaks.launches,
        }


def lacked_by(op: Op, lacks: tuple[str, ...]) -> str | None:
    """Return the first of these precisions that the operator's tensors have, if any."""
    dtypes = {tensor.dtype for tensor in (*op.inputs, *op.outputs)}
    return next((name for name, dtype in _DTYPES.items() if name in lacks and dtype in dtypes), None)
