"""Runs a call on random data on a real GPU, and compares its result with plain torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .calls import FP8, ITEM_BYTES, Form, Operand, ceil_div
from .executor import Executor, bind
from .kinds.deepseek_v4 import Einsum, Prenorm
from .kinds.gemm import MASKED_ROWS, Contiguous, Dense, Masked
from .kinds.indexer import CONTEXT, Logits, PagedLogits, PagedMetadata

if TYPE_CHECKING:
    from torch import Tensor

# A check prepares the arguments, runs the call, and returns what it gave and what it should have.
Check = Callable[[Executor, tuple[Any, ...], Callable[[], Any]], "tuple[Tensor, Tensor]"]


def relative_error(executor: Executor, m: int, form: Form, seed: int = 0) -> float | None:
    """The norm of the error over the norm of the right result; infinite where the result has a NaN.

    None for a call that has no reference: a recorded one, or one whose operands are packed.
    """
    import torch

    call = executor.describe(m, form)
    check = _CHECKS.get(type(executor.kind))
    packed_scales = any(o.dtype == "int32" and len(o.shape) > 1 and o.strides[-1] != 1 for o in call.operands())
    packed_indexer = executor.target.major == 10 and executor.shape.style and check is not _prenorm
    if check is None or packed_scales or packed_indexer or any(o.dtype == "int8" for o in call.operands()):
        return None

    generator = torch.Generator("cuda").manual_seed(seed)

    def random(operand: Operand) -> Tensor:
        dtype, count = getattr(torch, operand.dtype), operand.nbytes // ITEM_BYTES[operand.dtype]
        if operand.dtype == "float32":  # powers of two, as Blackwell needs its scales to be
            values = torch.randint(-2, 3, (count,), device="cuda", generator=generator).float().exp2()
        elif operand.dtype in (FP8, "bfloat16"):
            values = torch.randn(count, dtype=torch.bfloat16, device="cuda", generator=generator).to(dtype)
        else:
            values = torch.zeros(count, dtype=dtype, device="cuda")
        return values.as_strided(operand.shape, operand.strides)

    args = bind(call.args, random)
    kwargs = {name: bind(value, random) for name, value in call.kwargs.items()}
    with executor.configured(form.alignment):
        got, expected = check(executor, args, lambda: executor.library.function(call.function)(*args, **kwargs))
    error = (got.float() - expected).norm() / expected.norm()
    return float(error.nan_to_num(nan=float("inf"), posinf=float("inf")))


def _plain(value: Any, index: Any = ...) -> Tensor:
    """An operand in fp32, with its scales multiplied in."""
    result: Tensor = (value[0] if isinstance(value, tuple) else value)[index].float()
    if not isinstance(value, tuple):
        return result
    scales: Tensor = value[1][index]
    for axis in (-2, -1):
        size, count = result.shape[axis], scales.shape[axis]
        block = next(block for block in (128, 32, 1) if ceil_div(size, block) == count)
        scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
    return result.mul(scales)


def _poisoned(out: Tensor) -> Tensor:
    return out.fill_(float("nan"))


def _dense(executor: Executor, args: tuple[Any, ...], run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    a, b, out = args
    _poisoned(out)
    run()
    return out, _plain(a) @ _plain(b).T


def _contiguous(executor: Executor, args: tuple[Any, ...], run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    import torch

    a, b, out, layout = args
    groups, step = executor.shape.groups, executor.step()
    ends = [len(out) // step * (group + 1) // groups * step for group in range(groups)]
    rows = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    for group, part in enumerate(rows):
        if executor.shape.psum:
            layout[group] = part.stop
        else:
            layout[part] = group
    _poisoned(out)
    run()
    plain = _plain(a)
    return out, torch.cat([plain[part] @ _plain(b, g).T for g, part in enumerate(rows) if part.stop > part.start])


def _masked(executor: Executor, args: tuple[Any, ...], run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    import torch

    a, b, out, counts, _ = args
    used = [1 + (MASKED_ROWS - 1 + 37 * group) % MASKED_ROWS for group in range(len(counts))]
    counts.copy_(torch.tensor(used))
    _poisoned(out)
    run()
    got = torch.cat([out[group, :rows] for group, rows in enumerate(used)])
    return got, torch.cat([_plain(a, group)[:rows] @ _plain(b, group).T for group, rows in enumerate(used)])


def _einsum(executor: Executor, args: tuple[Any, ...], run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    import torch

    _, a, b, out = args
    _poisoned(out)
    run()
    products = [_plain(a, (slice(None), group)) @ _plain(b, group).T for group in range(executor.shape.groups)]
    return out, torch.stack(products, dim=1)


def _prenorm(executor: Executor, args: tuple[Any, ...], run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    import torch

    a, b, out, squares, _ = args
    _poisoned(out)
    _poisoned(squares)
    run()
    plain, k = a.float(), a.shape[1]
    got = torch.cat([out.sum(0), squares.sum(0)[:, None] / k**0.5], dim=1)
    return got, torch.cat([plain @ b.T, plain.square().sum(1, keepdim=True) / k**0.5], dim=1)


def _scores(queries: Any, keys: Tensor, weights: Tensor) -> Tensor:
    q: Tensor = (queries[0] if isinstance(queries, tuple) else queries).float().flatten(0, -3)
    return ((q @ keys.T).relu() * weights[:, :, None]).sum(1)


def _logits(executor: Executor, args: tuple[Any, ...], run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    queries, (keys, scales), weights, _, ends = args[:5]
    ends.fill_(CONTEXT)
    return run(), _scores(queries, keys.float() * scales[:, None], weights)


def _schedule(executor: Executor, lengths: Tensor, slots: int) -> Tensor:
    from torch.utils.dlpack import from_dlpack

    plan = executor.library.function("get_paged_mqa_logits_metadata")
    return from_dlpack(plan(lengths, executor.shape.page or 64, slots))


def _paged_logits(executor: Executor, args: tuple[Any, ...], run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    import torch

    queries, cache, weights, lengths, table, schedule, _ = args
    pages, page, _, width = cache.shape
    keys = torch.randn(CONTEXT, width - 4, device="cuda").to(torch.float8_e4m3fn)
    scales = torch.rand(CONTEXT, device="cuda") + 0.5
    # A page holds its keys, and then their scales.
    parts = [part.view(torch.uint8).view(pages, -1) for part in (keys, scales)]
    cache.view(pages, -1).copy_(torch.cat(parts, dim=1))
    lengths.fill_(pages * page)
    table.copy_(torch.arange(pages))
    schedule.copy_(_schedule(executor, lengths, len(schedule) - 1))
    return run(), _scores(queries, keys.float() * scales[:, None], weights)


def _paged_metadata(executor: Executor, args: tuple[Any, ...], run: Callable[[], Any]) -> tuple[Tensor, Tensor]:
    """With as many equal parts in each request as there are slots, slot i starts i / slots of the way in."""
    import torch
    from torch.utils.dlpack import from_dlpack

    lengths, _, slots = args
    lengths.fill_(slots * 256)
    first_request = from_dlpack(run())[:slots, 0].float()
    expected = torch.arange(slots, device="cuda") * len(lengths) // slots
    # Builds count in requests or in groups of tokens; either way the starts are evenly spread.
    per_request = (first_request[-1] / expected[-1].clamp(min=1)).floor().clamp(min=1)
    return (first_request / per_request).floor() + 1, expected.float() + 1


_CHECKS: dict[type, Check] = {
    Dense: _dense,
    Contiguous: _contiguous,
    Masked: _masked,
    Einsum: _einsum,
    Prenorm: _prenorm,
    Logits: _logits,
    PagedLogits: _paged_logits,
    PagedMetadata: _paged_metadata,
}
