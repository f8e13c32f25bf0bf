"""Sets up the monitor and the sidecar in a server's process, as its plugin loads."""

import fcntl
import json
import os
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dgprecompile.cache.roots import roots_for, settings_for
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.imports import AfterImport
from dgprecompile.core.switches import STARTED_VARIABLE, covers_all_jits
from dgprecompile.core.variables import Variables
from dgprecompile.engines import ENGINES
from dgprecompile.engines.command import read_command
from dgprecompile.host.bytecode import compileall_command
from dgprecompile.host.detached import start_detached
from dgprecompile.host.processes import main_of, python_path
from dgprecompile.host.stand_ins import REFUSED
from dgprecompile.host.toolchain import find_toolchain
from dgprecompile.jits import OTHER_JITS
from dgprecompile.monitor import compiles, hooks, journal, metric, starting
from dgprecompile.monitor.hooks.wrapping import forgiven
from dgprecompile.monitor.start_up import BAKE
from dgprecompile.monitor.turns import SERVER, Turns
from dgprecompile.pipeline import sidecar_job
from dgprecompile.pipeline.server_folders import CACHE_VARIABLES, is_a_copy, private_folder

_NO_COMMAND = (
    "this process was not started by an engine's command, so for the other JITs nothing is fetched, baked or kept here"
)


class Monitoring:
    """Joins the monitor. Where the plugin `is_on` and none runs, as in a server's first process, it starts one."""

    def __init__(self, engine: str, is_on: bool) -> None:
        self._engine = engine
        self._command: list[str] | None = None
        if not starting.is_running():
            starting.leave(os.environ)
            os.environ.pop(journal.SIDECAR, None)
            if is_on:
                _start_monitor()
        self._has_hooks = covers_all_jits() or REFUSED in os.environ
        if self._has_hooks:
            hooks.install()
        if is_on:
            AfterImport(["prometheus_client.multiprocess"], _count)
        if is_on and journal.SIDECAR not in os.environ:
            os.environ[journal.SIDECAR] = ""
            _describe_the_start(engine)
            self._command = _own_command(engine) if covers_all_jits() else None

    @property
    def has_sidecar(self) -> bool:
        return bool(self._command or os.environ.get(journal.SIDECAR))

    def use_caches(self) -> None:
        """Call it once the caches' variables are final. In a server's first process, it starts the sidecar."""
        if self._has_hooks:
            compiles.server.roots = roots_for(ENGINES[self._engine], os.environ)
        if self.has_sidecar:
            turns = private_folder() / f"turns-{digest(list(map(str, compiles.server.roots.values())))[:16]}"
            if self._command:
                _start_sidecar(self._engine, self._command, turns)
            with suppress(InputError):  # the launch hook reports it
                compiles.server.patience = Variables(os.environ).number("DGPRECOMPILE_TIMEOUT", 1800)
            compiles.server.turns = Turns(turns, SERVER)


def _count(multiprocess: object) -> None:
    with forgiven("the server"):
        metric.add_to_sums(multiprocess)


def _start_monitor() -> None:
    toolchain = None
    with suppress(SetupError):  # the launch hook reports it
        toolchain = find_toolchain()
    os.environ.update(starting.start(toolchain, names_all=False, refused=os.environ.get(REFUSED, "").split()))


def _describe_the_start(engine: str) -> None:
    # The time of the boot is known only to the second.
    began = psutil.Process().create_time() - psutil.boot_time() + time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    pid, _, at = os.environ.get(STARTED_VARIABLE, "").partition(" ")
    if pid == str(os.getpid()):  # `run` has become the server
        journal.send("timed", part=BAKE, began=began, time=float(at))
    journal.send("facts", began=began, compileall=compileall_command(["torch", engine], since=began))


def _own_command(engine: str) -> list[str] | None:
    with suppress(InputError):
        if read_command(sys.orig_argv).engine == engine:
            return sys.orig_argv
    journal.send("note", text=_NO_COMMAND)
    return None


def _as_started() -> dict[str, str]:
    """The variables that this process was started with, which a bake goes by. The engine's import has set others."""
    pairs = (os.fsdecode(pair).partition("=") for pair in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, equals, value in pairs if equals} or dict(os.environ)


def _start_sidecar(engine: str, command: list[str], turns: Path) -> None:
    settings = settings_for(ENGINES[engine], os.environ)
    variables = _as_started() | {OTHER_JITS[jit].variable or "": folder for jit, folder in settings.items()}
    placed = (*CACHE_VARIABLES, "CUDA_HOME")
    variables |= {
        name: value for name, value in os.environ.items() if name.startswith("DGPRECOMPILE") or name in placed
    }
    starting.leave(variables)
    is_read_only = any(map(is_a_copy, (*settings.values(), os.environ.get(ENGINES[engine].cache_variable, ""))))
    why_not = "`run` refuses compiles" if variables.pop(REFUSED, None) else None  # and has baked all that it could
    job = sidecar_job.Job(os.getpid(), engine, command, str(turns), "a cache is read-only" if is_read_only else why_not)
    with open(private_folder() / f"sidecar-{secrets.token_hex(8)}", "xb") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        own = {journal.SIDECAR: str(note.name), sidecar_job.JOB: json.dumps(job), "PYTHONPATH": python_path()}
        start_detached(main_of("dgprecompile.pipeline.sidecar"), variables | own, stdin=note.fileno())
    os.environ[journal.SIDECAR] = str(note.name)
