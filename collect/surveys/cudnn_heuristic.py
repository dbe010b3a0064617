"""Asks cuDNN's heuristic how it would run a convolution on a GPU that is only described to it.

It asks as PyTorch does. The answer does not show where cuDNN would call cuBLAS, or PyTorch a kernel of its own.
"""

import contextlib
import json
from ctypes import c_void_p
from typing import Any

from ...datasets.schema import Gpu
from ...graph.arguments import Conv
from ...graph.op import Op
from ...graph.operators.engines import EngineChoice
from ...graph.operators.gradients import forward_of
from ...graph.tensor import Ints, TensorSpec
from .cudnn_backend import Descriptors, characters, descriptors, enumerated, floats, integers, read

_CONVOLUTION, _ENGINE, _CONFIG, _HEURISTIC, _KNOB, _GRAPH, _TENSOR, _DEVICE = 1, 2, 3, 4, 7, 15, 17, 38
_DEVICE_JSON, _OPERATIONS = characters(2702), descriptors(801)
_ALIGNMENT, _DATA_TYPE, _SHAPE, _STRIDES, _UID = integers(900), enumerated(901, 1), *map(integers, (902, 903, 906))
_COMPUTE_TYPE, _CONVOLUTION_MODE = enumerated(100, 1), enumerated(101, 7)
_DILATION, _STRIDE, _PADDING_AFTER, _PADDING_BEFORE, _RANK = map(integers, range(102, 107))
_HEURISTIC_MODE, _FOR_GRAPH, _RESULTS, _FOR_DEVICE = enumerated(200, 8), *map(descriptors, (201, 202, 204))
_ITS_ENGINE, _ITS_KNOBS, _INDEX, _NOTES = descriptors(300), descriptors(302), integers(1301), enumerated(1303, 11)
_KNOB_TYPE, _KNOB_VALUE = enumerated(600, 9), integers(601)

# An operation's descriptor, and the first of its six attributes: alpha, beta, the convolution, and then w, x and y.
_OPERATION = {"conv": (10, 700), "conv_data_grad": (12, 706), "conv_filter_grad": (11, 712)}
_IF_TRANSPOSED = {"conv": "conv_data_grad", "conv_data_grad": "conv", "conv_filter_grad": "conv_filter_grad"}
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 9}
_CROSS_CORRELATION, _INSTANT, _USES_TENSOR_CORES = 1, 0, 0
_MOST_RESULTS, _MOST_KNOBS, _MOST_NOTES = 64, 10, 10


class Heuristic:
    """Answers for one GPU, which need not be present."""

    def __init__(self, gpu: Gpu) -> None:
        self._device = Descriptors().make(_DEVICE, {_DEVICE_JSON: json.dumps(_properties(gpu)).encode() + b"\0"})

    def choice(self, op: Op) -> EngineChoice | None:
        """Return the first choice that PyTorch would accept for a convolution or a gradient of one, if there is any."""
        strict = op.inputs[0].dtype == "float32" and not op.tf32
        with contextlib.closing(Descriptors()) as own:
            graph = own.make(_GRAPH, {_OPERATIONS: [_operation(own, op)]})
            asked = own.make(
                _HEURISTIC, {_FOR_GRAPH: [graph], _HEURISTIC_MODE: [_INSTANT], _FOR_DEVICE: [self._device]}
            )
            for config in own.children(asked, _RESULTS, _CONFIG, _MOST_RESULTS if strict else 1):
                [engine] = own.children(config, _ITS_ENGINE, _ENGINE, 1)
                if not (strict and _USES_TENSOR_CORES in read(engine, _NOTES, _MOST_NOTES)):
                    knobs = own.children(config, _ITS_KNOBS, _KNOB, _MOST_KNOBS)
                    values = {read(knob, _KNOB_TYPE)[0]: read(knob, _KNOB_VALUE)[0] for knob in knobs}
                    return EngineChoice(read(engine, _INDEX)[0], values)
        return None


def _operation(own: Descriptors, op: Op) -> c_void_p:
    forward = op if op.kind == "conv" else forward_of(op)
    conv = Conv.of(forward)
    x, y = (forward.outputs[0], conv.input) if conv.transposed else (conv.input, forward.outputs[0])
    kind, first = _OPERATION[_IF_TRANSPOSED[op.kind] if conv.transposed else op.kind]
    tensors = [_tensor(own, spec, uid, conv.channels_last) for uid, spec in enumerate((conv.weight, x, y))]
    parts = {descriptors(first + at): [part] for at, part in enumerate([_convolution(own, conv), *tensors], 2)}
    return own.make(kind, {floats(first): [1], floats(first + 1): [0]} | parts)


def _tensor(own: Descriptors, spec: TensorSpec, uid: int, channels_last: bool) -> c_void_p:
    shape, strides, *_ = TensorSpec.dense((*spec.shape[:2], *_not_1d(spec.shape[2:], 1)), spec.dtype, channels_last)
    data_type = _DATA_TYPES[spec.dtype]
    return own.make(_TENSOR, {_DATA_TYPE: [data_type], _SHAPE: shape, _STRIDES: strides, _UID: [uid], _ALIGNMENT: [32]})


def _convolution(own: Descriptors, conv: Conv) -> c_void_p:
    padding = _not_1d(conv.padding, 0)
    settings = {_COMPUTE_TYPE: [_DATA_TYPES["float32"]], _CONVOLUTION_MODE: [_CROSS_CORRELATION], _RANK: [len(padding)]}
    steps = {_STRIDE: _not_1d(conv.stride, 1), _DILATION: _not_1d(conv.dilation, 1)}
    return own.make(_CONVOLUTION, {**settings, **steps, _PADDING_BEFORE: padding, _PADDING_AFTER: padding})


def _not_1d(sides: Ints, height: int) -> Ints:
    """Give a 1-D size a height, since PyTorch runs such a convolution as a 2-D one over a single row."""
    return (height, *sides) if len(sides) == 1 else sides


def _properties(gpu: Gpu) -> dict[str, Any]:
    """Describe a GPU with every field that cuDNN demands. On Hopper, only the architecture changes its answers."""
    major, minor = map(int, gpu.capability.split("."))
    return {
        "deviceName": gpu.name,
        "deviceVer": 100 * major + 10 * minor,
        "multiProcessorCount": gpu.sm_count,
        "smClockRateKHz": 1000 * gpu.sm_mhz,
        "totalGlobalMem": gpu.memory_bytes,
        "l2CacheSize": gpu.l2_bytes,
        "maxRegistersPerSM": gpu.registers_per_sm,
        "maxThreadsPerSM": gpu.threads_per_sm,
        "maxSharedMemoryPerBlockOptin": gpu.shared_bytes_per_sm - 1024,
        "reservedSharedMemoryPerBlock": 1024,
        "maxSharedMemoryPerBlock": 48 * 1024,
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "maxBlockSize": [1024, 1024, 64],
        "maxThreadsPerBlock": 1024,
        "regsPerBlock": 65536,
        "maxCtasPerSM": 32,
        "warpSize": 32,
        "supportCoopLaunch": 1,
        "driverVer": 13000,
        **dict.fromkeys(("memClockRateKHz", "pciDeviceId", "cudaDeviceId", "isTccDriver"), 0),
    }
