"""Describes the device and the software that a run uses, and reads the GPU's clocks."""

import datetime
import importlib.metadata
import os
import platform
import uuid
from typing import Any, TypeVar

import torch

from ... import __version__
from ...datasets.gpus.torch_build import check_built_for
from ...datasets.schema import Gpu, Run
from ...errors import TilewaveError, unknown_choice
from .nvml import Nvml

_Value = TypeVar("_Value")

# Nominal figures, not measurements. They only scale the estimate that a model trained on CPU timings corrects.
CPU = Gpu("CPU", "0.0", 1, 3000, 2**34, 20.0, 2**20, 2**16, 2**16, 2048)


def parse_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (index and not index.isdecimal())):
        raise unknown_choice("device", name, ("cuda", "cuda:1", "cpu"))
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise TilewaveError("PyTorch finds no CUDA GPU here. To try the command without one, add --device cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise TilewaveError(f"there is no {name}: this machine has {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", int(index or 0))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def reserved_bytes(device: torch.device | None = None) -> int:
    return int(torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"])


class Device:
    def __init__(self, name: str) -> None:
        self.torch = parse_device(name)
        self._nvml = None  # For a CPU.
        if self.torch.type == "cuda":
            check_built_for(self.torch)
            self._properties: Any = torch.cuda.get_device_properties(self.torch)
            self._nvml = Nvml(self._properties.uuid)

    def clocks(self) -> dict[str, int]:
        if self._nvml is None:
            return {}
        return _known(sm_mhz=self._nvml.sm_mhz(), throttle_reasons=self._nvml.throttle_reasons())

    def describe(self) -> Gpu:
        """Return the device's sizes and clocks. Where NVML gives no figure, CUDA's is used."""
        if self._nvml is None:
            return CPU
        nvml, found = self._nvml, self._properties
        sm_mhz = nvml.max_sm_mhz() or found.clock_rate // 1000
        memory_mhz = nvml.max_memory_mhz() or found.memory_clock_rate // 1000
        bus_bits = nvml.bus_bits() or found.memory_bus_width
        if not (sm_mhz and memory_mhz and bus_bits):
            raise TilewaveError(f"neither NVML nor CUDA reports the clocks and the memory bus of {found.name}")
        return Gpu(
            name=found.name,
            capability=f"{found.major}.{found.minor}",
            sm_count=found.multi_processor_count,
            sm_mhz=sm_mhz,
            memory_bytes=found.total_memory,
            memory_gb_per_s=round(2 * memory_mhz * bus_bits / 8e3, 1),
            l2_bytes=found.L2_cache_size,
            shared_bytes_per_sm=found.shared_memory_per_multiprocessor,
            registers_per_sm=found.regs_per_multiprocessor,
            threads_per_sm=found.max_threads_per_multi_processor,
        )

    def software(self) -> dict[str, str]:
        if self._nvml is None:
            return library_versions(with_cuda=False)
        return library_versions(with_cuda=True) | _known(driver=self._nvml.driver_version())

    def new_run(self, **method: Any) -> Run:
        method |= {"timer": "clock", "cache": "warm", "host_cores": usable_cores()}
        if self._nvml is not None:
            method |= {"timer": "cuda-graph", "cudnn_benchmark": False}
            method |= _known(power_limit_w=self._nvml.power_limit_w())
        return new_run(self.describe(), self.software(), method)


def library_versions(*, with_cuda: bool) -> dict[str, str]:
    versions = {"tilewave": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for library in ("torchvision", "timm", "transformers"):
        for distribution in importlib.metadata.distributions(name=library):
            versions.setdefault(library, distribution.version)
    if with_cuda:
        cudnn = torch.backends.cudnn.version() or 0
        versions |= {"cuda": str(torch.version.cuda), "cudnn": f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"}
    return versions


def new_run(gpu: Gpu, software: dict[str, str], method: dict[str, Any]) -> Run:
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Run(uuid.uuid4().hex[:12], started, gpu, software, method)


def _known(**values: _Value | None) -> dict[str, _Value]:
    return {name: value for name, value in values.items() if value is not None}


def cuda_device(name: str, refusal: str) -> Device:
    """Open a GPU for work that no CPU can stand in for, or raise a TilewaveError that says `refusal`."""
    if name == "cpu" or not torch.cuda.is_available():
        raise TilewaveError(refusal)
    return Device(name)
