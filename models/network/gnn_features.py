"""Builds the GNN's input: each operator's own time, what the caches hold when it starts, and its neighbours."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...datasets.schema import Gpu
from ...features import hardware
from ...features.hardware import Floats
from .batch import Batch, repeats
from .op_rows import OP_FEATURES, squash

_L2_SHARES = (0.15, 0.4, 1.0)  # Where data falls out of the cache is for the model to find.
FEATURES = (  # Append-only, as the operators' features are.
    *OP_FEATURES,
    *(f"cold_{source}_{share}" for source in ("activations", "weights") for share in _L2_SHARES),
    *("reuse_distance", "has_weights", "repeats_previous"),
    *("graph_weights_l2", "graph_largest_l2", "graph_us", "graph_compute_share", "graph_forks", "graph_nodes"),
)
RELATIONS = 3  # From a producer, from a consumer, and from the operator launched just before.
_FORKING = [OP_FEATURES.index(name) for name in ("kernel_per-group", "is_recurrent")]


class GnnInput(NamedTuple):
    """What the GNN sees of one network, or of several side by side."""

    us: Floats  # Of each node, alone.
    features: Floats  # A row for each node, a column for each of FEATURES.
    edges: NDArray[np.int32]  # Rows of source, target and relation.
    evicted_bytes: Floats  # Of each node's operands, those that the whole cache is too small to have kept.


def gnn_input(batch: Batch, gpu: Gpu) -> GnnInput:
    us, op_id = batch.numbers["us"].copy(), batch.numbers["op_id"]
    follows = np.ones(len(us), bool)
    follows[batch.starts] = False
    cache, total_us = _cache_state(batch, gpu), batch.sums(us)
    per_node = [
        *np.log1p((cache.cold_bytes * (20 / hardware.bytes_per_us(gpu) / us)).astype(np.float32)) / 2,
        squash(cache.distance_l2),
        cache.has_weights,
        follows & repeats(op_id),
    ]
    per_graph = [
        squash(cache.weights_l2),
        squash(cache.largest_l2),
        squash(total_us / 2000),
        2 * np.minimum(batch.sums(batch.numbers["compute_us"]) / total_us, 1),
        batch.sums(batch.features[:, _FORKING]).any(1),
        squash(np.minimum(batch.lengths, 600) / 100),
    ]
    columns = np.array(per_node, np.float32).T, batch.spread(np.array(per_graph, np.float32).T)
    return GnnInput(
        us, np.hstack([batch.features, *columns]), _edges(batch, np.flatnonzero(follows)), cache.evicted_bytes
    )


class _CacheState(NamedTuple):
    cold_bytes: Floats  # Rows of activations, then weights, that are older than each of _L2_SHARES; a column a node.
    evicted_bytes: Floats  # As in `GnnInput`.
    distance_l2: Floats  # For each node: the traffic since its stalest activation was last touched.
    has_weights: NDArray[np.bool_]
    weights_l2: Floats  # For each network.
    largest_l2: Floats


def _cache_state(batch: Batch, gpu: Gpu) -> _CacheState:
    """Estimate which operands other operators have pushed out of the cache. Timed alone, an operator finds them all."""
    touches, own = batch.touches, batch.numbers["traffic_bytes"] / gpu.l2_bytes
    count, traffic = len(own), own.cumsum()
    seen = repeats(touches.buffer)
    again, first = np.flatnonzero(touches.reads & seen), np.flatnonzero(touches.reads & ~seen)

    reader, size = touches.node[again], touches.read_bytes[again]
    age = (traffic - own / 2)[reader] - traffic[touches.node[again - 1]]
    stalest = np.zeros(count)
    np.maximum.at(stalest, reader, age)
    activations = np.array([np.bincount(reader, gone, count) for gone in size * _gone_shares(age)], float)

    # The last replay left the weights behind, and since then all other weights and some activations have passed.
    weight_bytes = np.bincount(touches.node[first], touches.read_bytes[first], count)
    weights, largest = batch.sums(weight_bytes) / gpu.l2_bytes, np.maximum.reduceat(own, batch.starts)
    parameters = weight_bytes * _gone_shares(weights + largest).repeat(batch.lengths, axis=1)
    has_weights = np.zeros(count, bool)
    has_weights[touches.node[first]] = True
    cold, evicted = np.concatenate([activations[:-1], parameters[:-1]]), activations[-1] + parameters[-1]
    return _CacheState(cold, evicted, stalest, has_weights, weights, largest)


def _gone_shares(age_l2: Floats) -> Floats:
    """Return the shares of data that have left the cache: a row for each of _L2_SHARES, and one for what surely has.

    That is none within one cache's worth of traffic, and all after one and a half.
    """
    cube = age_l2 * age_l2 * age_l2
    return np.array([*(cube / (cube + share**3) for share in _L2_SHARES), np.minimum(np.maximum(2 * age_l2 - 2, 0), 1)])


def _edges(batch: Batch, later: NDArray[np.intp]) -> NDArray[np.int32]:
    """Link producers, consumers and successive launches. `later` has every node but each network's first."""
    touches = batch.touches
    last_write = np.maximum.accumulate(np.where(touches.writes, np.arange(len(touches.node)), 0))[:-1]
    linked = touches.reads[1:] & touches.writes[last_write] & (touches.buffer[last_write] == touches.buffer[1:])
    producers, consumers = touches.node[last_write[linked]], touches.node[1:][linked]
    sources, targets = [producers, consumers, later - 1], [consumers, producers, later]
    relations = np.arange(RELATIONS).repeat(list(map(len, sources)))
    return np.array([np.concatenate(sources), np.concatenate(targets), relations], np.int32)
