"""Traces the measured networks again from their recipes, with a cache on disk that is safe to delete."""

import contextlib
import functools
import gzip
import hashlib
import json
import os
import warnings
import zlib
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from ... import __version__
from ...datasets.dataset import Dataset
from ...datasets.io.atomic import write_atomically
from ...errors import TilewaveError
from ...graph.graph import Graph, HostWork, Memory, Node, Phases
from ...graph.op import Op, op_from_json, op_to_json
from ...graph.passes.inductor.compile import compile_graph

_CACHE_VERSION = 3
_MODEL_LIBRARIES = ("timm", "transformers")  # A new release may run other operators for the same model.


@functools.cache
def _installed(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return ""


def version_warnings(dataset: Dataset) -> list[str]:
    """Name the libraries that would rebuild the measured networks in another version than the one that ran."""
    rows = dataset.networks.select(["recipe", "run"]).to_pylist()
    used = {(name, row["run"]) for row in rows for name in _MODEL_LIBRARIES if f'"builder":"{name}"' in row["recipe"]}
    measured = {(name, dataset.runs[run].software.get(name)) for name, run in used if run in dataset.runs}
    return sorted(
        f"warning: networks were measured with {name} {then}, but {now} is installed and may run other operators."
        f" To match them, run: pip install {name}=={then}"
        for name, then in measured
        if then and (now := _installed(name)) and then != now
    )


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilewave")
    return Path(os.environ.get("TILEWAVE_CACHE") or default)


class Traces:
    def __init__(self) -> None:
        self.folder = cache_folder() / f"traces-{_CACHE_VERSION}-{__version__}-torch-{version('torch')}"
        self._ops: dict[str, Op] = {}  # Networks share most of their operators.

    def path(self, recipe_json: str, compiled: bool = False) -> Path:
        key = recipe_json + "".join(_installed(name) for name in _MODEL_LIBRARIES if f'"{name}"' in recipe_json)
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}{'-compiled' * compiled}.json.gz"

    def graph(self, recipe_json: str, compiled: bool = False) -> Graph:
        path = self.path(recipe_json, compiled)
        with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
            return self._decode(path.read_bytes(), compiled)
        graph = _traced(recipe_json)
        encoded = _encode(compile_graph(graph) if compiled else graph)
        with contextlib.suppress(TilewaveError):  # Without a cache it is only slower.
            write_atomically(path, encoded)
        return self._decode(encoded, compiled)

    def _decode(self, encoded: bytes, compiled: bool) -> Graph:
        texts, nodes, (weights, inputs, live, *after), host, phases = json.loads(gzip.decompress(encoded))
        ops = [self._ops.get(text) or self._ops.setdefault(text, op_from_json(text)) for text in texts]
        return Graph(
            tuple(Node(ops[op], "", tuple(reads), tuple(writes)) for op, reads, writes in nodes),
            memory=Memory(weights, inputs, tuple(live), *after),
            host=tuple(map(_host_work, map(tuple, host))),
            phases=phases and Phases(*phases),
            covers=((),) * len(nodes) if compiled else None,
        )


def cache_traces(recipes_json: Iterable[str]) -> None:
    """Trace networks into the cache. One that fails is left for whoever asks for its graph, who then gets the error."""
    traces = Traces()
    for recipe_json in recipes_json:
        with contextlib.suppress(TilewaveError):
            traces.graph(recipe_json)


@functools.lru_cache(maxsize=1)  # A network is often wanted both plain and compiled.
def _traced(recipe_json: str) -> Graph:
    from ...graph.zoo.recipe import Recipe

    with warnings.catch_warnings(action="ignore"):
        return Recipe.from_record(json.loads(recipe_json)).trace()


@functools.lru_cache(maxsize=10_000)
def _host_work(counts: tuple[int, ...]) -> HostWork:
    return HostWork(*counts)  # Most nodes have one of a few, so they share it.


def _encode(graph: Graph) -> bytes:
    positions: dict[Op, int] = {}
    nodes = [(positions.setdefault(node.op, len(positions)), node.reads, node.writes) for node in graph.nodes]
    record = list(map(op_to_json, positions)), nodes, graph.memory, graph.host, graph.phases
    return gzip.compress(json.dumps(record).encode(), 3)
