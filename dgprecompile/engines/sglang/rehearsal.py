"""Rehearses SGLang: runs its own `Scheduler`, with its workers, graph capture and event loop, as one rank."""

import argparse
import importlib
import os
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import MISSING, fields
from functools import partial
from typing import Any

from dgprecompile.core.stubs import Stub
from dgprecompile.engines.engine import before
from dgprecompile.engines.rank import Batch, Limits, Rerun, Served, most_patches
from dgprecompile.engines.sglang import all_reduce, stubs
from dgprecompile.engines.sglang.environment import EarlyReads
from dgprecompile.engines.sglang.flags import SglangFlags
from dgprecompile.engines.sglang.plugin import flags_of
from dgprecompile.engines.sglang.requests import adapter_folders, request_for
from dgprecompile.engines.sglang.settings import TABLE
from dgprecompile.host.library import engine_version
from dgprecompile.jits.protocol import Builds
from dgprecompile.models.source import load_config

SAME_WHEN_LIVE = ("tp", "dp", "ep", "attn_dp", "attn_cp", "a2a", "runner", "speculative", "chunk", "requests")

# The most that SGLang chooses by itself. It takes fewer where memory is short, which the dry device only estimates.
_MOST_REQUESTS = 4096

_LAYOUT = "SGLANG_DEEPGEMM_STANDARD_LAYOUT"
_RECEIVES = "logits_with_pp_recv"


class _IdleError(Exception):
    """Leaves the event loop, which has no other way out in some modes."""


class Rank:
    reads_values = True

    def __init__(self) -> None:
        self._recent = not before(engine_version("sglang"), 0, 5, 21)
        self._live = False

    def stubs(self, builds: Builds, thorough: bool) -> list[Stub]:
        os.environ.update(TABLE.variables, SGLANG_NCCL_SO_PATH=os.environ["DGPRECOMPILE_DRY_NCCL"])
        os.environ["SGLANG_DG_CACHE_DIR"] = os.environ["DG_JIT_CACHE_DIR"]
        self._thorough = thorough
        own = stubs.for_release(engine_version("sglang"), thorough, lambda: self._live)
        return [*own, *all_reduce.stubs(builds, thorough)]

    def import_engine(self, words: Sequence[str]) -> None:
        self._reads = EarlyReads()
        self._arguments = importlib.import_module("sglang.srt.server_args")

    def resolve(self, words: Sequence[str], served: Served) -> Rerun | None:
        server_args, self._model, self._tower = self._arguments.ServerArgs, served.model, served.tower
        own, earlier = server_args.from_cli_args, dict(os.environ)

        def from_cli_args(given: argparse.Namespace) -> Any:
            vars(given).update(TABLE.arguments, model_path=served.model, speculative_draft_model_path=served.draft)
            given.lora_paths = adapter_folders(served, given)
            given.disable_custom_all_reduce |= not self._thorough  # its modules are no concern of DeepGEMM's
            # One process holds every stage's layers.
            self._stages, given.pp_size = given.pp_size, 1
            given.nnodes = max(1, given.nnodes // self._stages)
            given.dist_init_addr = "127.0.0.1:1" if given.nnodes > 1 else None
            return own(given)

        server_args.from_cli_args = from_cli_args
        self._args = args = self._arguments.prepare_server_args([*words, "--model-path", served.model])
        if self._recent:
            args.resolve_once()
        args.check_server_args()
        self._values = dict(args.resolved_dict() if self._recent else vars(args))
        self._reads.stop()
        changed = {
            name: value
            for name, value in os.environ.items()
            if TABLE.may_change_kernels(name) and earlier.get(name) != value
        }
        if stale := self._reads.stale(changed):
            print(f"dgprecompile: {', '.join(stale)} may have been read before SGLang's flags set it")
        return Rerun(variables=changed) if stale else None

    def ask_ahead(self) -> None:
        # SGLang's RMS norm is FlashInfer's. Without CuTe DSL that is one CUDA module, often the longest build of all.
        norm = getattr(sys.modules.get("sgl_kernel.elementwise"), "_flashinfer_norm", None)
        if getattr(norm, "_USE_CUDA_NORM", False) and load_config(self._model).get("rms_norm_eps"):
            norm.get_norm_module()  # type: ignore[union-attr]

    def compile_model(self, builds: Builds) -> None:
        """Do nothing: SGLang gives torch.compile only functions, even under --enable-torch-compile."""

    def start(self, rank: int) -> Limits:
        from sglang.srt.managers import scheduler as module
        from sglang.srt.plugins import load_plugins

        load_plugins()
        flags, values = self.flags(), self._values
        os.environ["DGPRECOMPILE_DRY_STAGES"] = str(self._stages)
        replica = rank * flags.replicas // flags.tp if max(flags.dp, flags.replicas) > 1 else None
        if self._recent:
            module.publish(self._args, role="scheduler", ranks=module.SpawnRanks(rank, dp_rank=replica, gpu_id=0))
            self._scheduler = module.Scheduler(self._args, self._ports())
        else:
            from sglang.srt.entrypoints.engine import _compute_parallelism_ranks

            context, moe_replica, experts = _compute_parallelism_ranks(self._args, rank)
            places = 0, rank, experts, 0, context, moe_replica, replica
            self._scheduler = module.Scheduler(self._args, self._ports(), *places)
        model, chunk = self._scheduler.model_config, values["chunked_prefill_size"] or -1
        asked = values["max_running_requests"]
        requests = -(-asked // flags.replicas) if asked else max(_MOST_REQUESTS, self._scheduler.max_running_requests)
        drafts = values["speculative_num_draft_tokens"] or 1
        prefill = chunk if chunk > 0 else max(model.context_len, values["max_prefill_tokens"])
        return Limits(
            tokens=max(prefill, requests * drafts if asked else 0),
            replicas=flags.replicas,
            requests=requests,
            draft_tokens=drafts,
            top_k=getattr(model.hf_text_config, "num_experts_per_tok", None) or 0,
            prefix=self._prefix(),
            latent=getattr(model.hf_text_config, "kv_lora_rank", None) or 0,
            longest_prompt=self._scheduler.max_req_input_len,
            sweeps=True,
            grammars=values["grammar_backend"] != "none",
            adapters=bool(values["enable_lora"] and values["lora_paths"]),
            patches=most_patches(self._tower, prefill) if self._tower and self._takes_images() else 0,
        )

    def _takes_images(self) -> bool:
        elsewhere = self._values["disaggregation_mode"] == "decode" or self._values.get("language_only")
        return bool(self._scheduler.model_config.is_multimodal and not elsewhere)

    def _ports(self) -> Any:
        """SGLang's `PortArgs`, with socket files of our own where it would derive ports from the server's."""
        wanted = [field.name for field in fields(self._arguments.PortArgs) if field.default is MISSING]
        sockets = {name: f"ipc://{tempfile.gettempdir()}/{index}" for index, name in enumerate(wanted)}
        unused = {name: None for name in wanted if not name.endswith("_ipc_name") or "worker" in name}
        return self._arguments.PortArgs(**{**sockets, **unused, "nccl_port": 1})

    def _prefix(self) -> int:
        from sglang.srt.environ import envs

        latent = self._scheduler.model_config.attention_arch.name == "MLA"
        return int(envs.SGLANG_MAX_KV_CHUNK_CAPACITY.get()) if latent else 0

    def flags(self) -> SglangFlags:
        return flags_of(self._values)

    def serve(self, batch: Batch) -> None:
        self._live = batch.live
        self._serve(batch)
        # SGLang picks the experts' layout by the free memory, which the dry device only estimates.
        flags = self.flags()
        if "deep_gemm" in (flags.runner, flags.draft_runner) and os.environ.get(_LAYOUT, "auto").lower() == "auto":
            for os.environ[_LAYOUT] in ("masked", "compact"):
                self._serve(batch)
            del os.environ[_LAYOUT]
        # On every stage but the last, the indexer leaves an SM free for receiving.
        if self._stages > 1:
            model = self._scheduler.tp_worker.model_runner.model
            indexers = [module for module in model.modules() if hasattr(module, _RECEIVES)]
            for receives in (True, False) if indexers else ():
                for indexer in indexers:
                    setattr(indexer, _RECEIVES, receives)
                self._serve(batch)

    def _serve(self, batch: Batch) -> None:
        scheduler, steps = self._scheduler, range(max(prompt.arrives for prompt in batch.prompts), -1, -1)
        request = partial(
            request_for, scheduler, tower=self._tower, disaggregated=self._values["disaggregation_mode"] != "null"
        )
        waiting = [[request(prompt) for prompt in batch.prompts if prompt.arrives == step] for step in steps]

        def receive(*args: Any, **kwargs: Any) -> list[Any]:
            if not waiting and scheduler.is_fully_idle():
                raise _IdleError
            return waiting.pop() if waiting else []

        type(scheduler.request_receiver).recv_requests = receive
        try:
            scheduler.run_event_loop()
        except _IdleError:
            return

    def drop_requests(self) -> None:
        scheduler = self._scheduler
        scheduler.init_running_status()
        scheduler.chunked_req, scheduler.result_queue = None, deque()
        scheduler.grammar_manager.grammar_queue.clear()
        scheduler.flush_cache()

    def reruns(self, thorough: bool) -> list[Rerun]:
        """A run as the last rank, for the other JITs. DeepGEMM's calls are alike on all ranks."""
        last = self.flags().tp - 1
        return [Rerun(last)] if thorough and last else []
