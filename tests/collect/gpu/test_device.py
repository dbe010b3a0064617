"""Cards and drivers that lack something, as mocks of PyTorch's CUDA module, NVML and the driver."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from tilewave import TilewaveError
from tilewave.collect.gpu import launched
from tilewave.collect.gpu.device import Device
from tilewave.collect.gpu.timers import CudaTimer
from tilewave.collect.surveys.kernels import survey
from tilewave.datasets.dataset import Dataset
from tilewave.datasets.schema import Run

WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]
NVML = {
    "nvmlInit": None,
    "nvmlDeviceGetHandleByUUID": "handle",
    "nvmlSystemGetDriverVersion": "535.1",
    "nvmlDeviceGetClockInfo": 1200,
    "nvmlDeviceGetMaxClockInfo": 1500,
    "nvmlDeviceGetMemoryBusWidth": 512,
    "nvmlDeviceGetCurrentClocksThrottleReasons": 0,
    "nvmlDeviceGetEnforcedPowerLimit": 250_000,
}


@pytest.fixture
def card(monkeypatch):
    found = SimpleNamespace(name="Card 7", major=8, minor=7, uuid="0", multi_processor_count=16, total_memory=2**35)
    vars(found).update(clock_rate=1_300_000, memory_clock_rate=1_000_000, memory_bus_width=256, L2_cache_size=2**22)
    vars(found).update(shared_memory_per_multiprocessor=2**17, regs_per_multiprocessor=2**16)
    found.max_threads_per_multi_processor = 1536
    cuda = {"is_available": True, "device_count": 1, "get_device_properties": found, "get_arch_list": WHEEL}
    for module, answers in ((torch.cuda, cuda), (pynvml, NVML), (torch.backends.cudnn, {"version": 91900})):
        for name, answer in answers.items():
            monkeypatch.setattr(module, name, lambda *_, answer=answer: answer)
    return found


def refuse(monkeypatch, *queries):
    def not_supported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for query in queries:
        monkeypatch.setattr(pynvml, query, not_supported)


def test_a_run_records_what_nvml_reports(card):
    run = Device("cuda").new_run()
    assert (run.gpu.sm_mhz, run.gpu.memory_gb_per_s) == (1500, 192)
    assert (run.software["driver"], run.method["power_limit_w"]) == ("535.1", 250)
    assert Device("cuda").clocks() == {"sm_mhz": 1200, "throttle_reasons": 0}


@pytest.mark.parametrize("query", NVML)
def test_any_query_may_be_unsupported(card, monkeypatch, query):
    refuse(monkeypatch, query)
    device = Device("cuda")
    run = device.new_run()
    assert Run.from_record(run.to_record()) == run and run.gpu.name == card.name
    assert None not in (*device.clocks().values(), *run.method.values())


def test_without_nvml_the_figures_are_cudas(card, monkeypatch):
    refuse(monkeypatch, *NVML)
    run = Device("cuda").new_run()
    assert (run.gpu.sm_mhz, run.gpu.memory_gb_per_s, run.method["timer"]) == (1300, 64, "cuda-graph")
    assert run.software["cudnn"] == "9.19.0" and Device("cuda").clocks() == {}
    card.memory_bus_width = 0
    with pytest.raises(TilewaveError, match="neither NVML nor CUDA reports"):
        Device("cuda").describe()


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (10, 3), (13, 0)])
def test_a_card_runs_the_code_of_its_generation_and_any_earlier_ptx(card, capability):
    card.major, card.minor = capability
    assert Device("cuda").describe().capability == "{}.{}".format(*capability)


@pytest.mark.parametrize("capability", [(7, 0), (11, 0)])
@pytest.mark.parametrize("command", ["calibrate", "calibrate --host", "collect data", "measure alexnet", "train data"])
def test_a_card_that_pytorch_was_not_built_for_is_refused(card, cli, tmp_path, monkeypatch, command, capability):
    card.major, card.minor = capability
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tilewave.datasets.store.load", lambda _: Dataset.from_rows([], {}))
    status, _, err = cli(*command.split(), "--device", "cuda")
    assert status == 1 and "was not built for Card 7" in err and "7.5, 8.0, 8.6, 9.0, 10.0, 12.0, and this" in err
    assert not list(tmp_path.iterdir())


class Driver:
    """A driver before CUDA 12.3, whose every graph holds one kernel."""

    def __getattr__(self, name):
        if name == "cuFuncGetName":
            raise AttributeError(f"undefined symbol: {name}")
        return lambda *_: 0

    def cuGraphGetNodes(self, graph, nodes, count):  # noqa: N802
        count._obj.value = 1


class NewDriver(Driver):
    def cuFuncGetName(self, name, function):  # noqa: N802
        name._obj.value = b"gemm"


@pytest.mark.parametrize(("driver", "names"), [(Driver, None), (NewDriver, ["gemm"])])
def test_an_old_driver_times_operators_without_their_kernels(monkeypatch, driver, names):
    monkeypatch.setattr(launched, "_driver", driver)
    replay = SimpleNamespace(__self__=SimpleNamespace(raw_cuda_graph=lambda: 1))
    kernels = CudaTimer.kernels(None, replay, 1)
    assert (kernels and [kernel["name"] for kernel in kernels]) == names


def test_an_old_driver_cannot_survey(card, monkeypatch, tmp_path):
    monkeypatch.setattr(launched, "_driver", Driver)
    with pytest.raises(TilewaveError, match=r"needs a driver for CUDA 12\.3"):
        survey(tmp_path / "data", seconds=1)
    assert not list(tmp_path.iterdir())
