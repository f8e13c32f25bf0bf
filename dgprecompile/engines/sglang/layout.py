"""How SGLang lays a model out over its ranks, once it has filled in what the flags leave open."""

from dataclasses import dataclass, replace

from dgprecompile.core.errors import InputError
from dgprecompile.engines import sharding
from dgprecompile.engines.engine import Deployment, before
from dgprecompile.engines.sglang.flags import SglangFlags

DEEPSEEK = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa")
QWEN = ("qwen3_moe", "qwen3_next", "qwen3_5")
LOCAL = ("none", "ascend_tp", "customized")  # these do not spread the experts over all ranks
_EAGLE = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
_MOST_REQUESTS = 4096  # the most that SGLang chooses by itself


@dataclass(frozen=True)
class Layout:
    attn_tp: int
    attn_dp: int
    attn_cp: int
    whole_mlp: bool  # every rank has all of the dense MLP
    a2a: str
    ep: int
    moe_tp: int
    requests: int  # of one attention replica
    draft_tokens: int  # that a request brings to one step
    tokens: int  # of one step of one attention replica

    @property
    def gathered(self) -> int:
        """The tokens of all attention replicas, which a layer that is sharded over all ranks sees."""
        return self.tokens * self.attn_dp


def layouts(deployment: Deployment[SglangFlags]) -> list[Layout]:
    """The deployment's parallel layout, or several where releases differ and it is not known which will run."""
    version = deployment.version
    if before(version, 0, 5, 17):
        releases = [True]
    elif before(version, 0, 5, 23) or (version is None and not deployment.flags.prefill_cp):
        releases = [False, True]
    else:
        releases = [False]
    return list(dict.fromkeys(_layout(deployment, _with_prefill_cp(deployment, old)) for old in releases))


def _with_prefill_cp(deployment: Deployment[SglangFlags], old_release: bool) -> SglangFlags:
    """The flags after prefill context parallelism has overruled others, as it does for DeepSeek's families."""
    flags, family = deployment.flags, deployment.model.layers.family
    if not flags.prefill_strategy or family not in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"):
        return flags
    replicas = max(flags.attn_dp or 1, flags.dp)
    whole = replace(flags, attn_dp=replicas, attn_cp=max(1, flags.tp // replicas), dense_tp=1)
    if family == "deepseek_v4":
        return whole
    if family == "deepseek_v3" or flags.prefill_strategy == "zigzag":
        return replace(whole, a2a="deepep")
    if old_release:
        return whole
    return replace(whole, attn_cp=flags.attn_cp if flags.attn_cp > 1 else whole.attn_cp, dense_tp=flags.dense_tp)


def _draft_tokens(flags: SglangFlags) -> int:
    if not flags.speculative:
        return 1
    chain = flags.draft_top_k == 1 and "draft_steps" in flags.typed and flags.speculative.upper() in _EAGLE
    return flags.draft_steps + 1 if chain or not flags.draft_tokens else flags.draft_tokens


def _default_requests(flags: SglangFlags, family: str) -> int | None:
    """SGLang's default limit on running requests. None if it goes by free memory, or draft tokens are not known."""
    algorithm = (flags.speculative or "").upper()
    if algorithm and (flags.adaptive or not (flags.draft_tokens or algorithm in _EAGLE)):
        return None
    if family == "deepseek_v4":
        return 256
    return 48 if algorithm in (*_EAGLE, "NGRAM", "DFLASH", "DSPARK") else None


def _layout(deployment: Deployment[SglangFlags], flags: SglangFlags) -> Layout:
    model, attn_dp = deployment.model, flags.replicas
    remedy = "Make --tp a multiple of the data- and context-parallel sizes."
    attn_tp = sharding.divide(flags.tp, attn_dp * flags.attn_cp, "--tp", remedy)
    a2a = flags.all_to_all
    ep = flags.ep if a2a in LOCAL else flags.tp
    moe_tp = sharding.divide(flags.tp, ep * flags.moe_dp, "--tp", "Make --tp a multiple of --ep times --moe-dp-size.")
    if flags.dense_tp not in (None, 1, flags.tp):
        raise InputError(f"--moe-dense-tp-size is {flags.dense_tp}; SGLang takes only 1, or --tp.")
    if flags.two_batch and a2a == "none" and attn_dp == 1:
        raise InputError("SGLang refuses --enable-two-batch-overlap without --moe-a2a-backend. Add one.")
    sharding.check_pipeline(model, flags.pp)

    draft_tokens = _draft_tokens(flags)
    limit = flags.requests or _default_requests(flags, model.layers.family)
    # A captured batch is padded until every rank that shares it gets as many requests.
    shared = attn_dp > 1 or a2a != "none" or flags.dense_tp == 1
    step = (attn_tp if shared else 1) * flags.attn_cp * (2 if flags.two_batch else 1)
    requests = -(-limit // (attn_dp * step)) * step if limit else _MOST_REQUESTS
    prefill = flags.chunk_size(deployment.gpu)
    if prefill < 1:  # without chunks, a whole prompt is one batch
        context = flags.context or model.config.size("max_position_embeddings", 1, most=1 << 31)
        prefill = max(context, flags.max_prefill)
    tokens = max(prefill, requests * draft_tokens if limit else 1)
    whole_mlp = flags.dense_tp == 1 and model.layers.family in (*DEEPSEEK, "glm4_moe")
    return Layout(attn_tp, attn_dp, flags.attn_cp, whole_mlp, a2a, ep, moe_tp, requests, draft_tokens, tokens)
