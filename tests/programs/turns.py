"""A server and a bake, in processes of their own, that both want one kernel. Usage: turns SCENARIO FOLDER

A compile here only writes a file. It prints who compiled, in order, and what the bake has listed.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from dgprecompile.cache.artifacts import Artifact, files_in
from dgprecompile.cache.local import Cache
from dgprecompile.cache.roots import roots_for
from dgprecompile.cache.writer import Writer
from dgprecompile.engines import ENGINES
from dgprecompile.jits.sources import checksum
from dgprecompile.monitor import compiles
from dgprecompile.monitor.turns import BAKE, SERVER, Turns
from dgprecompile.pipeline.builders.rehearsed import Collector
from dgprecompile.pipeline.options import Beside, Options
from dgprecompile.rehearsal.stage.builds import Forks

SCENARIO, FOLDER = sys.argv[1], Path(sys.argv[2])
ROOTS, CACHE = roots_for(ENGINES["vllm"], os.environ), Cache(FOLDER / "jit")
KERNEL = Artifact("triton", ROOTS["triton"], "kernel")


def note(what):
    with (FOLDER / "log").open("a") as log:
        print(what, file=log)


def wait_for(what):
    while what not in (FOLDER / "log").read_text().split():
        time.sleep(0.01)


def find_or_compile(who, folder, until):
    if not (folder / "code").exists():
        note(who)
        wait_for(until)
        time.sleep(0.2)  # long enough for the other side to go wrong
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "code").write_text("code")
    return [folder]


def serve():
    compiles.server.turns = Turns(FOLDER / "turns", SERVER)
    compiles.server.patience = 0.1 if SCENARIO == "impatient" else 100
    if SCENARIO != "server_first":
        wait_for("bake")
    note("asks")
    with compiles.turn("triton", "fill"):
        find_or_compile("server", KERNEL.folder, "began")
    note("served")


def built_by_server():
    if not (KERNEL.folder / "code").exists():
        return []
    with Writer(CACHE) as writer:
        writer.seal(KERNEL, {name: checksum(file) for name, file in files_in("triton", KERNEL.folder).items()}, "")
    return [KERNEL]


def bake():
    beside = Beside(Turns(FOLDER / "turns", BAKE), 1 << 40, built_by_server, lambda artifact: None)
    reading, writing = os.pipe()
    with Writer(CACHE) as writer:
        collector = Collector(writer, "vllm", FOLDER / "own", ROOTS, Options(jobs=1, beside=beside))
        builds = Forks(
            collector.tracker.settings, lambda **event: os.write(writing, json.dumps(event).encode() + b"\n")
        )
        if SCENARIO == "server_first":
            wait_for("server")
        until = {"impatient": "served", "bake_dies": "served"}.get(SCENARIO, "asks")
        builds.now("triton", "fill", lambda: find_or_compile("bake", builds.root("triton") / "kernel", until))
        os.set_blocking(reading, False)
        with open(reading) as events:
            event = {}
            while "ended" not in event:
                collector.tracker.hear(event := json.loads(events.readline() or "{}"))
                if "began" in event:
                    note("began")
                if SCENARIO == "bake_dies" and "asks" in (FOLDER / "log").read_text():
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.01)
    (FOLDER / "keys").write_text(" ".join(collector.tracker.outcomes["triton"].keys))


def forked(function):
    if not (pid := os.fork()):
        function()
        os._exit(0)
    return pid


(FOLDER / "keys").touch()
(FOLDER / "log").touch()
for pid in [forked(serve), forked(bake)]:
    os.waitpid(pid, 0)
builders = [word for word in (FOLDER / "log").read_text().split() if word in ("server", "bake")]
print(json.dumps({"builders": builders, "keys": (FOLDER / "keys").read_text().split()}))
