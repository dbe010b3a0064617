"""Compiles a chain of traced blocks piece by piece. A piece is compiled once for all the candidates that have it."""

import itertools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from ...graph.block_list import TracedBlock
from ...graph.cache import Cache
from ...graph.passes.inductor.blocks import BlockFacts, compile_blocks, facts_of
from ...graph.passes.inductor.compile import Surroundings
from ...graph.passes.inductor.layout import Census

_MAX_CACHED_NODES = 400_000


class ChainCompiler:
    def __init__(self) -> None:
        self._facts = WeakKeyDictionary[TracedBlock, BlockFacts]()
        self._pieces: Cache[TracedBlock] = Cache(_MAX_CACHED_NODES)

    def compiled(self, chain: Sequence[TracedBlock]) -> list[TracedBlock]:
        facts = [self._facts.get(block) or self._facts.setdefault(block, facts_of(block)) for block in chain]
        census = Census(*map(sum, zip(*[own.census for own in facts], strict=True)))
        channels_last = census.prefers_channels_last(train=False)
        can_cut = not any(own.is_recurrent for own in facts)
        cuts = [index for index, own in enumerate(facts) if index and own.opens_apart and can_cut]
        last_convolution = max([index for index, own in enumerate(facts) if own.census.convolutions], default=-1)
        orders = [1, *[facts[cut].input_order if channels_last else 1 for cut in cuts], 1]
        pieces = []
        for (start, stop), ends in zip(
            itertools.pairwise([0, *cuts, len(chain)]), itertools.pairwise(orders), strict=True
        ):
            around = Surroundings(not start, channels_last, chain[start].inputs, *ends, stop <= last_convolution)
            key = tuple(chain[start:stop]), around
            if (piece := self._pieces.get(key)) is None:
                piece = compile_blocks(*key)
                self._pieces.put(key, piece, 2 + len(piece.graph.nodes))
            pieces.append(piece)
        return pieces
