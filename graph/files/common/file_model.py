"""Defines the module that every reader of a model file returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn


class DeclaredInput(NamedTuple):
    """Describes an input as its file declares it."""

    name: str
    dtype: str  # A key of `tensor.ITEM_BYTES`.
    shape: tuple[int | str, ...]  # A string names a dynamic axis. Axes of one name have one size.
    channels_last: bool | None = None  # None if the file does not say: then it follows the weights.


class FileModel(nn.Module):
    """Runs a file's network. `forward` takes one tensor for each of `declared`, in that order."""

    is_flattened = True  # Its linear layers are bare operators, so `quantise` cannot tell which torchao would take.

    def __init__(self, declared: Sequence[DeclaredInput]) -> None:
        super().__init__()
        self.declared = tuple(declared)
        self.constants: dict[str, object] = {}  # Arguments that are no tensors, which the export has built in.


class Submodule(nn.Module):
    """Stands for a submodule of the exported network, so that the tracer names the operators of `work` after it."""

    def forward(self, work: Callable[[], None]) -> None:
        work()
