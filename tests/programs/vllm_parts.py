"""Parts of vLLM that a whole rehearsal reaches only with certain models or flags. Usage: vllm_parts KIMI_FOLDER

Prints what each of them gives under a rehearsal's stubs.
"""

import json
import os
import sys
from unittest.mock import patch

import torch

from dgprecompile.core.stubs import Stub, returning
from dgprecompile.engines.vllm import all_reduce, stubs
from dgprecompile.rehearsal.stage import deep_ep, peers
from dgprecompile.rehearsal.stage.patching import Patches

RANKS, EXPERTS, TOP_K, TOKENS, CAPACITY, HIDDEN = 4, 16, 2, 5, 32, 2048


def kimis_limits():
    """Its limits without a tokenizer, and what becomes of another ValueError."""
    from vllm.config import ModelConfig
    from vllm.model_executor.models.kimi_k25 import KimiK25ProcessingInfo
    from vllm.multimodal import MULTIMODAL_REGISTRY

    config = ModelConfig(sys.argv[1], skip_tokenizer_init=True)
    limits = MULTIMODAL_REGISTRY.get_processing_info(config).get_supported_mm_limits()
    with patch.object(KimiK25ProcessingInfo, "get_hf_config", side_effect=ValueError("a bad config")):
        try:
            return list(limits), repr(MULTIMODAL_REGISTRY.get_processing_info(config))
        except ValueError as error:
            return list(limits), str(error)


def dispatchers():
    """vLLM's own users of each all-to-all library."""
    import nixl_ep
    from deep_ep import ElasticBuffer
    from mooncake.mooncake_ep_buffer import Buffer
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_v2, mooncake_ep
    from vllm.model_executor.layers.fused_moe.prepare_finalize.nixl_ep import NixlEPPrepareAndFinalize

    for name, user, buffer in (
        ("nixl", NixlEPPrepareAndFinalize, nixl_ep.Buffer(rank=0)),
        ("mooncake", mooncake_ep.MooncakeEPPrepareAndFinalize, Buffer.create_elastic(rank=0)),
    ):
        buffer.update_memory_buffers(num_ranks=RANKS)
        yield name, user(buffer, CAPACITY, RANKS, EXPERTS, use_fp8_dispatch=True)
    buffer = ElasticBuffer(torch.distributed.new_group(range(RANKS)), num_max_tokens_per_rank=CAPACITY)
    for name, options in (("v2", {}), ("v2 expanded", {"do_expand": True, "expert_alignment": 128})):
        yield name, deepep_v2.DeepEPV2PrepareAndFinalize(buffer, RANKS, RANKS, 0, EXPERTS, TOP_K, True, **options)


def received(dispatcher):
    """The shapes of the activations and of their scales, as the experts get them."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

    fp8 = FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
    x, weights = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16).cuda(), torch.empty(TOKENS, TOP_K).cuda()
    data, scales, *_ = dispatcher.prepare(x, weights, weights.long(), EXPERTS, None, False, fp8)
    assert data.dtype == torch.float8_e4m3fn
    return data.shape, scales.shape


def links():
    """What models read as they choose kernels: of vLLM's own all-reduce for some groups, and of the GPU's multicast."""
    from vllm.distributed.device_communicators import custom_all_reduce

    gpu, groups = torch.device("cuda:0"), {"one node": range(8), "three ranks": range(3), "two nodes": (0, 8)}
    made = {
        name: custom_all_reduce.CustomAllreduce(torch.distributed.new_group(ranks), gpu)
        for name, ranks in groups.items()
    }
    read = {
        name: [not own.disabled, own.fully_connected, bool(own.mnnvl_lamport_ag_multicast_ptr)]
        for name, own in made.items()
    }
    return {**read, "multicast": custom_all_reduce._has_local_multicast_support(gpu)}


del os.environ["LD_PRELOAD"]
no_launch = Stub("triton.runtime.jit:JITFunction.run", returning(None), "no kernel is wanted")
Patches(print).add([*stubs.for_release(True), *all_reduce.stubs(True), *peers.STUBS, no_launch])
torch.distributed.init_process_group(world_size=16, rank=0)
deep_ep.install(["--all2all-backend=deepep_v2", "nixl_ep", "mooncake_ep"])
dispatched = {name: received(dispatcher) for name, dispatcher in dispatchers()}
print(json.dumps({"kimi": kimis_limits(), "links": links(), **dispatched}))
