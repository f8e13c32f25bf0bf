"""Starts one server of two ranks after another, each with its own trouble. Usage: plugin ENGINE FOLDER SCENARIO...

The engine is imported once, and each server is forked from that. A scenario is NAME or NAME@RANK. Each leaves its
log, events, metrics and the ranks' outcomes in a folder of its name.
"""

import ctypes
import importlib
import json
import os
import shutil
import signal
import socket
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from dgprecompile.cache.local import Cache
from dgprecompile.host.toolchain import find_toolchain
from dgprecompile.monitor import starting
from tests.programs.in_sglang import launches
from tests.programs.servers import ENGINES, TOP

RANKS = 2
WITH_METRICS = ("healthy", "miss", "miss_shared", "unforeseen")
CLONE_NEWUSER = 0x10000000
VARIABLES = {
    "bad_max_m": {"DGPRECOMPILE_MAX_M": "many"},
    "read_only": {"DGPRECOMPILE_MAX_M": "many"},  # so that the engine's own sweep runs
    "bad_budget": {"DGPRECOMPILE_MEMORY_BUDGET": "lots"},
    "bad_num_sms": {"DGPRECOMPILE_NUM_SMS": "999"},
    "bad_replay": {"DGPRECOMPILE_REPLAY": "/no/such/recording"},
    "bad_switch": {"DGPRECOMPILE": "maybe"},
    "strict": {"DGPRECOMPILE_MODE": "slow"},
    "no_nvcc": {"CUDA_HOME": "/no/such/toolkit"},
    "plugin_off": {"DGPRECOMPILE": "0"},
    "lost_events": {"DGPRECOMPILE_EVENTS": "/no/such/folder/events"},
    "bake_dies": {"DGPRECOMPILE_SHAPES": "normal:128x1024"},  # which is not in the cache
    "unknown_model": {"DGPRECOMPILE_MODEL": "s3://bucket/model"},
    "sm120": {"DGPRECOMPILE_DRY_MAJOR": "12", "DGPRECOMPILE_DRY_SHARED_KIB": "99", "DGPRECOMPILE_MAX_M": "1"},
    "sm80": {"DGPRECOMPILE_DRY_MAJOR": "8"},
}
# The function that fails, and how.
BUGS = {
    "planning": ("dgprecompile.launch.first_use.plan", KeyError("injected")),
    "pointing": ("dgprecompile.launch.hook.current_gpu", RuntimeError("injected")),
    "baking": ("dgprecompile.launch.hook.complete_in_child", ZeroDivisionError("injected")),
    "reading": ("dgprecompile.launch.loader.is_covered", AttributeError("injected")),
    "loading": ("dgprecompile.launch.loader._launch", torch.OutOfMemoryError("injected")),
}


def break_function(path, error):
    def broken(*args, **kwargs):
        raise error

    module, _, name = path.rpartition(".")
    setattr(importlib.import_module(module), name, broken)


def make_trouble(engine, name):
    os.environ.update(VARIABLES.get(name, {}))
    if name in BUGS:
        break_function(*BUGS[name])
    elif name == "bake_dies":
        sys.executable = shutil.which("false")
    elif name == "importing":
        sys.modules["dgprecompile.launch.patching"] = None
    elif name in ("patching", "strict_patch"):
        module, attribute = engine.hook_point
        own = vars(sys.modules[module]).pop(attribute)
        return lambda: setattr(sys.modules[module], attribute, own)
    elif name == "engine_error":
        engine.read_weights = lambda: int("the engine's own")
    return None


def sweeps(engine, n, k):
    """Whether the engine's own warm-up launched every M."""
    launches()
    engine.warm_up(n, k)
    return sum("transpose" not in entry for entry in launches()) >= TOP


def be_rank(engine, name, troubled, seen):
    from dgprecompile.launch import launcher

    if name in ("importing", "plugin_off"):  # such a rank never comes
        launcher._ARRIVAL_SECONDS = 0.5
    home, k = find_toolchain().home, 768 if name == "unforeseen" else 512
    mend = make_trouble(engine, name) if troubled else None
    engine.load_plugins()
    if mend:
        mend()
    engine.set_up_logging()
    seen["returned"] = engine.load(k)
    seen["loaded"] = sorted(set(launches()))
    if name.startswith("sm"):  # the engine was imported for another GPU
        return
    if name == "no_nvcc":  # DeepGEMM itself needs one
        os.environ["CUDA_HOME"] = home
    seen["swept"] = sweeps(engine, 256, k)
    engine.serve()
    if name in ("first_use", "miss", "miss_shared", "unforeseen"):
        dist.barrier()  # the node is ready only once both ranks are
    if name == "first_use":
        if troubled:
            break_function("dgprecompile.launch.hook.complete_in_child", ZeroDivisionError("injected"))
            seen["swept_new"] = sweeps(engine, 384, 512)
        dist.barrier()
        if not troubled:
            seen["swept_new"] = sweeps(engine, 384, 512)
    elif name == "unforeseen":
        seen["swept_new"] = sweeps(engine, 256, 1024)
    elif name == "unknown_model":
        seen["swept_new"] = sweeps(engine, 384, 512)
    elif name.startswith("miss"):
        miss(engine)


def miss(engine):
    """Another server's kernel appears in the cache. Then rank 0 calls one that is not there."""
    if dist.get_rank() == 0:
        Path(os.environ["DG_JIT_CACHE_DIR"], "cache", "strangers.0123").mkdir()
        engine.deep_gemm().get_mn_major_tma_aligned_tensor(torch.empty(8, 6, device="cuda"))


def forked(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(150)
        function(*arguments)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)


def rank_main(engine, scenario, folder, rank, port):
    from dgprecompile.launch import once

    os.close(once._file)  # a spawned rank has only the variable
    once._file = None
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=100), RANKS, rank)
    name, _, only = scenario.partition("@")
    seen = {}
    try:
        be_rank(engine, name, only in ("", str(rank)), seen)
    except BaseException as error:
        traceback.print_exc()
        seen["raised"] = f"{type(error).__name__}: {error}"
    (folder / f"rank-{rank}.json").write_text(json.dumps(seen))
    dist.barrier()  # the store's host stays


def make_read_only(folder):
    """In a user namespace of its own, even root obeys the permissions."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).unshare(CLONE_NEWUSER) == 0
    assert not os.access(folder, os.W_OK)


def server_main(engine, scenario, folder):
    from dgprecompile.launch import once

    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    jit = shutil.copytree(folder.parent / "jit", folder / "jit")
    os.environ.update(DG_JIT_CACHE_DIR=str(jit), DGPRECOMPILE_EVENTS=str(folder / "events"))
    if scenario != "healthy":  # which alone gets all that `run` passed on
        for name in ("SHAPES", "NUM_SMS"):
            os.environ.pop(f"DGPRECOMPILE_{name}", None)
    os.environ["DGPRECOMPILE_STRICT"] = str(int(scenario.startswith("strict")))
    if scenario == "unwritable":  # even for root; DeepGEMM can still read its kernels
        shutil.rmtree(Cache(jit).ours)
        Cache(jit).ours.touch()
    os.environ["TMPDIR"] = str(folder)
    if scenario == "read_only":
        make_read_only(jit)
    once.join()
    if scenario in WITH_METRICS:  # as the first process does when it loads the plugin
        os.environ.update(starting.start(find_toolchain(), names_all=False, refused=[]))
    if scenario in ("importing", "bad_switch"):  # a server's first process loads the plugin before it starts the ranks
        make_trouble(engine, scenario)
        engine.load_plugins()
        VARIABLES.pop(scenario, None)
    if scenario == "miss_shared" or isinstance(engine, ENGINES["sglang"]):
        engine.turn_metrics_on()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for pid in [forked(rank_main, engine, scenario, folder, rank, port) for rank in range(RANKS)]:
        os.waitpid(pid, 0)
    if scenario in WITH_METRICS:
        time.sleep(0.5)  # the relay looks five times a second
        engine.load_plugins()
        (folder / "metrics").write_text(engine.metrics())


def main():
    name, folder, *scenarios = sys.argv[1:]
    switch = os.environ.pop("DGPRECOMPILE")  # each server loads the plugin for itself
    engine = ENGINES[name](f"{folder}/model")
    importlib.import_module("dgprecompile.launch.patching")
    # torch refuses CUDA after a fork, but the dry device keeps nothing that a fork would spoil.
    torch._C._cuda_init()
    torch._C._cuda_init, torch.cuda._is_in_bad_fork = lambda: None, lambda: False
    os.environ["DGPRECOMPILE"], seconds = switch, {}
    for scenario in scenarios:
        started, own = time.monotonic(), Path(folder, scenario)
        own.mkdir()
        os.waitpid(forked(server_main, engine, scenario, own), 0)
        seconds[scenario] = round(time.monotonic() - started, 1)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
