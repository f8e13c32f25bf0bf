"""Divides layers between ranks, and refuses the splits that the engines refuse."""

from dgprecompile.core.calls import CallSet
from dgprecompile.core.errors import InputError
from dgprecompile.core.warmup import Shape
from dgprecompile.models.layers import Experts, Linear, Part
from dgprecompile.models.model import Model


def divide(total: int, ranks: int, what: str, remedy: str) -> int:
    if total % ranks:
        raise InputError(
            f"{what} ({total}) cannot be divided by {ranks}, so the engine would refuse to start. {remedy}"
        )
    return total // ranks


def _whole_blocks(size: int, block: int, what: str, ranks: int, remedy: str) -> None:
    if size % block:
        raise InputError(
            f"{what} would be {size} wide on each of {ranks} ranks, which is not divisible by the quantization "
            f"block of {block}, so the engine would refuse to start. {remedy}"
        )


def _rows(linear: Linear, part: Part, ranks: int) -> int:
    remedy = "Choose another tensor-parallel size."
    if part.replicable and ranks > part.heads:
        divide(ranks, part.heads, f"the ranks that share the KV heads of {linear.path}", remedy)
        return part.rows // part.heads
    divide(part.heads, ranks, f"the heads of {linear.path}", remedy)
    return divide(part.rows, ranks, f"the rows of {linear.path}", remedy)


def add_linear(found: CallSet, model: Model, linear: Linear, ranks: int, max_m: int, swept: bool) -> None:
    """Add the GEMM that one rank runs, if it is one for DeepGEMM."""
    remedy = "Choose a smaller tensor-parallel size."
    rows = [_rows(linear, part, ranks) if linear.split == "n" else part.rows for part in linear.parts]
    k = divide(linear.k, ranks, f"the inputs of {linear.path}", remedy) if linear.split == "k" else linear.k
    if not model.quantization.covers(linear):
        return
    n, block = sum(rows), model.quantization.block
    # The decay rates are a few rows, which checkpoints keep in bf16 whether or not they say so.
    few_rates = linear.name == "in_proj_ba" and any(size % block for size in rows)
    if few_rates and n % 64:
        return
    if model.quantization.method != "online" and not few_rates:  # online, the blocks are made after the split
        if linear.split == "k" and ranks > 1:
            _whole_blocks(k, block, linear.path, ranks, remedy)
        for size in rows if linear.split == "n" and (ranks > 1 or len(rows) > 1) else ():
            _whole_blocks(size, block, linear.path, ranks, remedy)
    n_multiple = 64 if block == 128 else 8
    if n % n_multiple or k % block:
        found.elsewhere.append(f"{linear.path} ({n}x{k}): DeepGEMM needs N in {n_multiple}s and K in {block}s")
    else:
        shape = Shape("normal" if block == 128 else "block32", n, k)
        found.add(linear.path, shape, max_m * linear.rows_per_token, swept, linear.role)


def explain_no_linears(found: CallSet, model: Model) -> None:
    if model.quantization.block and not (found.calls or any(map(model.quantization.covers, model.layers.linears))):
        found.elsewhere.append("the dense GEMMs: the quantization config leaves them all out")


def expert_width(model: Model, experts: Experts, ranks: int, remedy: str, block: int) -> int:
    """An expert's width on one rank. The engine refuses FP8 experts that are not whole multiples of `block`."""
    width = divide(experts.width, ranks, "the experts' width", remedy)
    if block and "fp8" in model.quantization.expert_precisions(experts):
        _whole_blocks(width, block, "an expert", ranks, remedy)
    return width


def expert_weights(model: Model, experts: Experts, width: int) -> dict[str, tuple[int, int]]:
    """The N and K of an expert's two GEMMs."""
    hidden = model.layers.hidden
    return {f"{experts.path}.gate_up": (2 * width, hidden), f"{experts.path}.down": (hidden, width)}


def grouped_kind(precision: str, layout: str) -> str:
    return layout if precision == "fp8" else f"{precision}_{layout}"


def contiguous_max_m(tokens: int, top_k: int, groups: int) -> int:
    """The contiguous GEMM's largest M: every token picks all the local experts it can, each padded to 128 rows."""
    return (tokens * min(top_k, groups) + 127 * groups + 127) // 128 * 128


def add_einsum(found: CallSet, model: Model, ranks: int, max_m: int, used: bool) -> None:
    if output := model.layers.grouped_output:
        groups = divide(output.groups, ranks, "the output groups", "Choose a smaller attention-parallel size.")
        if used and model.quantization.block == 128:
            found.add("self_attn.wo_a", Shape("einsum", output.n, output.k, groups), max_m)


def add_prenorm(found: CallSet, model: Model, inputs: int, max_m: int, style: str = "") -> None:
    """Add the hyper-connection GEMM, if the model has one. It reads `inputs` residual streams."""
    if streams := model.layers.hyper_streams:
        shape = Shape("prenorm", streams * (streams + 2), inputs * model.layers.hidden, style=style)
        found.add("hyper_connection", shape, max_m)


def check_pipeline(model: Model, stages: int) -> None:
    layers = model.config.size("num_hidden_layers")
    if stages > layers:
        raise InputError(f"the model has {layers} layers, too few for {stages} pipeline stages. Choose fewer stages.")
