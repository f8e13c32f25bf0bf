"""What a rehearsal changes in vLLM itself."""

import os
import sys
import traceback
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from dgprecompile.core.stubs import Nothing, Stub, returning
from dgprecompile.engines.rank import on_one_node
from dgprecompile.models.vision import MOST_IMAGE_TOKENS


def _as_every_replica(dist: Any) -> Any:
    """Fake the all-reduce of a table with a column for each replica, as if all had filled in the same values."""
    return SimpleNamespace(all_reduce=lambda table, group: table.copy_(table.sum(-1, keepdim=True).expand_as(table)))


def _without_mlopart(original: Any) -> Any:
    return lambda part, uuid: part.__dict__.update(device_uuid=uuid, available=False)


class _WithUntouchedZeros:
    """torch for one module. Its `zeros` does not write to a large host tensor, whose fresh pages cost nothing."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)

    def zeros(self, *size: Any, **options: Any) -> Any:
        on_host = str(options.get("device")) == "cpu"
        large = on_host and self.empty(*size, dtype=options.get("dtype"), device="meta").nbytes >= 64 << 20
        return (self.empty if large else self._torch.zeros)(*size, **options)


def _with_usual_scales(process: Any) -> Any:
    def processed(method: Any, layer: Any) -> None:
        for name in {"k_scale", "v_scale"} & dict(layer.named_parameters(recurse=False)).keys():
            setattr(layer, name, sys.modules["torch"].nn.Parameter(layer.k_scale.new_ones((), device="cpu"), False))
        process(method, layer)

    return processed


def _without_nvlink(manager: Any) -> Any:
    def dispatch(x: Any, ids: Any, weights: Any, hidden_states_scale: Any, runtime_max_tokens_per_rank: int) -> Any:
        """Fake a dispatch, with empty tensors that have a slot for every rank's tokens."""
        rows = manager.world_size * runtime_max_tokens_per_rank
        sent = {
            "hidden_states": x,
            "hidden_states_scale": hidden_states_scale,
            "topk_ids": ids,
            "topk_weights": weights,
        }
        return SimpleNamespace(**{name: t if t is None else t.new_empty(rows, t.shape[-1]) for name, t in sent.items()})

    unfit = SimpleNamespace(shape=())
    return SimpleNamespace(dispatch=dispatch, combine=Nothing(), get_combine_input_buffer=lambda dtype: unfit)


def _without_prompt_logprobs(update: Any) -> Any:
    def updated(scheduler: Any, scheduled: Any, output: Any) -> Any:
        return update(scheduler, scheduled, replace(output, prompt_logprobs_dict={}))

    return updated


def _only_its_limits(create: Any) -> Any:
    return lambda registry, model_config, **_: SimpleNamespace(info=registry.get_processing_info(model_config))


def _without_a_tokenizer(create: Any) -> Any:
    def created(registry: Any, model_config: Any, tokenizer: Any = None) -> Any:
        try:
            return create(registry, model_config, tokenizer)
        except ValueError as error:
            if traceback.extract_tb(error.__traceback__)[-1].name != "get_tokenizer":
                raise
            # Kimi's asks for one as it is made. Its limits need only what the base class sets up.
            info = object.__new__(registry._get_model_cls(model_config)._processor_factory.info)
            info.ctx = registry._create_processing_ctx(model_config, tokenizer)
            return info

    return created


def for_release(recent: bool) -> list[Stub]:
    stubs = [
        *(
            Stub(f"vllm.v1.worker.{name}:torch", _WithUntouchedZeros, "it zeroes gigabytes for the requests' tokens")
            for name in ("gpu.buffer_utils", *["gpu_input_batch"] * (not recent))
        ),
        Stub(
            "vllm.distributed.parallel_state:in_the_same_node_as",
            lambda _: on_one_node,
            "it asks the other ranks, through shared memory",
        ),
        Stub(
            "vllm.distributed.device_communicators.shm_broadcast:MessageQueue.create_from_process_group",
            returning(None),
            "the queue waits for its readers",
        ),
        Stub(
            "vllm.model_executor.models.registry:_run_in_subprocess",
            lambda _: lambda inspect: inspect(),
            "it would import all of vLLM again, in another process",
        ),
        Stub(
            "vllm.model_executor.layers.quantization.kv_cache:BaseKVCacheMethod.process_weights_after_loading",
            _with_usual_scales,
            "it refuses the scales of an FP8 KV cache if they read as zero",
        ),
        Stub(
            "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
            _without_prompt_logprobs,
            "it expects a sampled token with a prompt's log-probabilities, and their count reads as zero",
        ),
        Stub(
            "vllm.multimodal.encoder_budget:get_mm_max_toks_per_item",
            lambda _: lambda *args, mm_counts, **kwargs: dict.fromkeys(mm_counts, MOST_IMAGE_TOKENS),
            "it asks the model's processor, whose files are not at hand",
        ),
        Stub(
            "vllm.multimodal.registry:MultiModalRegistry.create_processor", _only_its_limits, "it needs those files too"
        ),
        Stub(
            "vllm.multimodal.registry:MultiModalRegistry._create_processing_info",
            _without_a_tokenizer,
            "some models ask their tokenizer there",
        ),
        Stub(
            "vllm.utils.flashinfer:has_nvidia_artifactory",
            returning(True),
            "it asks the network, and a server that has none chooses attention kernels that FP8 cannot use",
        ),
        Stub(
            "vllm.distributed.eplb.eplb_state:EplbState.start_async_loop",
            returning(None),
            "it would start a process that moves experts between the ranks",
        ),
    ]
    peers = "the other replicas are taken to have this one's batch"
    if not recent:
        return [
            *stubs,
            *(Stub(f"vllm.v1.worker{part}.dp_utils:dist", _as_every_replica, peers) for part in ("", ".gpu")),
        ]
    daemon = "MegaMoE would start a helper process and a daemon"
    nvlink = "vllm.distributed.device_communicators.all2all:FlashInferNVLinkOneSidedManager"
    if os.environ["DGPRECOMPILE_DRY_ARM_HOST"] == "1":
        rack, host = os.environ["DGPRECOMPILE_DRY_MAJOR"] == "10", "vLLM tells a rack from a board by this host's CPU"
        stubs += [
            Stub("vllm.config.parallel:_is_gb200_gb300_or_vr200", returning(rack), host),
            Stub("vllm.config.parallel:_is_hgx_b200_or_b300", returning(False), host),
        ]
    return [
        *stubs,
        Stub(f"{nvlink}.initialize", returning(None), "it maps the memory of other GPUs"),
        Stub(f"{nvlink}.get_communication", lambda _: _without_nvlink, "it needs the other GPUs"),
        Stub("vllm.v1.worker.dp_utils:should_skip_dp_coordination", returning(True), peers),
        Stub("vllm.third_party.deep_gemm.utils.mlopart:MLOPart.__init__", _without_mlopart, daemon),
        Stub("vllm.third_party.deep_gemm.utils.mlopart:MLOPart.close", returning(None), daemon),
    ]
