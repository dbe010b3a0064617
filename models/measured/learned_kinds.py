"""Names the operator models that training can fit, and counts their rows without computing any features."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ...datasets.dataset import Dataset
from ...errors import TilewaveError, unknown_choice
from ...graph.kinds import KINDS, SPECIAL_USES
from ...graph.op import kind_in_json

MIN_ROWS = 10  # A kind with fewer gets no model, and is guessed.
# The kind of operator behind each name that `learned_as` gives. Fused kernels are learned from compiled networks.
LEARNED_KINDS = {kind: kind for kind in KINDS if kind != "fused"} | SPECIAL_USES


def checked_kinds(names: Iterable[str]) -> list[str]:
    """Return the distinct names, sorted. Refuse one that is not the name of an operator model."""
    kinds = sorted({name.strip() for name in names})
    for kind in kinds:
        if kind == "fused":
            raise TilewaveError("fused kernels are learned from compiled networks: use --only-compiled")
        if kind not in LEARNED_KINDS:
            raise TilewaveError(unknown_choice("operator kind", kind, sorted(LEARNED_KINDS)))
    return kinds


def rows_by_kind(datasets: Sequence[Dataset]) -> Counter[str]:
    """Count each dataset's distinct operators by kind. A kind with two models counts the rows of both."""
    return Counter(kind_in_json(text) for dataset in datasets for text in dataset.ops["op"].unique().to_pylist())


def check_enough(kind: str, rows: int) -> None:
    if rows < MIN_ROWS:
        raise TilewaveError(f"too few measurements of {kind}: the data has {rows}, and a model needs {MIN_ROWS}")
