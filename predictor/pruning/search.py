"""Searches for the widths that keep a budget and the most importance.

A layer's time depends on two widths, so the groups' costs do not add up. They nearly do for small changes. So the
search starts from uniform pruning, and solves one knapsack after another, each close to the best plan so far. Those
costs only put the plans in order: whether a plan fits is always decided by predicting the whole network.
"""

import bisect
from collections.abc import Mapping, Sequence

from .knapsack import KnapsackItem, pareto_front
from .space import PrunableGroup, PruningSpace, Widths

_ROUNDS = 3
_REACHES = (16, 4, 2, 1)  # For each knapsack of a round: by how many of its options a width may move.
_WIDENINGS = 32  # How many single wider widths are tried at the end.
_UNIFORM_STEPS = 64


def best_widths(space: PruningSpace, budget_ms: float) -> Widths:
    """Return the best widths found that keep the budget or, if none does, the fastest."""
    uniform = _uniform_plans(space)
    start = best = _first_that_fits(space, uniform, budget_ms) or _fastest(space, uniform)
    if best == space.unpruned or not space.predict(best).fits(budget_ms):
        return best
    for _ in range(_ROUNDS):
        found = (_first_that_fits(space, _plans_near(space, best, reach), budget_ms) for reach in _REACHES)
        best = max([best, *filter(None, found)], key=space.importance)
    # The knapsacks may end where no single width can grow, while one of the start's still can.
    return max((_filled_up(space, widths, budget_ms) for widths in dict.fromkeys((best, start))), key=space.importance)


def _first_that_fits(space: PruningSpace, plans: Sequence[Widths], budget_ms: float) -> Widths | None:
    """Bisect plans that get faster and faster."""
    if space.predict(plans[0]).fits(budget_ms):
        return plans[0]
    place = bisect.bisect_left(plans, True, key=lambda widths: space.predict(widths).fits(budget_ms))
    return plans[place] if place < len(plans) else None


def _uniform_plans(space: PruningSpace) -> list[Widths]:
    """List the plans that keep about the same share of every width, from all of it to the least."""

    def nearest(own: PrunableGroup, share: float) -> int:
        return min(own.options, key=lambda width: abs(width - share * own.group.width))

    shares = (step / _UNIFORM_STEPS for step in range(_UNIFORM_STEPS, -1, -1))
    return list(dict.fromkeys(tuple(nearest(own, share) for own in space.groups) for share in shares))


def _fastest(space: PruningSpace, starts: Sequence[Widths]) -> Widths:
    """Find the fastest widths. They need not be the narrowest, which may get slow kernels."""

    def high_ms(widths: Widths) -> float:
        return space.predict(widths).high_ms

    tried = [min(starts, key=high_ms)]
    for _ in range(_ROUNDS):
        tried.append(tuple(min(own, key=own.__getitem__) for own in space.costs_us(tried[-1])))
    return min(tried, key=high_ms)


def _plans_near(space: PruningSpace, widths: Widths, reach: int) -> list[Widths]:
    """List the plans within reach that keep the most importance for their cost, the slowest first."""

    def items(own: PrunableGroup, width: int, costs_us: Mapping[int, float]) -> list[KnapsackItem]:
        at = own.options.index(width)
        near = own.options[max(at - reach, 0) : at + reach + 1]
        return [KnapsackItem(other, costs_us[other], own.kept[other]) for other in near]

    return pareto_front(list(map(items, space.groups, widths, space.costs_us(widths))))


def _filled_up(space: PruningSpace, widths: Widths, budget_ms: float) -> Widths:
    """Spend what is left of the budget on single wider widths, those that gain the most for their time first."""
    costs_us = space.costs_us(widths)
    untried = [(group, width) for group, own in enumerate(costs_us) for width in own]

    def added_us(group: int, width: int) -> float:
        return max(costs_us[group][width] - costs_us[group][widths[group]], 1e-3)

    def gain_per_us(option: tuple[int, int]) -> float:
        (group, width), kept = option, space.groups[option[0]].kept
        return float(kept[width] - kept[widths[group]]) / added_us(group, width)

    for _ in range(_WIDENINGS):
        left_us = (budget_ms - space.predict(widths).high_ms) * 1e3
        hopeful = [(group, width) for group, width in untried if width > widths[group]]
        if not (hopeful := [option for option in hopeful if added_us(*option) <= 2 * left_us]):  # Costs are rough.
            break
        group, width = max(hopeful, key=gain_per_us)
        untried.remove((group, width))
        if space.predict(wider := (*widths[:group], width, *widths[group + 1 :])).fits(budget_ms):
            widths = wider
    return widths
