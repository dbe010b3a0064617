"""Names how cuDNN runs a convolution: by an engine, whose knobs set such things as its tile and its splits."""

import re
from collections.abc import Mapping
from typing import NamedTuple

TILE_KNOB = 2


class EngineChoice(NamedTuple):
    engine: int
    knobs: Mapping[int, int]  # By their numbers in `cudnnBackendKnobType_t`.

    def __str__(self) -> str:
        """Write the tag that cuDNN's own logs show, such as "eng57_k2=4_k14=3"."""
        return f"eng{self.engine}" + "".join(f"_k{knob}={value}" for knob, value in sorted(self.knobs.items()))

    @classmethod
    def of_tag(cls, tag: str) -> "EngineChoice":
        if not (found := re.fullmatch(r"eng(\d+)((?:_k\d+=-?\d+)*)", tag)):
            raise ValueError(f"{tag!r} names no engine of cuDNN")
        return cls(int(found[1]), {int(knob): int(value) for knob, value in re.findall(r"(\d+)=(-?\d+)", found[2])})
