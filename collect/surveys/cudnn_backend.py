"""Makes and reads the descriptors of cuDNN's backend API, whose constants are those of `cudnn_graph.h`.

NVIDIA's own Python frontend builds every engine that a heuristic lists, and so takes seven times as long to answer.
"""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char, c_float, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

from ..gpu.cudnn import call


class Attribute(NamedTuple):
    """A descriptor's attribute: its number, and the type of its values as cuDNN and as ctypes name it."""

    number: int
    type_code: int
    c_type: Any


def integers(number: int) -> Attribute:
    return Attribute(number, 3, c_int64)


def floats(number: int) -> Attribute:
    return Attribute(number, 4, c_float)


def descriptors(number: int) -> Attribute:
    return Attribute(number, 15, c_void_p)


def characters(number: int) -> Attribute:
    return Attribute(number, 24, c_char)


def enumerated(number: int, type_code: int) -> Attribute:
    return Attribute(number, type_code, c_int)


class Descriptors:
    """Owns the descriptors that it makes, until `close`."""

    def __init__(self) -> None:
        self._owned: list[c_void_p] = []

    def close(self) -> None:
        while self._owned:
            call("BackendDestroyDescriptor", self._owned.pop())

    def make(self, kind: int, attributes: Mapping[Attribute, Sequence[Any]]) -> c_void_p:
        made = self._empty(kind)
        for (number, type_code, c_type), values in attributes.items():
            call("BackendSetAttribute", made, number, type_code, c_int64(len(values)), (c_type * len(values))(*values))
        call("BackendFinalize", made)
        return made

    def children(self, parent: c_void_p, attribute: Attribute, kind: int, most: int) -> list[c_void_p]:
        """Return the first descriptors of an attribute that holds some. cuDNN fills in empty ones."""
        empty = [self._empty(kind) for _ in range(most)]
        return empty[: len(read(parent, attribute, most, empty))]

    def _empty(self, kind: int) -> c_void_p:
        made = c_void_p()
        call("BackendCreateDescriptor", kind, byref(made))
        self._owned.append(made)
        return made


def read(descriptor: c_void_p, attribute: Attribute, most: int = 1, into: Sequence[Any] = ()) -> list[Any]:
    values: ctypes.Array[Any] = (attribute.c_type * most)(*into)
    count = c_int64()
    call("BackendGetAttribute", descriptor, attribute.number, attribute.type_code, c_int64(most), byref(count), values)
    return list(values[: count.value])
