"""Rehearses vLLM: runs its own `EngineCore`, with its scheduler, worker and model, as one rank."""

import importlib
import os
import re
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

from dgprecompile.core.stubs import Stub
from dgprecompile.engines.engine import before
from dgprecompile.engines.rank import Batch, Limits, Rerun, Served, most_patches
from dgprecompile.engines.vllm import all_reduce, compiling, keeping, stubs
from dgprecompile.engines.vllm.flags import VllmFlags
from dgprecompile.engines.vllm.plugin import flags_of
from dgprecompile.engines.vllm.requests import Requests, image_modality
from dgprecompile.engines.vllm.settings import TABLE
from dgprecompile.host.library import engine_version
from dgprecompile.jits.inductor import untimed
from dgprecompile.jits.inductor.functions import in_one_graph
from dgprecompile.jits.protocol import TORCH_COMPILE, Builds

SAME_WHEN_LIVE = ("tp", "dp", "pcp", "expert_parallel", "a2a", "moe_backend", "dual_batch", "tokens", "requests")

_BYTES_TO_COMPILE = 2 << 30


def _uncompiled(model: Any, **options: Any) -> None:
    """Have a model run as it is written, as if that were the graph that vLLM had loaded for it."""
    model.aot_compiled_fn = in_one_graph


class Rank:
    reads_values = False

    def __init__(self) -> None:
        self._recent = not before(engine_version("vllm"), 0, 27)
        self._names = count()

    def stubs(self, builds: Builds, thorough: bool) -> list[Stub]:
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
        from vllm.config import CUDAGraphMode

        self._words, self._served, self._tower = words, served, served.tower
        # One process holds every stage's layers. Nothing that vLLM gives DeepGEMM depends on the stage.
        self._stages = self._parser.parse_args(list(words)).pipeline_parallel_size
        self._config = config = self._resolved(pipeline_parallel_size=1)
        # Only now, since --enforce-eager would also turn off warm-ups that call DeepGEMM.
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        self._flags = flags_of(config)

    def _resolved(self, **changes: Any) -> Any:
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext

        given, draft = self._parser.parse_args(list(self._words)), self._served.draft
        vars(given).update(TABLE.arguments, model=self._served.model, **changes)
        given.language_model_only |= self._tower is None
        if draft and getattr(given, "spec_model", None):
            given.spec_model = draft
        elif draft:
            given.speculative_config = {**given.speculative_config, "model": draft, "revision": None}
        # The context decides the default sizes of a step.
        return AsyncEngineArgs.from_cli_args(given).create_engine_config(UsageContext.OPENAI_API_SERVER)

    def ask_ahead(self) -> None:
        """Do nothing: which of its long builds vLLM needs depends on the backends that the model's layers choose."""

    def compile_model(self, builds: Builds) -> None:
        from vllm.config import CompilationMode
        from vllm.transformers_utils.config import _CONFIG_REGISTRY

        config, parallel = self._config, self._config.parallel_config
        if config.compilation_config.mode in (CompilationMode.NONE, CompilationMode.STOCK_TORCH_COMPILE):
            return
        why = keeping.why_not_kept(config)
        if self._served.has_own_config and config.model_config.hf_config.model_type not in _CONFIG_REGISTRY:
            why = "its key holds the config as the model's own code reads it. Drop --trust-remote-code, if you can."
        if left := builds.graphs.withheld or (why and f"the model, since {why}"):
            builds.leave(TORCH_COMPILE, left)
            return
        for rank in range(parallel.world_size * self._stages * parallel.data_parallel_size):
            start = partial(self._start_to_compile, rank, rank % builds.graphs.devices)
            work = partial(untimed.build, builds, "the model", partial(compiling.Models(builds).compile, start))
            builds.now(TORCH_COMPILE, f"the model, as rank {rank}", work, memory=_BYTES_TO_COMPILE)

    def _start_to_compile(self, rank: int, device: int) -> None:
        self._config = self._resolved()
        self._start_core(rank, device, to_compile=True)

    def _start_core(self, rank: int, device: int, to_compile: bool) -> None:
        from vllm.v1.engine.core import EngineCore

        config, parallel = self._config, self._config.parallel_config
        if not config.model_config.is_moe:  # its replicas know nothing of each other
            parallel.data_parallel_size = parallel.data_parallel_size_local = 1
        parallel.data_parallel_rank, within = divmod(rank, parallel.world_size)
        parallel.data_parallel_index, parallel.data_parallel_rank_local = parallel.data_parallel_rank, 0
        self._core = EngineCore(config, self._executor(within, device, to_compile), False)

    def start(self, rank: int) -> Limits:
        from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

        config, parallel = self._config, self._config.parallel_config
        os.environ["DGPRECOMPILE_DRY_STAGES"] = str(self._stages)
        os.environ.pop("VLLM_PP_LAYER_PARTITION", None)
        TorchCompileWithNoGuardsWrapper.__init__ = _uncompiled
        self._start_core(rank, 0, to_compile=False)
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

    def _executor(self, rank: int, device: int, to_compile: bool) -> type:
        from vllm.v1.executor.uniproc_executor import UniProcExecutor

        ranks = self._config.parallel_config.world_size

        class OneRank(UniProcExecutor):  # type: ignore[misc]
            def _distributed_args(self) -> tuple[str, int, int]:
                return "tcp://127.0.0.1:1", rank, device

            def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
                """Call this rank's worker, and repeat its answer for the other ranks where vLLM wants one from each."""
                answers = super().collective_rpc(method, *args, **kwargs)
                if method == "determine_available_memory" and to_compile:
                    raise compiling.Compiled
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

    def reruns(self, thorough: bool) -> list[Rerun]:
        """A run as the last rank, if the ranks do not divide the experts and it so holds fewer.

        The other JITs always need one: the first rank's share of a tensor is aligned, and a later one's need not be.
        """
        model, parallel = self._config.model_config, self._config.parallel_config
        ranks = parallel.world_size * parallel.data_parallel_size
        experts = model.get_num_experts() + parallel.eplb_config.num_redundant_experts
        differs = thorough or (parallel.enable_expert_parallel and experts % ranks)
        return [Rerun(ranks - 1)] if differs and ranks > 1 else []
