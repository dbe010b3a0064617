"""A launch's cycles on its busiest SM, from short schedules: a few waves with their loops cut, and each loop alone."""

from collections.abc import Mapping, Sequence

from .flow import Loop
from .sampling import Sample, cut, mix, size
from .schedule import Schedule
from .steps import BARRIER, Program, Steps

# About as many steps as a schedule may issue, the share of the work that deserves no schedule of its own,
# and the fewest waves to schedule.
_FINE, _ROUGH = (25_000, 0.01, 3), (4_000, 0.1, 1)


def _steps_in(programs: Sequence[Program]) -> int:
    return sum(len(steps) for program in programs for steps in program)


class Cycles:
    def __init__(
        self, samples: Sequence[Sample], steps: Steps, figures: Mapping[str, float], warps: int, rough: bool = False
    ) -> None:
        self._samples, self._steps, self._figures, self._warps = samples, steps, figures, warps
        self._budget, self._minor, self._least_waves = _ROUGH if rough else _FINE

    def total(self, blocks: int, resident: int) -> float:
        """For so many blocks, of which `resident` fit at once."""
        samples, resident = self._samples, min(resident, blocks)
        if blocks == resident:  # No block is replaced, so the SM that has only the longest ones sets the time.
            samples = [max(samples, key=lambda sample: size(sample.cut.visits) + sum(sample.cut.owed.values()))]
        shares, owed = sum(sample.share for sample in samples), dict[Loop, float]()
        kept = sum(size(sample.cut.visits) * sample.share / shares for sample in samples)
        for sample in samples:
            for loop, count in sample.cut.owed.items():
                owed[loop] = owed.get(loop, 0) + count * sample.share / shares
        minor = self._minor * (kept + sum(owed.values()))
        tail = blocks % resident if resident > self._minor * blocks else 0
        cycles = self._waves(samples, blocks, resident, kept, kept < 3 * minor)
        cycles += (blocks - tail) * self._loops(samples, owed, resident, minor)
        return cycles + tail * self._loops(samples, owed, tail, minor) if tail else cycles

    def _waves(self, samples: Sequence[Sample], blocks: int, resident: int, kept: float, minor: bool) -> float:
        """With the loops cut, to `kept` instructions in the average block."""
        programs = {id(one): self._steps.program(one.cut.visits, one.traffic, self._warps) for one in samples}
        affordable = self._budget // _steps_in([programs[id(sample)] for sample in mix(samples, resident)])
        waves = min(blocks // resident, max(affordable, 1 if minor else self._least_waves))
        chosen = mix(samples, waves * resident + (blocks % resident if waves > 2 or blocks < 2 * resident else 0))
        schedule = Schedule([programs[id(sample)] for sample in chosen], resident, self._figures)
        sizes = [size(sample.cut.visits) for sample in chosen]
        if len(chosen) == blocks:
            return schedule.run()
        if waves < 3:
            return schedule.run() * blocks * kept / sum(sizes)
        # The waves that are left out go at the rate of those between the first and the last.
        first, last = sum(sizes[:resident]), sum(sizes[: (waves - 1) * resident])
        start = schedule.run(first)
        rate = (schedule.run(last) - start) / (last - first)
        return schedule.run() + rate * (blocks * kept - sum(sizes))

    def _loops(self, samples: Sequence[Sample], owed: Mapping[Loop, float], resident: int, minor: float) -> float:
        """What the iterations that were cut add for each block. A minor loop goes at the rate of the largest."""
        rates: dict[Loop, float] = {}
        for loop in sorted(owed, key=owed.__getitem__, reverse=True):
            if not rates or owed[loop] > minor:
                rates[loop] = self._steady_rate([one for one in samples if loop in one.cut.steady], loop, resident)
        return sum(count * rates.get(loop, next(iter(rates.values()))) for loop, count in owed.items())

    def _steady_rate(self, samples: Sequence[Sample], loop: Loop, resident: int) -> float:
        """The cycles for an instruction while every resident block repeats the loop's sampled iterations."""
        laps: dict[int, tuple[Program, int]] = {}
        for sample in samples:
            _, repeat = sample.cut.steady[loop]
            runs = [cut(iteration).visits for iteration in repeat.iterations[1:]]
            while len(runs) > 1 and sum(map(size, runs)) * resident > (2 if len(runs) > 3 else 8) * self._budget:
                runs = runs[: len(runs) // 2]
            lap = [visit for run in runs for visit in run]
            program = self._steps.program(lap, sample.traffic, self._warps, sample.traffic.first_fills[repeat])
            laps[id(sample)] = program, size(lap)
        programs, sizes = zip(*(laps[id(sample)] for sample in mix(samples, resident)), strict=True)
        schedule = Schedule(programs, resident, self._figures, endless=True)
        timed = sum(sizes) * max(self._budget // _steps_in(programs), 1)
        start = schedule.run(timed / 2)  # The first iterations only spread the warps out.
        rate = (schedule.run(timed / 2 + timed) - start) / timed
        # With no barrier to hold them, warps on an emptier scheduler run ahead, but a block ends with its slowest.
        held = any(step.kind == BARRIER for program in programs for steps in program for step in steps)
        return rate if held else rate * schedule.lag()
