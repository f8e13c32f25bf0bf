"""MSCCL++'s all-reduces as candidates. MSCCL++ is optional, and only this module imports it."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from symm_guard.candidates import Candidate, granule, run_in
from symm_guard.errors import SymmGuardError
from symm_guard.peers import Peers
from symm_guard.pool import capture_relaxed

if TYPE_CHECKING:
    from torch import Tensor

_KIB, _MIB = 1 << 10, 1 << 20
_SCRATCH_BYTES = 64 * _MIB
_FLAGS = 128
_THREADS = (256, 512, 768, 1024)


class Algorithm(NamedTuple):
    name: str
    least: int  # bytes
    most: int
    launches: list[tuple[int, int]]  # blocks and threads
    zero_copy: bool = False  # peers read and write the message where it lies
    compiled: bool = False  # from MSCCL++'s language, for one launch, whose blocks are those of each thread-block group


def algorithms_for(ranks: int, nodes: int, nvls: bool, sms: int, most: int) -> Iterator[Algorithm]:
    """The algorithms that suit a group, the simplest first. Ranks that NVLink joins count as one node."""

    def launches(*blocks: int) -> list[tuple[int, int]]:
        # Blocks wait for each other, so all must be running at once.
        return list(product(sorted({count for count in blocks if 0 < count <= sms}), _THREADS))

    peers = ranks - 1
    if nodes == 1:
        # Each rank sends all its data to every other, at twice the size, into one half of the scratch buffer.
        fits = _SCRATCH_BYTES // (4 * ranks)
        yield Algorithm("allpair_packet", 1, min(64 * _KIB, fits), launches(4, 8, 16, 28))
        yield Algorithm("packet", 1, 2 * _MIB, launches(*(count // peers * peers for count in (14, 21, 28, 42, 56))))
        if nvls:
            yield Algorithm("nvls_packet", 1, min(512 * _KIB, fits), launches(4, 8, 12, 16))
        if ranks in (4, 8, 16):
            yield Algorithm("rsag_zero_copy", 256 * _KIB + 1, most, launches(32, 48, 64, 128), zero_copy=True)
        if nvls:
            yield Algorithm("nvls_zero_copy", 256 * _KIB + 1, most, launches(4, 8, 12, 16, 32), zero_copy=True)
    elif nodes in (2, 4) and ranks > nodes:
        for blocks, threads in launches(1, 2, 4, 8):
            yield Algorithm("multi_nodes", blocks * _KIB, nodes * _MIB, [(blocks, threads)], compiled=True)


class Mscclpp:
    """A communicator of MSCCL++, for messages of up to `most` bytes. Every rank makes one.

    It raises SymmGuardError, on all ranks, if any of them cannot.
    """

    def __init__(self, peers: Peers, most: int, shared_gpu: bool) -> None:
        import torch

        def everywhere(step: Callable[[], None]) -> None:
            if problem := peers.attempt(step):
                self.close()
                raise SymmGuardError(problem)

        self._rank, self._ranks, self._most = peers.rank, peers.size, most
        self._native: dict[str, Any] = {}
        self._compiled: dict[tuple[int, int], Any] = {}
        self._executor: Any = None
        self._held: Any = None
        self._buffer: Any = None
        self._communicator: Any = None
        everywhere(self._import)
        address = peers.gather(self._address)[0]
        everywhere(partial(self._meet, address))
        everywhere(self._allocate)
        sms = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
        facts = peers.gather([self._library.__version__, bool(self._library.is_nvls_supported()), sms])
        versions, nvls, everyones_sms = zip(*facts, strict=True)
        self.version = ", ".join(sorted(set(versions)))
        # A GPU can join a multicast group only once.
        nodes, has_nvls = peers.size // self._ranks_per_node, all(nvls) and not shared_gpu
        self.algorithms = list(algorithms_for(peers.size, nodes, has_nvls, min(everyones_sms), most))

    def _import(self) -> None:
        import mscclpp

        self._library = mscclpp
        self._address = pickle.dumps(mscclpp.TcpBootstrap.create_unique_id()).hex() if self._rank == 0 else ""

    def _meet(self, address: str) -> None:
        """Connect as MSCCL++'s `CommGroup` would, but without the gloo group that it needs."""
        bootstrap = self._library.TcpBootstrap.create(self._rank, self._ranks)
        bootstrap.initialize(pickle.loads(bytes.fromhex(address)))
        self._communicator = self._library.Communicator(bootstrap)
        self._ranks_per_node = bootstrap.get_n_ranks_per_ipc_domain()

    def _allocate(self) -> None:
        import torch
        from torch.utils.dlpack import from_dlpack

        def memory(size: int) -> Tensor:  # of the kind that NVLS can use
            return from_dlpack(self._library.RawGpuBuffer(size).to_dlpack(data_type="torch.uint8"))

        self._buffer = memory(self._most)
        if self._ranks_per_node < self._ranks:
            return
        # The flags count calls, and must be equal on all ranks. The public builder gives one set to the whole process,
        # and another communicator's calls would put that out of step.
        scratch, flags = self._held = memory(_SCRATCH_BYTES), torch.ones(_FLAGS, dtype=torch.int32, device="cuda")
        torch.cuda.synchronize()
        builder = self._library._mscclpp.CppAlgorithmCollectionBuilder.get_instance()
        built = builder.build_default_algorithms(
            scratch.data_ptr(), scratch.nbytes, flags.data_ptr(), flags.nbytes, self._rank
        )
        self._native = {each.name: each for each in self._library.AlgorithmCollection(built)}

    def candidates(self) -> Iterator[Candidate]:
        step = granule(self._ranks)
        for algorithm in self.algorithms:
            sizes = range(-(-algorithm.least // step) * step, min(algorithm.most, self._most) + 1, step)
            connect = partial(self._connect, algorithm, sizes)
            for launch in algorithm.launches if sizes else ():
                name = "{}/{}x{}".format(algorithm.name, *launch)
                yield Candidate(name, partial(self._run, algorithm, launch), sizes, connect)

    def _connect(self, algorithm: Algorithm, sizes: range) -> None:
        """Make the first call, in which MSCCL++ connects the ranks and registers as much of the buffer as is used."""
        import torch

        launch = algorithm.launches[0]
        if algorithm.compiled:
            self._executor = self._executor or self._library.Executor(self._communicator)
            self._compiled[launch] = self._compile(*launch)
        self._execute(algorithm, launch, self._buffer[: sizes[-1]].view(torch.bfloat16))
        torch.cuda.synchronize()

    def _compile(self, blocks: int, threads: int) -> Any:
        from mscclpp.default_algos import allreduce_multi_nodes
        from mscclpp.language import AlgoSpec, collectives

        spec = AlgoSpec(
            name=f"symm_guard_allreduce_{blocks}x{threads}",  # the only thing by which it tells these plans apart
            collective=collectives.AllReduce(self._ranks, 1, True),
            world_size=self._ranks,
            nranks_per_node=self._ranks_per_node,
            num_threads_per_block=threads,
            protocol="LL",
            instances=1,
            in_place=True,
            auto_sync=False,
            reuse_resources=True,
            use_double_scratch_buffer=True,
        )
        return self._library.compile(allreduce_multi_nodes, spec, self._rank, thread_block_group_size=blocks)

    def _run(self, algorithm: Algorithm, launch: tuple[int, int], tensor: Tensor) -> None:
        # The other algorithms read only their own rank's tensor, so one rank may copy while the rest do not.
        if algorithm.zero_copy or tensor.data_ptr() % 16:
            run_in(self._buffer, partial(self._execute, algorithm, launch), tensor)
        else:
            self._execute(algorithm, launch, tensor)

    def _execute(self, algorithm: Algorithm, launch: tuple[int, int], tensor: Tensor) -> None:
        import torch

        kernel = self._compiled[launch] if algorithm.compiled else self._native[f"default_allreduce_{algorithm.name}"]
        with capture_relaxed() if torch.cuda.is_current_stream_capturing() else nullcontext():
            status = kernel.execute(
                comm=self._communicator,
                executor=self._executor,
                input_buffer=tensor.data_ptr(),
                output_buffer=tensor.data_ptr(),
                input_size=tensor.nbytes,
                output_size=tensor.nbytes,
                dtype=getattr(self._library.DataType, str(tensor.dtype).removeprefix("torch.")),
                op=self._library.ReduceOp.SUM,
                stream=torch.cuda.current_stream().cuda_stream,
                nblocks=launch[0],
                nthreads_per_block=launch[1],
                symmetric_memory=algorithm.zero_copy,
            )
        if int(status):
            raise SymmGuardError(f"MSCCL++ refused {tensor.nbytes} bytes of {tensor.dtype}, with status {int(status)}")

    def close(self) -> None:
        """Drop the algorithms, and then the memory and the connections that they use. No kernel may be running."""
        self._native, self._compiled = {}, {}
        self._executor = self._held = self._buffer = self._communicator = None
