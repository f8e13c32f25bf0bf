"""The tuned all-reduce. Each public function runs under `ranks`."""

import ctypes
import json
import os
import signal
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist

from symm_guard import SymmGuardError, TunedAllReduce, run_once_per_node, tuner
from symm_guard.candidates import Candidate, plain, run_in

SIZES = (1024, 4096, 65536)
CLOCK = SimpleNamespace(now=0.0, readings=0)


def _read_clock():
    CLOCK.readings += 1
    return CLOCK.now


def _costing(name, microseconds, after=lambda tensor: None, **more):
    """gloo's all-reduce, as a candidate that takes as long as it is told to."""

    def run(tensor):
        dist.all_reduce(tensor)
        CLOCK.now += microseconds(tensor.nbytes) / 1e6
        after(tensor)

    return Candidate(name, run, **more)


def _with(*candidates, **options):
    class Planted(TunedAllReduce):
        def _candidates(self, *_):
            return [_costing("plain", lambda size: 100), *candidates]

    tuner.time = SimpleNamespace(perf_counter=_read_clock)
    return Planted(**{"sizes": SIZES, "timeout": 50, **options})


def _values(rank, count, dtype, device="cpu"):
    return ((torch.arange(count, device=device) * 7 + rank * 3) % 11).to(dtype)


def _sums(reducer, place, count, dtype, device="cpu", offset=0):
    """Whether a tensor is accepted, and whether its sum is right."""
    tensor = torch.empty(offset + count, dtype=dtype, device=device)[offset:]
    tensor.copy_(_values(place.rank, count, dtype, device))
    accepted = reducer.accepts(tensor)
    expected = sum(_values(rank, count, dtype, device) for rank in range(place.size))
    return [accepted, reducer.all_reduce(tensor) is tensor and torch.equal(tensor, expected)]


def _error_of(call):
    try:
        call()
    except SymmGuardError as error:
        return str(error)
    return None


def _choosing(place):
    def refuse(*_):
        if place.rank == 1:
            raise SymmGuardError("not here")

    def spoil(tensor):
        if place.rank == 2 and tensor.dtype == torch.float16:
            tensor[-1] += 1

    def overrun(tensor):
        tensor.as_strided([len(tensor) + 1], [1])[-1] = -1

    buffer = torch.empty(SIZES[-1], dtype=torch.uint8)
    large = _costing("large", lambda size: 60 if size < 65536 else 30)
    reducer = _with(
        _costing("refused", lambda size: 1, refuse),
        _costing("unconnected", lambda size: 1, connect=refuse),
        _costing("wrong", lambda size: 1, spoil),
        _costing("overruns", lambda size: 1, overrun),
        _costing("uneven", lambda size: 90 if place.rank == place.size - 1 else 1),
        _costing("small", lambda size: 20, sizes=range(64, 1025, 64)),
        Candidate("large", lambda tensor: run_in(buffer, large.run, tensor)),
        _costing("hardly faster", lambda size: 59.9),
        table_dir=place.folder / "choosing",
    )
    seen = {"table": [[row.size, row.winner, row.time_us, row.gain] for row in reducer.table], "notes": reducer.notes}
    cases = {
        "float32": (256, torch.float32),
        "float16": (1500, torch.float16),
        "bfloat16": (32768, torch.bfloat16),
        "too large": (32769, torch.bfloat16),
        "not a size of the winner's": (33, torch.float32),
        "float64": (128, torch.float64),
        "empty": (0, torch.float32),
    }
    seen["sums"] = {name: _sums(reducer, place, *case) for name, case in cases.items()}
    tensor = torch.full((32, 32), float(place.rank))
    seen["others"] = [reducer.accepts(tensor.T), reducer.accepts(tensor, dist.ReduceOp.MAX)]
    seen["others"].append(reducer.all_reduce(tensor, dist.ReduceOp.MAX).unique().tolist())
    with torch.inference_mode():
        frozen = torch.ones(32, 32)
    seen["odd tensors"] = [reducer.all_reduce(each).sum().item() for each in (frozen, tensor.fill_(1).requires_grad_())]
    seen["switched"] = []
    try:
        with reducer.enabled(False):
            with reducer.enabled():
                seen["switched"].append(reducer.accepts(tensor))
            seen["switched"].append(_sums(reducer, place, 256, torch.float32))
            raise KeyError
    except KeyError:
        seen["switched"].append(reducer.accepts(tensor))
    reducer.close()
    seen["closed"] = [reducer.accepts(tensor), _error_of(lambda: reducer.all_reduce(tensor))]
    return seen


def _storing(place):
    folder, broken = place.folder / f"tables-{place.rank}", []

    def start(cost=50, **options):
        fast = _costing("fast", lambda size: cost, lambda tensor: broken and tensor.zero_())
        readings = CLOCK.readings
        with _with(fast, **{"table_dir": folder, "sizes": [1024], **options}) as reducer:
            return reducer, [reducer.loaded, CLOCK.readings > readings, reducer.table[0].time_us]

    def on_last(change):
        return change() if place.rank == place.size - 1 else None

    first, outcome = start()
    seen, file = {"first": outcome, "second": start(40)[1]}, first.file
    earlier = file.read_bytes()
    seen["file"] = json.loads(earlier)
    on_last(file.unlink)
    seen["absent"] = start(41)[1]
    on_last(lambda: file.write_text(file.read_text().replace("41.0", "14.0")))
    seen["damaged"] = start(42)[1]
    on_last(lambda: file.write_bytes(earlier))
    seen["different"] = start(43)[1]
    seen["mended"] = start(44)[1]
    seen["retune"] = start(45, retune=True)[1]
    seen["another type"] = start(46, dtype=torch.float32)[1]
    seen["other candidates"] = start(47, candidates=["plain"])[1]
    broken.append(True)
    seen["winner broke"] = start(48)[1]
    seen["files"] = len(list(folder.iterdir()))
    unstored, _ = start(table_dir=on_last(lambda: file / "below") or folder / "new")
    seen["unwritable"] = [unstored.file, unstored.notes[0]]
    seen["other arguments"] = _error_of(lambda: start(sizes=[1024 << (place.rank == 1)]))
    return seen


def _in_halves(place):
    group, _ = dist.new_subgroups(2)
    with TunedAllReduce(group, sizes=[512], table_dir=place.folder / f"half-{place.rank // 2}") as reducer:
        return [reducer.all_reduce(torch.full((8,), float(place.rank)))[0].item(), reducer.notes]


def everything(place):
    return {"halves": _in_halves(place), **_choosing(place), **_storing(place)}


def _goes_wrong(place, how):
    group, calls = dist.new_group(), []  # a group of its own, since a thread may stay in its collective

    class Troubled(TunedAllReduce):
        def _candidates(self, *_):
            return [plain(group), Candidate("other", trouble)]

    def trouble(tensor):
        dist.all_reduce(tensor, group=group)
        calls.append(None)
        if place.rank == 1 and len(calls) == (3 if how == "hangs before an exchange" else 4):
            if how == "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            elif how == "raises":
                raise MemoryError("out of memory")
            time.sleep(1000)

    try:
        Troubled(group, sizes=[512], table_dir=place.folder / "tables", timeout=3 if "hangs" in how else 50)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def goes_wrong(place, *ways):
    return [_goes_wrong(place, how) for how in ways]


def _is_mapped(address):
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    find = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    return find(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)) == 0


def _replays(reducer, place, count):
    """Whether a graph sums a tensor from its own pool, twice, with new values each time."""
    source, graph = torch.zeros(count, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        captured = reducer.all_reduce(source + 1)
    right = []
    for step in (0, 5):
        source.fill_(place.rank + step)
        graph.replay()
        right.append(bool((captured == sum(rank + step + 1 for rank in range(place.size))).all()))
    return all(right)


def on_gpu(place, table_dir):
    """The real MSCCL++, with few candidates. Whichever wins, each of them then has a turn as the winner."""
    from symm_guard import msccl

    timings, own_time, libraries, made = [], tuner.Tuner._time, [], []
    tuner.Tuner._time = lambda *arguments: timings.append(None) or own_time(*arguments)
    own_candidates = msccl.Mscclpp.candidates

    def candidates(library):
        libraries.append(library)
        too_few = msccl.Algorithm("packet", 1, 4096, [(place.size - 1, 256), (1000, 256)])  # it refuses the second
        library.algorithms.append(too_few)
        return own_candidates(library)

    class Watched(TunedAllReduce):
        def _key_and_candidates(self, *arguments):
            made.extend(found := super()._key_and_candidates(*arguments))
            return found

    msccl.Mscclpp.candidates = candidates
    names = ["symmetric", "allpair_packet/8x512", "packet/21x512", "packet/1000x256", "rsag_zero_copy/32x512"]
    reducer = Watched(sizes=[4096, 1 << 20], candidates=names, table_dir=table_dir, timeout=60)
    key, chosen = made
    seen = {
        "loaded": reducer.loaded,
        "timed": bool(timings),
        "table": reducer.table,
        "notes": reducer.notes,
        "key": key,
    }
    seen["own sums"] = [_sums(reducer, place, count, torch.bfloat16, "cuda") for count in (2048, 1 << 19, 1 << 20)]
    seen["own graph"] = _replays(reducer, place, 2048)
    seen["turns"] = {}
    for candidate in (each for each in chosen if not reducer.loaded and each.name != "packet/1000x256"):
        reducer._winners = [candidate] * 2
        size = min(candidate.sizes[-1], 3 << 18)
        sums = [_sums(reducer, place, size // dtype.itemsize, dtype, "cuda") for dtype in tuner.DTYPES]
        sums.append(_sums(reducer, place, size // 2, torch.float16, "cuda", offset=place.rank % 2))
        seen["turns"][candidate.name] = [*sums, _replays(reducer, place, size // 2)]
    addresses = [each.data_ptr() for library in libraries for each in (library._buffer, library._held[0])]
    pool, mapped = reducer._pool, list(map(_is_mapped, addresses))
    run_once_per_node(lambda: None)
    reducer.close()
    seen["freed"] = [mapped, list(map(_is_mapped, addresses)), pool.usage().reserved_bytes]
    run_once_per_node(lambda: None)
    return seen
