"""Sets of token counts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

MAX_M = 1 << 22

_RUN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")


@dataclass(frozen=True)
class MSet:
    """An immutable set of Ms. A kernel's Ms are many runs, not one interval, so this is a bit mask."""

    bits: int = 0

    @classmethod
    def span(cls, first: int, last: int, step: int = 1) -> MSet:
        """`first`, `first + step`, ... up to and including `last`."""
        if first < 1 or step < 1 or last > MAX_M:
            raise ValueError(f"found Ms {first}..{last} by {step}; expected Ms within 1..{MAX_M}")
        if last < first:
            return cls()
        bits, width = 1, step
        while width <= last - first:
            bits |= bits << width
            width *= 2
        return cls((bits << first) & ((2 << last) - 1))

    @classmethod
    def of(cls, ms: Iterable[int]) -> MSet:
        members = list(ms)
        if not members:
            return cls()
        if min(members) < 1 or max(members) > MAX_M:
            raise ValueError(f"found Ms {min(members)}..{max(members)}; expected Ms within 1..{MAX_M}")
        mask = bytearray(max(members) // 8 + 1)
        for m in members:
            mask[m >> 3] |= 1 << (m & 7)
        return cls(int.from_bytes(mask, "little"))

    @classmethod
    def parse(cls, text: str) -> MSet:
        """Read what `str` writes, such as `1-1024,1026-2046:2,4096`."""
        bits = 0
        for part in text.split(",") if text else ():
            run = _RUN.fullmatch(part)
            if run is None:
                raise ValueError(f"found {part!r}; expected M, FIRST-LAST or FIRST-LAST:STEP")
            bits |= cls.span(int(run[1]), int(run[2] or run[1]), int(run[3] or 1)).bits
        return cls(bits)

    @property
    def first(self) -> int:
        """The smallest member, or 0 if there is none."""
        return max(0, (self.bits & -self.bits).bit_length() - 1)

    @property
    def last(self) -> int:
        """The largest member, or 0 if there is none."""
        return max(0, self.bits.bit_length() - 1)

    def multiples_of(self, step: int) -> MSet:
        return self & MSet.span(step, self.last, step)

    def runs(self) -> Iterator[range]:
        """The members in order, as evenly spaced runs."""
        digits = bin(self.bits)[:1:-1]
        start = digits.find("1")
        while start >= 0:
            step = max(1, digits.find("1", start + 1) - start)
            repeats = re.compile(f"1(?:0{{{step - 1}}}1)*").match(digits, start)
            assert repeats is not None
            stop = repeats.end()
            if step > 1 and stop == start + step + 1:
                # Two members a gap apart are no run, and the second may begin a real one.
                step, stop = 1, start + 1
            yield range(start, stop, step)
            start = digits.find("1", stop)

    def __iter__(self) -> Iterator[int]:
        for run in self.runs():
            yield from run

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __bool__(self) -> bool:
        return self.bits != 0

    def __contains__(self, m: int) -> bool:
        return m > 0 and bool(self.bits >> m & 1)

    def __or__(self, other: MSet) -> MSet:
        return MSet(self.bits | other.bits)

    def __and__(self, other: MSet) -> MSet:
        return MSet(self.bits & other.bits)

    def __sub__(self, other: MSet) -> MSet:
        return MSet(self.bits & ~other.bits)

    def __str__(self) -> str:
        return ",".join(
            str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" + (f":{run.step}" if run.step > 1 else "")
            for run in self.runs()
        )

    def __repr__(self) -> str:
        return f"MSet.parse({str(self)!r})"
