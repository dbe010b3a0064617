"""Calls cuDNN's convolutions by algorithm, through the library that PyTorch has loaded. CuPy has no bindings for it."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from ...errors import TilewaveError
from ...graph.op import Op
from ...graph.operators.algorithms import ALGORITHMS, HEURISTIC, ROLES, Convolution, parts_of

_NAMES = {"forward": "Forward", "backward_data": "BackwardData", "backward_filter": "BackwardFilter"}
_ORDER = {"forward": (0, 1, 2), "backward_data": (1, 2, 0), "backward_filter": (0, 2, 1)}  # Of x, w and y in a call.
_DATA_TYPES = {"float32": 0, "float16": 2}
_MATH_TYPES = {"float32": 3, "float16": 1}  # FMA_MATH, which rules TF32 out, and TENSOR_OP_MATH.
_NCHW, _CROSS_CORRELATION, _FLOAT = 0, 1, 0
_UNSUPPORTED = range(2000, 4000)  # The statuses of a bad parameter and of no support.
_ONE, _ZERO = c_float(1), c_float(0)

Binary = Callable[[Tensor, Tensor], Tensor]


class UnsupportedError(TilewaveError):
    """This algorithm cannot run this convolution."""


class _Ranked(ctypes.Structure):  # cudnnConvolution*AlgoPerf_t
    _fields_ = (
        ("algorithm", c_int),
        ("status", c_int),
        ("ms", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("math", c_int),
        ("reserved", c_int * 3),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    if (torch.backends.cudnn.version() or 0) < 90000:
        raise TilewaveError("running a named algorithm needs a PyTorch with cuDNN 9")
    library = ctypes.CDLL("cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9")
    library.cudnnGetErrorString.restype = c_char_p
    return library


def call(name: str, *arguments: Any) -> None:
    """Call the function `cudnn<name>`, and raise an error for a bad status."""
    if status := getattr(_library(), f"cudnn{name}")(*arguments):
        reason = _library().cudnnGetErrorString(status).decode()
        raise UnsupportedError(reason) if status in _UNSUPPORTED else RuntimeError(f"cudnn{name} gave {reason}")


@functools.cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    call("Create", byref(handle))
    return handle


class Described:
    """cuDNN's descriptors of one convolution, through which it can be run."""

    def __init__(self, convolution: Convolution) -> None:
        self.handle, dtype = _handle(torch.cuda.current_device()), convolution.dtype
        self.operands = [self._created(kind) for kind in ("Tensor", "Filter", "Tensor")]
        source, weight, output = (spec.shape for spec in convolution.tensors)
        call("SetTensor4dDescriptor", self.operands[0], _NCHW, _DATA_TYPES[dtype], *source)
        call("SetFilter4dDescriptor", self.operands[1], _DATA_TYPES[dtype], _NCHW, *weight)
        call("SetTensor4dDescriptor", self.operands[2], _NCHW, _DATA_TYPES[dtype], *output)
        self.settings, self.math = self._created("Convolution"), _MATH_TYPES[dtype]
        steps = *convolution.pad, *convolution.stride, *convolution.dilation
        call("SetConvolution2dDescriptor", self.settings, *steps, _CROSS_CORRELATION, _FLOAT)
        call("SetConvolutionGroupCount", self.settings, convolution.groups)
        call("SetConvolutionMathType", self.settings, self.math)

    def _created(self, kind: str) -> c_void_p:
        descriptor = c_void_p()
        call(f"Create{kind}Descriptor", byref(descriptor))
        weakref.finalize(self, call, f"Destroy{kind}Descriptor", descriptor).atexit = False
        return descriptor

    def _problem(self, direction: str) -> tuple[c_void_p, ...]:
        first, second, result = (self.operands[position] for position in _ORDER[direction])
        return self.handle, first, second, self.settings, result

    def ranking(self, direction: str) -> list[str]:
        """Return the algorithms that cuDNN's heuristic proposes, best first."""
        ranked, count = (_Ranked * 32)(), c_int()
        call(f"GetConvolution{_NAMES[direction]}Algorithm_v7", *self._problem(direction), 32, byref(count), ranked)
        found = (ALGORITHMS[direction][entry.algorithm] for entry in ranked[: count.value] if not entry.status)
        return list(dict.fromkeys(found))

    def workspace_bytes(self, direction: str, algorithm: str) -> int:
        size, number = c_size_t(), ALGORITHMS[direction].index(algorithm)
        call(f"GetConvolution{_NAMES[direction]}WorkspaceSize", *self._problem(direction), number, byref(size))
        return size.value

    def run(self, direction: str, algorithm: str, tensors: list[Tensor], workspace: Tensor) -> None:
        """Run one algorithm. `tensors` has the input, the filter and the output, or their gradients."""
        first, second, result = ((self.operands[at], c_void_p(tensors[at].data_ptr())) for at in _ORDER[direction])
        choice = self.settings, ALGORITHMS[direction].index(algorithm)
        memory = c_void_p(workspace.data_ptr()), c_size_t(workspace.nbytes)
        call("SetStream", self.handle, c_void_p(torch.cuda.current_stream().cuda_stream))
        name = f"Convolution{_NAMES[direction]}"
        call(name, self.handle, byref(_ONE), *first, *second, *choice, *memory, byref(_ZERO), *result)


def bind(op: Op, operands: list[Tensor]) -> Callable[[], Tensor]:
    """Return a call of the record's algorithm. The CPU has no algorithms, so it runs PyTorch's own convolution."""
    convolution, direction, algorithm = parts_of(op)
    if not operands[0].is_cuda:
        by_role = dict(zip(ROLES[direction], (*operands, operands[0].new_empty(op.outputs[0].shape)), strict=True))
        return lambda: on_cpu(convolution, direction, by_role[0], by_role[1], by_role[2])
    described = Described(convolution)
    try:
        algorithm = described.ranking(direction)[0] if algorithm == HEURISTIC else algorithm
        return functools.partial(algorithm_call(described, convolution, direction, algorithm), *operands)
    except UnsupportedError as error:
        raise UnsupportedError(f"cuDNN's {algorithm} cannot run {op}: {error}") from error


def algorithm_call(described: Described, convolution: Convolution, direction: str, algorithm: str) -> Binary:
    """Return a function of two operands that allocates its result and its workspace, as PyTorch's operators do."""
    size, roles = described.workspace_bytes(direction, algorithm), ROLES[direction]
    shape = convolution.tensors[roles[2]].shape

    def call(first: Tensor, second: Tensor) -> Tensor:
        result = first.new_empty(shape)
        by_role = dict(zip(roles, (first.contiguous(), second.contiguous(), result), strict=True))
        described.run(direction, algorithm, [by_role[at] for at in range(3)], result.new_empty(size, dtype=torch.uint8))
        return result

    return call


def on_cpu(convolution: Convolution, direction: str, source: Tensor, weight: Tensor, output: Tensor) -> Tensor:
    options = convolution.stride, convolution.pad, convolution.dilation, False, (0, 0), convolution.groups
    if direction == "forward":
        return torch.convolution(source, weight, None, *options)
    wanted = [direction == name for name in ("backward_data", "backward_filter", "")]
    gradients: list[Tensor] = torch.ops.aten.convolution_backward(output, source, weight, None, *options, wanted)
    return gradients[wanted.index(True)]
