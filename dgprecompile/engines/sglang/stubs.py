"""What a rehearsal changes in SGLang itself."""

import dis
import sys
from functools import cache
from types import CodeType, FrameType
from typing import Any

from dgprecompile.core.stubs import Stub, returning

_SRT = "sglang.srt"
_GRAPHS = f"{_SRT}.model_executor.runner"


@cache
def _next_step(code: CodeType, offset: int) -> str:
    return next(step for step in dis.get_instructions(code) if step.offset > offset).opname


def _drops_result(caller: FrameType) -> bool:
    """Whether the result of the call that this frame is making is thrown away, here or by whoever it is returned to."""
    while (step := _next_step(caller.f_code, caller.f_lasti)) == "RETURN_VALUE" and caller.f_back:
        caller = caller.f_back
    return step == "POP_TOP"


def _compiled_when_read(load_jit: Any) -> Any:
    """Most of SGLang's own kernels only write into tensors. A module is compiled once a caller wants an answer."""

    class Module:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._load = cache(lambda: print(f"dgprecompile: compiling {args}") or load_jit(*args, **kwargs))

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)

            def call(*args: Any) -> Any:
                return None if _drops_result(sys._getframe(1)) else getattr(self._load(), name)(*args)

            return call

    return Module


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


def _at_one_m(sweep: Any) -> Any:
    return lambda *args, **kwargs: sweep(*args[:4], **{**kwargs, "m_list": [128]})


def _without_transfer(get_kv_class: Any) -> Any:
    return lambda backend, role: get_kv_class(type(backend).FAKE, role)


def _accepting_one(resolve: Any) -> Any:
    def resolved(processor: Any, result: Any, batch: Any) -> Any:
        result.accept_lens = result.accept_lens.clamp(min=1)
        return resolve(processor, result, batch)

    return resolved


def for_release(recent: bool) -> list[Stub]:
    fewer = "each call is stretched over all Ms later, so the smallest and largest graphs are enough"
    eager = "a replayed graph runs no Python, and a batch that no graph fits may take other code"
    partner = "one role of a disaggregated pair has no partner here, so it takes SGLang's own stand-in for one"
    loader = "sglang.kernels.jit.utils.compile.loader" if recent else "sglang.jit_kernel.utils.compile"
    stubs = [
        Stub(f"{loader}:load_jit", _compiled_when_read, "each module takes ten seconds to compile"),
        Stub(f"{_GRAPHS}.base_cuda_graph_runner:get_batch_sizes_to_capture", _ends_only, fewer),
        Stub(f"{_GRAPHS}.prefill_cuda_graph_runner:PrefillCudaGraphRunner.capture", _prefill_ends_only, fewer),
        Stub(f"{_GRAPHS}.prefill_cuda_graph_runner:PrefillCudaGraphRunner.can_run_graph", returning(False), eager),
        Stub(f"{_GRAPHS}.decode_cuda_graph_runner:DecodeCudaGraphRunner.can_run_graph", returning(False), eager),
        Stub(
            f"{_SRT}.layers.deep_gemm_wrapper.compile_utils:_compile_deep_gemm_one_type_all",
            _at_one_m,
            "the plan adds the other Ms of SGLang's sweep",
        ),
        Stub(f"{_SRT}.disaggregation.utils:get_kv_class", _without_transfer, partner),
        Stub(
            f"{_SRT}.distributed.device_communicators.mooncake_transfer_engine:"
            "maybe_init_shared_mooncake_transfer_engine",
            returning(None),
            partner,
        ),
        Stub(f"{_SRT}.managers.scheduler:Scheduler.on_idle", returning(None), "its checks for leaks read the GPU"),
        Stub(
            f"{_SRT}.managers.scheduler_components.batch_result_processor:"
            "SchedulerBatchResultProcessor._resolve_spec_v2_tokens",
            _accepting_one,
            "a verification always yields a token, but its kernel has not run",
        ),
        Stub(
            f"{_SRT}.layers.flashinfer_comm_fusion:ensure_workspace_initialized",
            returning(False),
            "this all-reduce maps the memory of other GPUs; SGLang falls back to a plain one",
        ),
    ]
    if recent:
        copy = "torch must make these copies, so that their values can be read back"
        probe = "it would compile a module to ask the dry device, which can only guess"
        stubs.append(Stub("sglang.kernels.ops.memory.small_copy:try_small_copy", returning(False), copy))
        stubs.append(Stub("sglang.kernels.jit.utils.occupancy:get_max_active_clusters", returning(8), probe))
    return stubs
