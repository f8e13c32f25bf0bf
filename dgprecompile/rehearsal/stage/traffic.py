"""The requests of a rehearsal. For DeepGEMM they need only reach each call once: the plan adds the other Ms."""

from collections.abc import Iterator
from itertools import count

from dgprecompile.engines.rank import Batch, Limits

# SGLang expands a cached prefix only from 8192 tokens on.
_LONG_PREFIX = 8192
_MOST_TOKENS = 1 << 17
_MOST_REQUESTS = 528  # a multiple of 16 beyond 512
_ROOM_TO_ANSWER = 32
_SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 20}

_first_tokens = count(10)


def _prompt(length: int, limits: Limits) -> list[int]:
    """A prompt of up to `length` tokens that shares no prefix with an earlier one."""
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
    """Prompts of growing length, for kernels that only the engine can ask for."""
    length = 1
    while length < min(limits.tokens, limits.longest_prompt, _MOST_TOKENS):
        yield Batch(f"a prompt of {length} tokens", [_prompt(length, limits)], 1)
        length += max(1, length // 3)


def varied(limits: Limits) -> Iterator[Batch]:
    """Batches for the other JITs, which specialise a kernel for a size of 1, a multiple of 16, and each power of 2."""
    step = min(limits.tokens, _MOST_TOKENS)
    powers = [1 << power for power in range(step.bit_length())]
    for length in sorted({size for power in powers for size in (power, power + 1, power * 3 // 2) if size <= step}):
        yield Batch(f"a prompt of {length} tokens", [_prompt(length, limits)], 2, live=True)
    for length in (16, 33, 640):
        shared = _prompt(length + 32, limits)
        for end in (length, length + 1, length + 17, length + 32):
            yield Batch(f"a cached prefix and {end} tokens", [shared[:end]], 2, live=True)
    most = min(limits.requests, _MOST_REQUESTS)
    for size in (2, 3, 16, 17):
        for length in (5, 16):
            yield Batch(f"{size} prompts at once", [_prompt(length, limits) for _ in range(size)], 2, live=True)
    # Requests cost far more here than steps do, so one batch shrinks through all the sizes.
    for top, sampling in ((most, None), (min(most, 64), _SAMPLING)):
        sizes = sorted({size for power in powers for size in (power, power + 1) if size <= top} | {top})
        tokens = [2 + sum(size > number for size in sizes) for number in range(top)]
        yield Batch(f"{top} prompts that end in turn", [_prompt(3, limits) for _ in tokens], tokens, sampling, True)
    for name, value in [*_SAMPLING.items(), ("min_p", 0.05), ("presence_penalty", 0.5)]:
        tokens = [5, 4, *[3] * 14, 2]  # so that steps have 17, 16, 2 and 1 of them
        prompts = [_prompt(3, limits) for _ in tokens]
        yield Batch(f"prompts with {name}", prompts, tokens, {"temperature": 0.7, name: value}, live=True)
