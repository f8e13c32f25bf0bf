"""Rehearses vLLM: runs its own `EngineCore`, with its scheduler, worker and model, as one rank."""

import importlib
import os
import re
from collections.abc import Sequence
from itertools import count
from typing import Any

from dgprecompile.core.stubs import Stub
from dgprecompile.engines.engine import before
from dgprecompile.engines.rank import Batch, Limits, Rerun, Served, most_patches
from dgprecompile.engines.vllm import all_reduce, stubs
from dgprecompile.engines.vllm.flags import VllmFlags
from dgprecompile.engines.vllm.plugin import flags_of
from dgprecompile.engines.vllm.requests import Requests, image_modality
from dgprecompile.engines.vllm.settings import TABLE
from dgprecompile.host.library import engine_version

SAME_WHEN_LIVE = ("tp", "dp", "pcp", "expert_parallel", "a2a", "moe_backend", "dual_batch", "tokens", "requests")


class Rank:
    reads_values = False

    def __init__(self) -> None:
        self._recent = not before(engine_version("vllm"), 0, 27)
        self._names = count()

    def stubs(self, thorough: bool) -> list[Stub]:
        os.environ.update(TABLE.variables, VLLM_NCCL_SO_PATH=os.environ["DGPRECOMPILE_DRY_NCCL"])
        return [*stubs.for_release(self._recent), *all_reduce.stubs(self._recent)]

    def import_engine(self, words: Sequence[str]) -> None:
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        self._parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm serve"))
        names = {re.split("[=.]", word)[0].replace("_", "-") for word in words if re.match("--?[a-z]", word)}
        if names - self._parser._option_string_actions.keys():  # the HTTP server's own flags take seconds to import
            home = importlib.import_module(f"vllm.entrypoints.{'common' if self._recent else 'openai'}.cli_args")
            self._parser = home.make_arg_parser(FlexibleArgumentParser(prog="vllm serve"))

    def resolve(self, words: Sequence[str], served: Served) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext

        given = self._parser.parse_args(list(words))
        # One process holds every stage's layers. Nothing that vLLM gives DeepGEMM depends on the stage.
        os.environ["DGPRECOMPILE_DRY_STAGES"] = str(given.pipeline_parallel_size)
        vars(given).update(TABLE.arguments, model=served.model, pipeline_parallel_size=1)
        self._tower, draft = served.tower, served.draft
        given.language_model_only |= served.tower is None
        if draft and getattr(given, "spec_model", None):
            given.spec_model = draft
        elif draft:
            given.speculative_config = {**given.speculative_config, "model": draft, "revision": None}
        # The context decides the default sizes of a step.
        config = AsyncEngineArgs.from_cli_args(given).create_engine_config(UsageContext.OPENAI_API_SERVER)
        # Only now, since --enforce-eager would also turn off warm-ups that call DeepGEMM.
        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        self._config, self._flags = config, flags_of(config)

    def start(self, rank: int) -> Limits:
        from vllm.v1.engine.core import EngineCore

        config, parallel = self._config, self._config.parallel_config
        if not config.model_config.is_moe:  # its replicas know nothing of each other
            parallel.data_parallel_size = parallel.data_parallel_size_local = 1
        parallel.data_parallel_rank, within = divmod(rank, parallel.world_size)
        parallel.data_parallel_index, parallel.data_parallel_rank_local = parallel.data_parallel_rank, 0
        self._core = EngineCore(config, self._executor(within), False)
        all_reduce.ask_as_compiled(config)
        self._requests, tower = Requests(self._core, self._tower), self._tower
        scheduler, speculation = config.scheduler_config, config.speculative_config
        return Limits(
            tokens=scheduler.max_num_batched_tokens,
            replicas=parallel.data_parallel_size * parallel.prefill_context_parallel_size,
            requests=scheduler.max_num_seqs,
            draft_tokens=1 + (speculation.num_speculative_tokens if speculation else 0),
            top_k=getattr(config.model_config.hf_text_config, "num_experts_per_tok", None) or 0,
            prefix=self._prefix(),
            latent=getattr(config.model_config.hf_text_config, "kv_lora_rank", None) or 0,
            longest_prompt=config.model_config.max_model_len,
            grammars=True,
            adapters=config.lora_config is not None,
            patches=most_patches(tower, scheduler.max_num_batched_tokens)
            if tower and image_modality(config.model_config)
            else 0,
        )

    def _executor(self, rank: int) -> type:
        from vllm.v1.executor.uniproc_executor import UniProcExecutor

        ranks = self._config.parallel_config.world_size

        class OneRank(UniProcExecutor):  # type: ignore[misc]
            def _distributed_args(self) -> tuple[str, int, int]:
                return "tcp://127.0.0.1:1", rank, 0

            def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
                """Call this rank's worker, and repeat its answer for the other ranks where vLLM wants one from each."""
                answers = super().collective_rpc(method, *args, **kwargs)
                # The dry device only estimates what is free, and it holds the weights of every stage.
                if method == "determine_available_memory" and not self.vllm_config.cache_config.kv_cache_memory_bytes:
                    answers = [self.driver_worker.worker.requested_memory]
                for_each = ("get_kv_cache_layer_configs", "get_kv_cache_spec", "determine_available_memory")
                return answers * ranks if method in for_each else answers

        return OneRank

    def _prefix(self) -> int:
        if not self._config.model_config.use_mla:
            return 0
        from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

        return int(MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(self._config))

    def flags(self) -> VllmFlags:
        return self._flags

    def hidden_from_jits(self) -> list[tuple[str, str]]:
        hidden = []
        if not self._config.model_config.enforce_eager:
            hidden.append(("torch_compile", "the model, since Inductor times its kernels on the GPU"))
        return hidden

    def serve(self, batch: Batch) -> None:
        core, prompts = self._core, {str(next(self._names)): prompt for prompt in batch.prompts}
        # No token is really sampled, so a request may never end by itself.
        tokens = sum(len(p.with_image(self._tower) if self._tower and p.image else p.tokens) for p in batch.prompts)
        prefills = -(-tokens // self._config.scheduler_config.max_num_batched_tokens)
        last_steps = {name: prompt.arrives + prefills + prompt.new_tokens + 1 for name, prompt in prompts.items()}
        for step in range(max(last_steps.values()) + 1):
            for name in (name for name in prompts if prompts[name].arrives == step):
                core.add_request(self._requests.make(name, prompts[name]))
            if core.scheduler.has_requests() or core.batch_queue:
                core.post_step(core.step_fn()[1])
            core.abort_requests([name for name in prompts if last_steps[name] == step])

    def drop_requests(self) -> None:
        core = self._core
        core.abort_requests(list(core.scheduler.requests))
        if core.batch_queue:
            core.batch_queue.clear()
        core.model_executor.driver_worker.worker.model_runner.execute_model_state = None

    def reruns(self) -> list[Rerun]:
        """A run as the last rank, if the ranks do not divide the experts and it so holds fewer."""
        model, parallel = self._config.model_config, self._config.parallel_config
        ranks = parallel.world_size * parallel.data_parallel_size
        experts = model.get_num_experts() + parallel.eplb_config.num_redundant_experts
        return [Rerun(ranks - 1)] if parallel.enable_expert_parallel and experts % ranks else []
