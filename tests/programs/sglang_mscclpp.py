"""SGLang's own MSCCL++ communicator, under the plugin. Each public function runs under `ranks`.

`on_cpu` stands in for MSCCL++ and CUDA, with launches that move a clock. `on_gpu` uses the real ones.
"""

import dataclasses
import importlib.util
import logging
import os
import shutil
import sys
import zlib
from contextlib import contextmanager, nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

from dgprecompile.engines.sglang import mscclpp as ours
from dgprecompile.host.library import package_folder
from dgprecompile.launch.patching import patch_engine
from dgprecompile.pipeline.options import store_of_server

SGLANG = package_folder("sglang")
patch_engine("sglang")


def _communicator_class(settings):
    """Import that one file of SGLang, since the rest takes long, and needs a GPU."""
    parts = ours.MODULE.split(".")
    for depth in range(1, len(parts)):
        name = ".".join(parts[:depth])
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(SGLANG.joinpath(*parts[1:depth]))]
        package.__spec__ = importlib.util.spec_from_file_location(name, SGLANG / "__init__.py")
    idle = MagicMock(get_server_args=lambda: settings, get_exec=lambda: SimpleNamespace(comm=settings))
    idle.is_in_tc_piecewise_cuda_graph = idle.is_in_torch_compile_warmup = idle.get_pcg_capture_stream = lambda: None
    for name in (
        "compilation.compile_phase",
        "model_executor.runner_backend_utils.tc_piecewise_cuda_graph",
        "runtime_context",
        "distributed.device_communicators.custom_all_reduce_utils",
    ):
        sys.modules[f"sglang.srt.{name}"] = idle
    return importlib.import_module(ours.MODULE).PyMscclppCommunicator


def _choices(comm):
    if hasattr(comm, "best_configs"):
        return {size: [algorithm.name, *launch] for size, (algorithm, *launch) in comm.best_configs.items()}
    chosen = ((collective, *pair) for collective, each in comm._best_configs.items() for pair in each.items())
    return {f"{collective} {size}": [each.algorithm.name, *each.selected_launch()] for collective, size, each in chosen}


class _Gpu:
    def __init__(self):
        self.now, self.graphs, self.capturing, self.refusals, self.ranks_per_node = 0.0, 0, None, 0, None

    def algorithm(self, name):
        def execute(input_size, nblocks, nthreads_per_block, **_):
            if self.refusals:
                self.refusals -= 1
                return 4
            cost = 1 + zlib.crc32(f"{name} {input_size} {nblocks} {nthreads_per_block}".encode()) % 1000
            if self.capturing is not None:
                self.capturing.append(cost / 1000 * (1 + 9 * name.startswith("allreduce_multi")))
            return 0

        found = SimpleNamespace(name=name, execute=execute, reset=lambda: None)
        found.set_message_size_range = lambda *sizes: setattr(found, "message_size_range", sizes)
        return found

    def install(self, size):
        gpu = self

        class Graph(list):
            def replay(self):
                gpu.now += sum(self)

        class Event(SimpleNamespace):
            def record(self, _):
                self.time = gpu.now

            def elapsed_time(self, end):
                return end.time - self.time

            def synchronize(self):
                pass

        @contextmanager
        def capture(graph, stream):
            self.capturing, self.graphs = graph, self.graphs + 1
            yield
            self.capturing = None

        class Collective:
            def __init__(self, *_):
                self.name, self.chunk_factor = type(self).__name__.lower(), 1

        def nothing(*_, **__):
            return None

        stream = SimpleNamespace(cuda_stream=0, wait_stream=nothing, synchronize=nothing)
        vars(torch.cuda).update(CUDAGraph=Graph, Event=Event, graph=capture, stream=nullcontext, device=nullcontext)
        vars(torch.cuda).update(Stream=lambda: stream, current_stream=lambda: stream, synchronize=nothing)
        for name in ("ones", "full"):
            setattr(torch, name, partial(lambda own, *args, device=None, **kw: own(*args, **kw), getattr(torch, name)))

        fields = "name collective nranks_per_node world_size in_place instances protocol instr_fusion auto_sync "
        fields += "replication_policy reuse_resources use_double_scratch_buffer buffer_alignment num_threads_per_block"
        library = MagicMock(__version__="0.9.0", is_nvls_supported=lambda: False)
        library.DataType = SimpleNamespace(float16=0, bfloat16=1)
        library.ReduceOp = SimpleNamespace(SUM=0, NOP=1)
        library.language.AlgoSpec = dataclasses.make_dataclass(
            "Spec", [(each, object, None) for each in fields.split()]
        )
        for name in ("AllReduce", "AllGather", "ReduceScatter"):
            setattr(library.language.collectives, name, type(name, (Collective,), {}))
        library.compile = lambda _, spec, rank, **__: self.algorithm(spec.name)
        library.CommGroup = lambda **_: SimpleNamespace(
            communicator=0, nranks_per_ipc_domain=self.ranks_per_node or size
        )
        library.RawGpuBuffer = lambda _: SimpleNamespace(to_dlpack=lambda **_: torch.empty(8, dtype=torch.bfloat16))
        natives = library.AlgorithmCollectionBuilder().build_default_algorithms
        natives.side_effect = lambda **_: [self.algorithm("default_allreduce_rsag_zero_copy")]
        sys.modules.update(dict.fromkeys(["mscclpp", "mscclpp.ext", "mscclpp.default_algos"], library))


def on_cpu(place):
    gpu, settings, is_last = _Gpu(), SimpleNamespace(enable_symm_mem=False), place.rank == place.size - 1
    gpu.install(place.size)
    communicator, group = _communicator_class(settings), dist.new_group()
    root, store, seen = place.folder / f"root-{place.rank}", place.folder / "store", {}

    def start(name, **variables):
        os.environ.update({"DGPRECOMPILE_REMOTE": "", "DGPRECOMPILE_REMOTE_READ_ONLY": "", **variables})
        os.environ["DGPRECOMPILE_CACHE_ROOT"], graphs = str(root), gpu.graphs
        store_of_server.cache_clear()
        choices = _choices(communicator(group, "cpu"))
        dist.barrier()
        counts = [len(list(folder.glob("*"))) for folder in (root / "symm_guard", store / "v2" / "tables")]
        seen[name] = {"timed": gpu.graphs > graphs, "choices": choices, "here": counts[0], "in the store": counts[1]}
        dist.barrier()

    start("first", DGPRECOMPILE_REMOTE=str(store), DGPRECOMPILE_REMOTE_READ_ONLY="1")
    start("second")
    if is_last:
        shutil.rmtree(root)
    start("one rank lacks it", DGPRECOMPILE_REMOTE=str(store))
    shutil.rmtree(root)
    start("new machine", DGPRECOMPILE_REMOTE=str(store))
    gpu.refusals = int(is_last)
    start("one rank refuses a winner")
    settings.enable_symm_mem = True
    start("symmetric memory")
    if not hasattr(communicator, "_run_algo"):  # the older class counts its nodes by the GPUs
        gpu.ranks_per_node = place.size // 2
        start("two nodes")
        start("two nodes again")
        gpu.ranks_per_node = None
    ours._ARRIVAL_SECONDS = 1
    if is_last:
        communicator._tune = communicator._tune.__wrapped__
    start("one rank has no plugin")
    return seen


def on_gpu(place):
    """Few candidates, sizes and launches, since the ranks share a GPU."""
    logging.basicConfig(level=logging.INFO)
    torch.cuda.set_device(0)
    graphs, own_graph = [], torch.cuda.graph
    torch.cuda.graph = lambda *args, **kwargs: graphs.append(None) or own_graph(*args, **kwargs)
    communicator = _communicator_class(SimpleNamespace(enable_symm_mem=False))

    class Few(communicator):
        def _create_algorithms(self):
            found = {algorithm.name: algorithm for algorithm, _, _ in self._create_native_algorithms()}
            packet, rsag = found["default_allreduce_packet"], found["default_allreduce_rsag_zero_copy"]
            packet.set_message_size_range(256 << 10, 512 << 10)
            rsag.set_message_size_range(512 << 10, 1 << 20)
            self._tune(1, 1, 2, [(packet, [14, 28], [512]), (rsag, [32], [512])])

    comm = Few(dist.group.WORLD, 0)
    seen = {"timed": bool(graphs), "choices": _choices(comm), "sums": []}
    with comm.change_state(True):
        for size in (256 << 10, 1 << 20):
            tensor = torch.full((size // 2,), place.rank + 1, dtype=torch.bfloat16, device="cuda")
            taken = comm.should_mscclpp_allreduce(tensor)
            seen["sums"].append(taken and bool((comm.all_reduce(tensor) == sum(range(place.size + 1))).all()))
    dist.barrier()
    return seen
