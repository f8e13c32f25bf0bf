"""The requests of a rehearsal. For DeepGEMM they need only reach each call once: the plan adds the other Ms."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from dgprecompile.engines.rank import Batch, Limits, Prompt
from dgprecompile.engines.tokenizer import ANY_LETTERS
from dgprecompile.models.vision import MOST_IMAGE_TOKENS

# SGLang expands a cached prefix only from 8192 tokens on.
_LONG_PREFIX = 8192
_MOST_TOKENS = 1 << 17
_MOST_REQUESTS = 528  # a multiple of 16 beyond 512
_ROOM_TO_ANSWER = 32

_IMAGE_SIZES = ((1, 1), (3, 5), (4, 4), (8, 9), (17, 15), (32, 32), (47, 63), (128, 128))

_RANDOM = {"temperature": 0.7}
_SAMPLING = {**_RANDOM, "top_p": 0.9, "top_k": 20}
_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}

# Each leads the sampler to other kernels.
_OPTIONS: dict[str, dict[str, Any]] = {
    "a temperature": _RANDOM,
    **{name: {**_RANDOM, name: value} for name, value in (("top_p", 0.9), ("top_k", 20), ("min_p", 0.05), ("seed", 1))},
    "every filter": {**_SAMPLING, "min_p": 0.05},
    "penalties": {**_RANDOM, **_PENALTIES},
    "stop tokens": {"stop_token_ids": [3, 4], "min_tokens": 1},
    "chosen tokens": {"logit_bias": {5: 1.0}, "allowed_token_ids": [0, 5], "bad_words": [[6], [6, 7]]},
    "log-probabilities of the prompt": {"logprobs": 2, "prompt_logprobs": 2},
    "log-probabilities of chosen tokens": {"logprob_token_ids": [5, 6]},
    # With the sampled token, these give each power of two, and 16 itself. 20 is the most that the APIs allow.
    **{f"{top} log-probabilities": {**_SAMPLING, "logprobs": top} for top in (0, 1, 3, 5, 15, 16, 20)},
    "a grammar": {"regex": ANY_LETTERS},
    "a grammar and sampling": {**_SAMPLING, "regex": ANY_LETTERS, "logprobs": 1},
}

_first_tokens = count(10)


def _tokens(length: int, limits: Limits) -> list[int]:
    """A prompt of up to `length` tokens that shares no prefix with an earlier one."""
    first = next(_first_tokens)
    return [10 + first % 200, 10 + first // 200, *[7] * length][
        : max(1, min(length, limits.longest_prompt - _ROOM_TO_ANSWER))
    ]


def usual(limits: Limits) -> Iterator[Batch]:
    step = min(limits.tokens, _MOST_TOKENS)
    yield Batch("one short prompt", [Prompt(_tokens(7, limits), 3)])
    shared = _tokens(640, limits)
    yield Batch("a longer prompt", [Prompt(shared[:-40] or shared, 1)])
    yield Batch("a prompt with a cached prefix", [Prompt(shared, 1)])
    yield Batch("several prompts at once", [Prompt(_tokens(100, limits), 3) for _ in range(6)])
    # Past one full step, and where attention expands its prefix, far enough for that to outgrow a step.
    length = max(2 * step, _LONG_PREFIX + step) if limits.prefix else step
    prompts = [_tokens(min(length + 600, _MOST_TOKENS), limits)]
    while sum(map(len, prompts)) <= step:  # the context is shorter than a step
        prompts.append(_tokens(step, limits))
    yield Batch("a prompt of several steps", [Prompt(tokens, 2) for tokens in prompts])


def ladder(limits: Limits) -> Iterator[Batch]:
    """Prompts of growing length, for kernels that only the engine can ask for."""
    length = 1
    while length < min(limits.tokens, limits.longest_prompt, _MOST_TOKENS):
        yield Batch(f"a prompt of {length} tokens", [Prompt(_tokens(length, limits), 1)])
        length += max(1, length // 3)


def images(limits: Limits) -> Iterator[Batch]:
    """Images of many sizes, alone and together."""
    room = min(MOST_IMAGE_TOKENS, limits.longest_prompt - 2 * _ROOM_TO_ANSWER)
    fitting = [(rows, columns) for rows, columns in _IMAGE_SIZES if rows * columns <= room]
    groups = [*([size] for size in fitting), fitting[:2], fitting[:3], fitting[1:2] * 16]
    for number, sizes in enumerate(groups, 1):
        prompts = [Prompt(_tokens(3, limits), 2, image=size) for size in sizes]
        yield Batch(f"prompts with images, {number} of {len(groups)}", prompts, live=True)


def varied(limits: Limits) -> Iterator[Batch]:
    """Batches for the other JITs, which specialise a kernel for a size of 1, a multiple of 16, and each power of 2."""
    yield from _sizes(limits, {}, "")
    if limits.adapters:
        yield from _sizes(limits, {"adapter": True}, ", with an adapter")
    for name, options in _OPTIONS.items():
        if limits.grammars or "regex" not in options:
            # Steps have 17, 16, 2 and 1 of them, and only the first has one without the options.
            prompts = [Prompt(_tokens(3, limits), new, options) for new in (5, 4, *[3] * 14)]
            yield Batch(f"prompts with {name}", [*prompts, Prompt(_tokens(3, limits), 2)], live=True)
            # With a draft model, only a prompt's first token is sampled in the usual way.
            yield Batch(f"one prompt with {name}", [Prompt(_tokens(3, limits), 1, options)], live=True)
            # Outside a graph the logits are no view of a buffer, which torch.compile tells apart. A step of 3, which
            # the first batch lacks, shows which of a kernel's arguments follow the batch.
            prompts = [Prompt(_tokens(3, limits), new, options) for new in (2, 1, 1)]
            yield Batch(f"prompts with {name}, outside any graph", prompts)


def reach(batch: Batch, limits: Limits) -> int:
    """The size to which the traffic drives batches of this kind. Once that is every request, it is a step's tokens."""
    is_plain = not any(prompt.options.keys() - {"adapter"} or prompt.image for prompt in batch.prompts)
    requests = _MOST_REQUESTS if is_plain else len(batch.prompts)
    return requests if requests < limits.requests else limits.tokens


def _sizes(limits: Limits, options: Mapping[str, Any], note: str) -> Iterator[Batch]:
    def batch(name: str, prompts: list[list[int]]) -> Batch:
        return Batch(name + note, [Prompt(tokens, 2, options) for tokens in prompts], live=True)

    step = min(limits.tokens, _MOST_TOKENS)
    powers = [1 << power for power in range(step.bit_length())]
    for length in sorted({size for power in powers for size in (power, power + 1, power * 3 // 2) if size <= step}):
        yield batch(f"a prompt of {length} tokens", [_tokens(length, limits)])
    for length in (1, 16, 33, 640):
        shared = _tokens(length + 32, limits)
        for end in (length, length + 1, length + 17, length + 32):
            yield batch(f"a cached prefix and {end} tokens", [shared[:end]])
    yield batch("several samples of one prompt", [_tokens(20, limits)] * 3)
    for size in (2, 3, 16, 17):
        for length in (5, 16):
            yield batch(f"{size} prompts of {length} tokens", [_tokens(length, limits) for _ in range(size)])
    # These join requests that are decoding, and get their tokens' slots from the middle of a list.
    for lengths in ((3, 1, 2, 5, 16, 7), (16, 15, 4, 33, 1, 1)):
        prompts = [Prompt(_tokens(length, limits), 8, options, step) for step, length in enumerate(lengths)]
        yield Batch(f"prompts that arrive in turn after one of {lengths[0]} tokens{note}", prompts, live=True)
    # Requests cost far more here than steps do, so one batch shrinks through all the sizes.
    most = min(limits.requests, _MOST_REQUESTS)
    for top, sampling in ((most, {}), (min(most, 64), _SAMPLING)):
        sizes = sorted({size for power in powers for size in (power, power + 1) if size <= top} | {top})
        answers = [2 + sum(size > number for size in sizes) for number in range(top)]
        prompts = [Prompt(_tokens(3, limits), new, {**options, **sampling}) for new in answers]
        yield Batch(f"{top} prompts that end in turn{' and sample' * bool(sampling)}{note}", prompts, live=True)
