"""What a rehearsal changes in SGLang itself."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from dgprecompile.core.stubs import Stub, returning
from dgprecompile.engines.engine import before

_SRT = "sglang.srt"
_GRAPHS = f"{_SRT}.model_executor.runner"


def _ends_only(sizes_to_capture: Any) -> Any:
    def ends(*args: Any, **kwargs: Any) -> tuple[list[int], list[int]]:
        sizes, _ = sizes_to_capture(*args, **kwargs)
        return sorted({sizes[0], sizes[-1]}), []

    return ends


def _prefill_ends_only(capture: Any) -> Any:
    def ends(runner: Any, *args: Any, **kwargs: Any) -> Any:
        runner.capture_num_tokens = sorted({min(runner.capture_num_tokens), max(runner.capture_num_tokens)})
        return capture(runner, *args, **kwargs)

    return ends


def _with_one_warm_up(capture_one: Any) -> Any:
    def capture(backend: Any, shape: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        warm_up, capturing = cache(forward), sys.modules["torch"].cuda.is_current_stream_capturing
        return capture_one(backend, shape, lambda: forward() if capturing() else warm_up(), *args, **kwargs)

    return capture


def _at_one_m(sweep: Any) -> Any:
    return lambda *args, **kwargs: sweep(*args[:4], **{**kwargs, "m_list": [128]})


def _without_transfer(get_kv_class: Any) -> Any:
    return lambda backend, role: get_kv_class(type(backend).FAKE, role)


def _accepting_one(resolve: Any) -> Any:
    def resolved(processor: Any, result: Any, batch: Any) -> Any:
        if result.accept_lens is not None:
            result.accept_lens = result.accept_lens.clamp(min=1)
        return resolve(processor, result, batch)

    return resolved


def _with_starts(compute: Any) -> Any:
    def computed(backend: str, prefix_lengths: Any, lengths: Any, *args: Any, **kwargs: Any) -> Any:
        positions, starts = compute(backend, prefix_lengths, lengths, *args, **kwargs)
        return positions, starts.copy_(lengths.cumsum(0) - lengths)

    return computed


def _without_drafts(traverse: Any) -> Any:
    def traversed(children: Any, siblings: Any, *args: Any, **kwargs: Any) -> Any:
        return traverse(*(links.masked_fill(links == 0, -1) for links in (children, siblings)), *args, **kwargs)

    return traversed


def _declined(try_small_copy: Any) -> Any:
    """Wrap the copy so that it reports failure. It is still called, so that its kernel is asked for."""
    return lambda *args, **kwargs: try_small_copy(*args, **kwargs) and False


def _without_length_hint(prepare: Any) -> Any:
    def prepared(batch: Any, *args: Any, **kwargs: Any) -> Any:
        batch.max_seq_len_host = None
        return prepare(batch, *args, **kwargs)

    return prepared


def for_release(version: str | None, thorough: bool, live: Callable[[], bool]) -> list[Stub]:
    def only_when_live(can_run_graph: Any) -> Any:
        return lambda *args, **kwargs: live() and can_run_graph(*args, **kwargs)

    fewer = "each call is stretched over all Ms later, so the smallest and largest graphs are enough"
    eager = "a replayed graph runs no Python, and a batch that no graph fits may take other code"
    partner = "one role of a disaggregated pair has no partner here, so it takes SGLang's own stand-in for one"
    twice = "it warms each graph up twice, and the second time asks for nothing"
    accepting = "_resolve_spec_v2_tokens" if before(version, 1) else "resolve_output_ids"
    masks = "speculative.spec_utils" if before(version, 1) else "sampling.grammar_mask"
    stubs = [
        Stub(f"{_GRAPHS}.prefill_cuda_graph_runner:PrefillCudaGraphRunner.can_run_graph", only_when_live, eager),
        Stub(f"{_GRAPHS}.decode_cuda_graph_runner:DecodeCudaGraphRunner.can_run_graph", only_when_live, eager),
        Stub(f"{_GRAPHS}_backend.full_cuda_graph_backend:FullCudaGraphBackend.capture_one", _with_one_warm_up, twice),
        Stub(
            f"{_GRAPHS}_backend.breakable_cuda_graph_backend:BreakableCudaGraphBackend.capture_one",
            _with_one_warm_up,
            twice,
        ),
        Stub(
            f"{_SRT}.layers.deep_gemm_wrapper.compile_utils:_compile_deep_gemm_one_type_all",
            _at_one_m,
            "the plan adds the other Ms of SGLang's sweep",
        ),
        Stub(
            f"{_SRT}.model_executor.forward_batch_info:compute_position",
            _with_starts,
            "linear attention chooses kernels by where each prompt starts, which a kernel would have written",
        ),
        Stub(
            f"{_SRT}.{masks}:traverse_tree",
            _without_drafts,
            "a grammar walks the tree of drafts, whose links read as zero and so lead back to its root",
        ),
        Stub(f"{_SRT}.managers.tp_worker:broadcast_pyobj", lambda _: lambda own, *args, **kwargs: own, "no rank sends"),
        Stub(f"{_SRT}.disaggregation.utils:get_kv_class", _without_transfer, partner),
        Stub(
            f"{_SRT}.distributed.device_communicators.mooncake_transfer_engine:"
            "maybe_init_shared_mooncake_transfer_engine",
            returning(None),
            partner,
        ),
        Stub(f"{_SRT}.lora.lora:LoRAAdapter.initialize_weights", returning(None), "an adapter here has only a config"),
        Stub(f"{_SRT}.managers.scheduler:Scheduler.on_idle", returning(None), "its checks for leaks read the GPU"),
        Stub(
            f"{_SRT}.managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor.{accepting}",
            _accepting_one,
            "a verification always yields a token, but its kernel has not run",
        ),
    ]
    if not thorough:
        stubs += [
            Stub(f"{_GRAPHS}.base_cuda_graph_runner:get_batch_sizes_to_capture", _ends_only, fewer),
            Stub(f"{_GRAPHS}.prefill_cuda_graph_runner:PrefillCudaGraphRunner.capture", _prefill_ends_only, fewer),
        ]
    copy = "torch must make these copies, so that their values can be read back"
    if not before(version, 0, 5, 21):
        stubs.append(Stub("sglang.kernels.ops.memory.small_copy:try_small_copy", _declined, copy))
    if not before(version, 1):
        stubs += [
            # Its kernel is asked for at start-up.
            Stub("sglang.kernels.ops.memory.small_field_copy:_run_host_desc", returning(False), copy),
            Stub(
                f"{_SRT}.batch_overlap.two_batch_overlap:TboForwardBatchPreparer.prepare_raw",
                _without_length_hint,
                "outside a graph it cannot split a speculative batch that has this hint, which only Ascend reads",
            ),
        ]
    return stubs
