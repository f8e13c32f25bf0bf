"""The kinds of kernel, by name. A new kind is one class and one line here."""

from __future__ import annotations

from ..calls import Call, Target
from ..memory import backing_bytes
from ..shapes import Shape
from .base import Kind
from .deepseek_v4 import Einsum, Prenorm
from .gemm import Contiguous, Dense, Masked
from .indexer import Logits, PagedLogits, PagedMetadata
from .recorded import Recorded

# Manifests are trusted only under the same revision. Raise it when a kind's calls change.
REVISION = 1

KINDS: dict[str, Kind] = {
    "normal": Dense("fp8_gemm_nt"),
    "contiguous": Contiguous("m_grouped_fp8_gemm_nt_contiguous"),
    "masked": Masked("m_grouped_fp8_gemm_nt_masked"),
    "block32": Dense("fp8_gemm_nt", "block32"),
    "bf16_normal": Dense("bf16_gemm_nt", "bf16"),
    "bf16_contiguous": Contiguous("m_grouped_bf16_gemm_nt_contiguous", "bf16"),
    "bf16_masked": Masked("m_grouped_bf16_gemm_nt_masked", "bf16"),
    "fp4_contiguous": Contiguous("m_grouped_fp8_fp4_gemm_nt_contiguous", "fp4"),
    "fp4_masked": Masked("m_grouped_fp8_fp4_gemm_nt_masked", "fp4"),
    "mla_bmm": Masked("m_grouped_fp8_gemm_nt_masked"),
    "einsum": Einsum(),
    "prenorm": Prenorm(),
    "logits": Logits(),
    "paged_logits": PagedLogits(),
    "paged_metadata": PagedMetadata(),
    "recorded": Recorded(),
}

_MAX_DIMENSION = 1 << 20
_MAX_GROUPS = 1 << 13
_MAX_WEIGHT = 1 << 38


def shape_problem(shape: Shape, target: Target) -> str | None:
    """Why `shape` cannot be a DeepGEMM call, or None. DeepGEMM has the last word, during discovery."""
    kind = KINDS.get(shape.kind)
    if kind is None:
        return f"the kind must be one of {', '.join(name for name in KINDS if name != 'recorded')}"
    if not (1 <= shape.n <= _MAX_DIMENSION and 1 <= shape.k <= _MAX_DIMENSION):
        return f"N and K must be within 1..{_MAX_DIMENSION}"
    if not 1 <= shape.groups <= (_MAX_GROUPS if kind.grouped else 1):
        return f"groups must be within 1..{_MAX_GROUPS}" if kind.grouped else f"{shape.kind} has no groups"
    if shape.groups * shape.n * shape.k > _MAX_WEIGHT:
        return "the weight would not fit any GPU"
    if type(shape.num_sms) is not int or not 0 <= shape.num_sms <= target.num_sms:
        return f"the SM count must be within 1..{target.num_sms}"
    return kind.problem(shape, target)


def _largest_call(shape: Shape, m: int, major: int, num_sms: int) -> Call:
    kind = KINDS[shape.kind]
    return kind.call(shape, m, kind.layouts(shape)[0], Target(major, num_sms))


def memory_bytes(shape: Shape, m: int, major: int = 9, num_sms: int = 132) -> int:
    """The GPU memory of one call with a buffer for each operand: scales and their conversion included."""
    call = _largest_call(shape, m, major, num_sms)
    return sum(operand.nbytes for operand in call.operands()) + call.workspace


def load_bytes(shape: Shape, m: int, major: int, num_sms: int) -> int:
    """The GPU memory that loading the kernels of one call takes: its operands share a mirrored buffer."""
    call = _largest_call(shape, m, major, num_sms)
    return backing_bytes(max((operand.nbytes for operand in call.operands()), default=0)) + call.workspace
