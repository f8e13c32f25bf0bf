"""SGLang's routed experts: which runner gets them, and in which layouts."""

from typing import NamedTuple

from dgprecompile.core.calls import CallSet
from dgprecompile.core.errors import InputError
from dgprecompile.core.warmup import Shape
from dgprecompile.engines import sharding
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.sglang.flags import SglangFlags
from dgprecompile.engines.sglang.layout import DEEPSEEK, LOCAL, QWEN, Layout
from dgprecompile.models.layers import Experts
from dgprecompile.models.model import Model
from dgprecompile.models.quantization import BLOCK_FP8, UNQUANTIZED

_DEEPEP_LIKE = ("deepep", "deepep_v2", "mooncake", "mori", "pplx")
_CHOOSE_DEEP_GEMM = ("deepep", "mooncake", "nixl")  # for FP8 experts
_FORCE_DEEP_GEMM = ("deepep_v2", "pplx")  # for all
_NEVER_FUSING = ("flashinfer_trtllm", "flashinfer_cutedsl", "experimental_sgl_trtllm", "lora_")
_NO_DRAFT_LAYER = ("EAGLE3", "NGRAM", "STANDALONE", "DFLASH")


class Mixture(NamedTuple):
    """The mixture-of-experts layers of the model, or of its draft layer."""

    model: Model  # with these layers' own quantization
    precisions: list[str]
    a2a: str
    runner: str
    fused: bool  # a fused shared expert is one more group of the routed experts, and makes no dense call


def mixtures(deployment: Deployment[SglangFlags], layout: Layout) -> list[Mixture]:
    """The mixture-of-experts layers of the model, and then those of its draft layer, if it runs one."""
    model, flags, experts = deployment.model, deployment.flags, deployment.model.layers.experts
    if experts is None:
        return []
    runner = "deep_gemm" if flags.runner == "auto" and layout.a2a in _FORCE_DEEP_GEMM else flags.runner
    fused = _fuses_shared_expert(deployment, layout, experts)
    own = Mixture(model, model.quantization.expert_precisions(experts), layout.a2a, runner, fused)
    if not flags.speculative or flags.speculative.upper() in _NO_DRAFT_LAYER:
        return [own]

    draft = own._replace(a2a=flags.draft_a2a or layout.a2a, runner=flags.draft_runner or runner)
    if flags.draft_quantization == "unquant":
        draft = draft._replace(model=model._replace(quantization=UNQUANTIZED), precisions=["bf16"])
    elif model.quantization.method == "modelopt_fp4":  # such checkpoints keep the draft layer in BF16
        converted = (
            model.layers.family in DEEPSEEK
            and draft.runner == "deep_gemm"
            and deployment.variables.switch("SGLANG_NVFP4_CKPT_FP8_NEXTN_MOE", False)
        )
        draft = draft._replace(
            model=model._replace(quantization=BLOCK_FP8 if converted else UNQUANTIZED),
            precisions=["fp8" if converted else "bf16"],
        )
    elif model.quantization.leaves_draft_in_bf16(experts, model.config.size("num_hidden_layers")):
        draft = draft._replace(precisions=list(dict.fromkeys([*own.precisions, "bf16"])))
    # Releases differ on whether a draft layer of another precision follows the model's choice to fuse.
    unsure = fused and draft.precisions != own.precisions
    return [own, draft, *([draft._replace(fused=False)] if unsure else [])]


def _fuses_shared_expert(deployment: Deployment[SglangFlags], layout: Layout, experts: Experts) -> bool:
    flags, layers, quantization = deployment.flags, deployment.model.layers, deployment.model.quantization
    family, runner, a2a = layers.family, flags.runner, layout.a2a
    if runner == "auto" and a2a == "none" and deployment.gpu.blackwell and family in (*DEEPSEEK, *QWEN):
        runner = "flashinfer_trtllm"
    shared = [linear for linear in layers.linears if linear.role == "shared"]
    if experts.shared_width != experts.width:
        return False
    if quantization.block and (
        not all(map(quantization.covers, shared)) or "other" in quantization.expert_precisions(experts)
    ):
        return False
    waterfill = flags.waterfill and a2a in ("deepep", "megamoe")
    if not waterfill and (flags.no_fusion or runner.startswith(_NEVER_FUSING) or a2a.startswith("flashinfer")):
        return False
    if (waterfill or flags.force_fusion) and family in (*DEEPSEEK, "deepseek_v4"):
        return family != "deepseek_v4" or layout.ep == 1 or a2a not in LOCAL
    if family == "qwen3_next":
        return a2a in LOCAL or a2a == "nixl"
    plain = layout.ep == 1 and a2a not in _DEEPEP_LIKE
    if family in ("deepseek_v3", "glm_moe_dsa"):
        return plain and experts.count == 256 and not (flags.two_batch or flags.single_batch)
    return plain and family == "glm4_moe"


def shared_expert_ranks(deployment: Deployment[SglangFlags], a2a: str) -> int:
    family = deployment.model.layers.family
    if family in QWEN:
        whole = a2a not in (*LOCAL, "mooncake", "nixl", "pplx")
    elif family == "glm4_moe":
        whole = a2a not in (*LOCAL, "deepep_v2", "megamoe", "pplx")
    else:
        whole = a2a not in LOCAL or deployment.variables.switch("SGLANG_SHARED_EXPERT_TP1", False)
    return 1 if whole else deployment.flags.tp


def add_experts(found: CallSet, deployment: Deployment[SglangFlags], layout: Layout, mixture: Mixture) -> None:
    flags, gpu, model = deployment.flags, deployment.gpu, mixture.model
    experts, quantization = model.layers.experts, model.quantization
    assert experts is not None
    if flags.tp > experts.count:
        raise InputError(f"--tp {flags.tp} is more than the model's {experts.count} experts. Choose a smaller one.")
    slots, remedy = experts.count + flags.redundant, "Change --ep, or add --ep-num-redundant-experts."
    groups = sharding.divide(slots, layout.ep, "the experts, redundant ones included", remedy) + mixture.fused
    cuts_block = quantization.block and experts.width % (layout.moe_tp * quantization.block)
    if cuts_block and mixture.runner == "deep_gemm" and gpu.blackwell:
        found.not_covered.append("experts split inside a block, which only SGLang 1.0 accepts")
        return
    remedy = "Add --ep, or choose a smaller --tp."
    width = sharding.expert_width(model, experts, layout.moe_tp, remedy, quantization.block)
    if "megamoe" in mixture.a2a:
        found.not_covered.append("the MegaMoE kernel")
        return

    for precision in _on_deep_gemm(found, mixture, width):
        for kind, max_m in _max_ms(deployment, layout, mixture, experts, groups).items():
            fitted = kind == "contiguous" and not gpu.hopper and mixture.a2a in LOCAL
            for layer, (n, k) in sharding.expert_weights(model, experts, width).items():
                # The sweep calls FP4 experts as if they were FP8.
                for called in (precision, "fp8") if precision == "fp4" else (precision,):
                    shape = Shape(sharding.grouped_kind(called, kind), n, k, groups, fitted=fitted)
                    found.add(layer, shape, max_m if called == precision else 1, True, "experts")


def _on_deep_gemm(found: CallSet, mixture: Mixture, width: int) -> list[str]:
    """The experts' precisions that go to DeepGEMM. `found` is told what becomes of the others."""
    quantization, named, planned = mixture.model.quantization, mixture.runner == "deep_gemm", []
    for precision in mixture.precisions:
        chosen = named or (mixture.runner == "auto" and mixture.a2a in _CHOOSE_DEEP_GEMM and precision != "bf16")
        if not chosen:
            found.elsewhere.append("the routed experts: they need --moe-runner-backend deep_gemm or DeepEP")
        elif precision == "bf16":
            planned.append(precision)
        elif quantization.method == "compressed-tensors":
            found.elsewhere.append("the routed experts: they are compressed-tensors")
        elif quantization.method == "fp8_per_tensor" and width % 128 == 0:
            planned.append("fp8")  # it repeats the one scale for every block
        elif precision == "other" and (named or "fp8" in quantization.method.removeprefix("w4afp8")):
            found.not_covered.append(f"the routed experts of a model that is {quantization.description}")
        elif precision == "other":
            found.elsewhere.append("the routed experts: they are not block FP8")
        elif quantization.block != 128 or (precision == "fp4" and found.gpu.hopper):
            found.not_covered.append("the routed experts: FP4 on Hopper, or 32-wide blocks")
        else:
            planned.append(precision)
    return planned


def _max_ms(
    deployment: Deployment[SglangFlags], layout: Layout, mixture: Mixture, experts: Experts, groups: int
) -> dict[str, int]:
    """The largest M of each layout of the grouped GEMM that is used."""
    flags, variables, a2a = deployment.flags, deployment.variables, mixture.a2a
    top_k, tokens, slots = experts.top_k + mixture.fused, layout.gathered, experts.count + flags.redundant
    max_ms = {"contiguous": sharding.contiguous_max_m(tokens, top_k, groups), "masked": -(-tokens * top_k // slots)}
    if a2a not in LOCAL and not a2a.startswith("flashinfer"):
        capacity = variables.number("SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK", 128)
        max_ms["masked"] = capacity * layout.ep * top_k // slots + 1
        mode = "low_latency" if a2a == "pplx" else "auto" if a2a == "deepep_v2" else flags.deepep_mode
        max_ms.pop({"normal": "masked", "low_latency": "contiguous"}.get(mode, ""), None)
    elif (chosen := variables.choice("SGLANG_DEEPGEMM_STANDARD_LAYOUT", "auto", "masked", "compact")) != "auto":
        del max_ms["masked" if chosen == "compact" else "contiguous"]
    return max_ms
