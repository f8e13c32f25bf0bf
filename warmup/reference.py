"""Runs a call on random data on a real GPU, and compares its result with plain torch."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from .calls import FP8, ITEM_BYTES, Form, Operand
from .executor import Executor, bind

if TYPE_CHECKING:
    from torch import Tensor


def relative_error(executor: Executor, m: int, form: Form, seed: int = 0) -> float | None:
    """The norm of the error over the norm of the right result; infinite where the result has a NaN.

    None for a call that has no reference: a recorded one, or one whose operands are packed.
    """
    import torch

    call = executor.describe(m, form)
    packed_scales = any(o.dtype == "int32" and len(o.shape) > 1 and o.strides[-1] != 1 for o in call.operands())
    if packed_scales or not executor.kind.has_reference(executor.shape, executor.target):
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
        run = partial(executor.library.function(call.function), *args, **kwargs)
        got, expected = executor.kind.check(executor.library, executor.shape, args, run)
    error = (got.float() - expected).norm() / expected.norm()
    return float(error.nan_to_num(nan=float("inf"), posinf=float("inf")))
