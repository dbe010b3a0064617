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
_BATCH_OPS = 1024
_FORWARD_BATCH_OPS = {"conv": 717, "matmul": 307}  # On average. The seed of such a batch does not name its kind.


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


def surveyed_by_kind(datasets: Sequence[Dataset], table: str) -> Counter[str]:
    """Count the operators of the table "survey" or "heuristic" by kind, roughly, since they are not drawn again."""
    counts: Counter[str] = Counter()
    for seed in (seed for dataset in datasets for seed in dataset.tables[table]["seed"].to_pylist()):
        kind = seed.rpartition("/")[0]
        counts.update({kind: _BATCH_OPS} if kind else _FORWARD_BATCH_OPS)
    return counts


def check_enough(kind: str, rows: int) -> None:
    if rows < MIN_ROWS:
        raise TilewaveError(f"too few measurements of {kind}: the data has {rows}, and a model needs {MIN_ROWS}")
