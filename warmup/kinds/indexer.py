"""The sparse-attention indexer: N is its number of heads, and K the size of one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..adapter import DeepGemm
from ..calls import FP8, Call, Dtype, Operand, Target, align, row_major
from ..shapes import Shape
from ..signatures import tensor_of
from .base import Kind, Results, Run

if TYPE_CHECKING:
    from torch import Tensor

# The context's length is no part of any kernel, so a short one serves: whole tiles, in every build.
CONTEXT = 768


def _unified(shape: Shape) -> bool:
    """Whether the call uses the functions that take FP4 as well as FP8, as vLLM's do."""
    return shape.style.startswith("vllm")


def _older(shape: Shape) -> bool:
    """Whether the call is vLLM 0.26's, which gives the logits no width or dtype, and is alike on every GPU."""
    return shape.style == "vllm-older"


def _mx_scales(shape: Shape, target: Target) -> bool:
    """Whether queries and keys come with packed exponents, and each row with a request index: vLLM on Blackwell."""
    return _unified(shape) and target.blackwell and not _older(shape)


def _logits_dtype(shape: Shape) -> str:
    return "bfloat16" if shape.style == "vllm-bf16" else "float32"


def _queries(shape: Shape, rows: tuple[int, ...], target: Target) -> Operand | tuple[Operand, Operand | None]:
    q = row_major(FP8, *rows, shape.n, shape.k)
    if not _unified(shape):
        return q
    return q, row_major("int32", *rows, shape.n) if _mx_scales(shape, target) else None


def _weights(shape: Shape, rows: int, target: Target) -> Operand:
    return row_major(_logits_dtype(shape) if _mx_scales(shape, target) else "float32", rows, shape.n)


def _schedule_slots(shape: Shape, target: Target) -> int:
    """The schedule's slots: one for each SM, or for each pair of SMs with four speculative tokens on Hopper."""
    paired = target.hopper and shape.groups == 4
    return (shape.num_sms or target.num_sms) // (2 if paired else 1)


def _indices(shape: Shape, m: int, target: Target) -> dict[str, Any]:
    return {"indices": row_major("int32", m)} if _mx_scales(shape, target) else {}


def _scores(queries: Any, keys: Tensor, weights: Tensor) -> Tensor:
    q: Tensor = (queries[0] if isinstance(queries, tuple) else queries).float().flatten(0, -3)
    return ((q @ keys.T).relu() * weights[:, :, None]).sum(1)


def _style_of(call: Call) -> str:
    if "fp4" not in call.function:
        return ""
    if call.kwargs.keys() == {"clean_logits"}:
        return "vllm-older"
    return "vllm-bf16" if call.kwargs.get("logits_dtype") == Dtype("bfloat16") else "vllm"


class Indexer(Kind):
    def has_reference(self, shape: Shape, target: Target) -> bool:
        return not _mx_scales(shape, target)


class Logits(Indexer):
    """The indexer's logits in prefill. M counts query tokens."""

    name = "logits"

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        key_scales = row_major("int32" if _mx_scales(shape, target) else "float32", CONTEXT)
        keys = row_major(FP8, CONTEXT, shape.k), key_scales
        bounds = row_major("int32", m)
        args = (_queries(shape, (m,), target), keys, _weights(shape, m, target), bounds, bounds)
        # The result has whole tiles of rows and, unless it is given a width, one more tile of keys.
        rows = align(m, max(1, 128 // shape.n))
        if shape.style == "bounded":
            return Call("fp8_mqa_logits", args, {"clean_logits": False, "max_seqlen_k": CONTEXT}, rows * CONTEXT * 4)
        if not shape.style or _older(shape):
            function = "fp8_fp4_mqa_logits" if shape.style else "fp8_mqa_logits"
            return Call(function, args, {"clean_logits": False}, rows * (CONTEXT + 256) * 4)
        options = {"max_seqlen_k": CONTEXT, "logits_dtype": Dtype(_logits_dtype(shape))}
        return Call("fp8_fp4_mqa_logits", args, options, rows * CONTEXT * 4)

    def shape_of(self, call: Call) -> Shape | None:
        if call.function not in ("fp8_mqa_logits", "fp8_fp4_mqa_logits"):
            return None
        _, heads, size = tensor_of(call.args[0]).shape
        bounded = call.kwargs.get("max_seqlen_k") or any(call.args[6:7])
        return Shape(self.name, heads, size, style=_style_of(call) or ("bounded" if bounded else ""))

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
        queries, (keys, scales), weights, _, ends = args[:5]
        ends.fill_(CONTEXT)
        return run(), _scores(queries, keys.float() * scales[:, None], weights)


class Paged(Indexer):
    """The indexer's calls in decode. `groups` is the number of tokens that each request verifies."""

    grouped = True

    def counts_requests(self, shape: Shape) -> bool:
        return True


class PagedLogits(Paged):
    name = "paged_logits"

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        page = shape.page or 64
        args = (
            _queries(shape, (m, shape.groups), target),
            row_major("uint8", CONTEXT // page, page, 1, shape.k + 4),
            _weights(shape, m * shape.groups, target),
            row_major("int32", m, shape.groups),
            row_major("int32", m, CONTEXT // page),
            row_major("int32", _schedule_slots(shape, target) + 1, 2),
            CONTEXT,
        )
        result = m * shape.groups * CONTEXT * 4
        if not _unified(shape) or _older(shape):
            function = "fp8_fp4_paged_mqa_logits" if _older(shape) else "fp8_paged_mqa_logits"
            return Call(function, args, {"clean_logits": False}, result)
        options = {"logits_dtype": Dtype(_logits_dtype(shape)), **_indices(shape, m, target)}
        return Call("fp8_fp4_paged_mqa_logits", args, options, result)

    def shape_of(self, call: Call) -> Shape | None:
        if call.function not in ("fp8_paged_mqa_logits", "fp8_fp4_paged_mqa_logits"):
            return None
        _, together, heads, size = tensor_of(call.args[0]).shape
        return Shape(self.name, heads, size, together, page=tensor_of(call.args[1]).shape[1], style=_style_of(call))

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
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
        plan = library.function("get_paged_mqa_logits_metadata")
        schedule.copy_(torch.utils.dlpack.from_dlpack(plan(lengths, page, len(schedule) - 1)))
        return run(), _scores(queries, keys.float() * scales[:, None], weights)


class PagedMetadata(Paged):
    """The schedule that `PagedLogits` follows. Hopper has a kernel for each bucket of batch sizes."""

    name = "paged_metadata"

    def call(self, shape: Shape, m: int, layout: str, target: Target) -> Call:
        slots = _schedule_slots(shape, target)
        args = (row_major("int32", m, shape.groups), shape.page or 64, slots)
        return Call("get_paged_mqa_logits_metadata", args, _indices(shape, m, target), (slots + 1) * 8)

    def shape_of(self, call: Call) -> Shape | None:
        # The call does not show the heads, and its kernel does not depend on them.
        if call.function != "get_paged_mqa_logits_metadata":
            return None
        style = "vllm" if call.kwargs.get("indices") or any(call.args[3:]) else ""
        return Shape(self.name, 1, 1, tensor_of(call.args[0]).shape[1], page=call.args[1], style=style)

    def check(self, library: DeepGemm, shape: Shape, args: tuple[Any, ...], run: Run) -> Results:
        """Check that the schedule spreads equal requests evenly.

        With as many equal parts in each request as there are slots, slot i starts i / slots of the way in.
        """
        import torch

        lengths, _, slots = args
        lengths.fill_(slots * 256)
        first_request = torch.utils.dlpack.from_dlpack(run())[:slots, 0].float()
        expected = torch.arange(slots, device="cuda") * len(lengths) // slots
        # Builds count in requests or in groups of tokens; either way the starts are evenly spread.
        per_request = (first_request[-1] / expected[-1].clamp(min=1)).floor().clamp(min=1)
        return (first_request / per_request).floor() + 1, expected.float() + 1


KINDS = (Logits(), PagedLogits(), PagedMetadata())
