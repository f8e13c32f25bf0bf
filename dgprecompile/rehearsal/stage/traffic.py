"""The requests of a rehearsal. They need only reach each call once: the plan adds the other Ms."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from dgprecompile.engines.player import Limits

# SGLang expands a cached prefix only from 8192 tokens on.
_LONG_PREFIX = 8192
_MOST_TOKENS = 1 << 17
_ROOM_TO_ANSWER = 32

_first_tokens = count(10)


class Batch(NamedTuple):
    name: str
    prompts: list[list[int]]
    new_tokens: int


def _prompt(length: int, limits: Limits) -> list[int]:
    """It shares no prefix with an earlier one."""
    first = next(_first_tokens)
    return [10 + first % 200, 10 + first // 200, *[7] * length][
        : max(1, min(length, limits.longest_prompt - _ROOM_TO_ANSWER))
    ]


def usual(limits: Limits) -> Iterator[Batch]:
    step = min(limits.tokens, _MOST_TOKENS)
    yield Batch("one short prompt", [_prompt(7, limits)], 3)
    shared = _prompt(640, limits)
    yield Batch("a longer prompt", [shared[:-40] or shared], 1)
    yield Batch("a prompt with a cached prefix", [shared], 1)
    yield Batch("several prompts at once", [_prompt(100, limits) for _ in range(6)], 3)
    # Past one full step, and where attention expands its prefix, far enough for that to outgrow a step.
    length = max(2 * step, _LONG_PREFIX + step) if limits.prefix else step
    prompts = [_prompt(min(length + 600, _MOST_TOKENS), limits)]
    while sum(map(len, prompts)) <= step:  # the context is shorter than a step
        prompts.append(_prompt(step, limits))
    yield Batch("a prompt of several steps", prompts, 2)


def ladder(limits: Limits) -> Iterator[Batch]:
    """Steps of many sizes, for kernels that only the engine can ask for."""
    length = 1
    while length < min(limits.tokens, limits.longest_prompt, _MOST_TOKENS):
        yield Batch(f"a prompt of {length} tokens", [_prompt(length, limits)], 1)
        length += max(1, length // 3)
