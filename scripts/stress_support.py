"""What the stress scripts share: a small real cache, cheap runs of the command line, and the check afterwards."""

import hashlib
import importlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import click
import psutil

from dgprecompile import cli
from dgprecompile.cache.artifacts import OURS, Artifact, examine
from dgprecompile.cache.holdings import Holdings
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.core.switches import ROOT_VARIABLE
from dgprecompile.host.toolchain import find_toolchain

PLAN = ("--shape=normal:256x512", "--max-m=32", "--gpu=h200", "--engine=sglang")
# Real artifacts of two other JITs, with their inventory, and three more of DeepGEMM's entries.
_OTHER_JITS = Path(__file__).parent.parent / "tests" / "data" / "2487569" / "archive-2.tar.gz"
OTHERS = "others"  # the folder, in each cache, of the other JITs' caches


class Command:
    """The real command line, in a fork of this process: Python's start would be most of its time."""

    def __init__(self, cache: Path, *arguments: str | Path, env: Mapping[str, str] | None = None) -> None:
        for module in ("cache.archive", "cache.prune", "pipeline.prune", "pipeline.transfer"):
            importlib.import_module(f"dgprecompile.{module}")
        self.status: int | None = None
        self.said = ""
        self._log = os.memfd_create("said")
        handler = signal.signal(signal.SIGINT, signal.SIG_DFL)  # background jobs inherit it ignored
        self.pid = os.fork()
        if self.pid == 0:
            self._become(
                [*map(str, arguments), f"--cache-dir={cache}"], {ROOT_VARIABLE: str(cache / OTHERS), **(env or {})}
            )
        signal.signal(signal.SIGINT, handler)
        with suppress(OSError):
            os.setpgid(self.pid, self.pid)

    def _become(self, arguments: list[str], env: Mapping[str, str]) -> None:
        status = 99
        try:
            os.environ.update(env)
            for number in (1, 2):
                os.dup2(self._log, number)
            sys.stdout, sys.stderr = (os.fdopen(number, "w", closefd=False) for number in (1, 2))
            cli.main(arguments)
        except SystemExit as end:
            status = int(end.code or 0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(status)

    def poll(self, block: bool = False) -> int | None:
        if self.status is None:
            pid, status = os.waitpid(self.pid, 0 if block else os.WNOHANG)
            if pid:
                self.status = os.waitstatus_to_exitcode(status)
                self.said = os.pread(self._log, 1 << 20, 0).decode(errors="replace")
                os.close(self._log)
        return self.status

    def problems(self, *allowed: int) -> list[str]:
        """Waits for its end."""
        fine = self.poll(block=True) in (0, *allowed) and "Traceback" not in self.said
        return [] if fine else [f"status {self.status}: {self.said}"]


class Reference:
    """One real bake of PLAN with the other JITs' artifacts beside it, and its archive, in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.cache, self.archive = folder / "reference", folder / "reference.tar.gz"
        self._nvcc = folder / "nvcc"
        if not self.archive.exists():
            failures = Command(self.cache, "bake", *PLAN).problems()
            failures += Command(self.cache, "import", "--force", _OTHER_JITS).problems()
            if failures := failures or Command(self.cache, "export", self.archive).problems():
                raise click.ClickException(failures[0])
            for entry in self.cache.glob("cache/*"):
                source = hashlib.sha256((entry / "kernel.cu").read_bytes()).hexdigest()
                shutil.copy(entry / "kernel.cubin", folder / source)
            self._nvcc.write_text(
                f'#!/bin/sh\ncase $1 in --version | --dryrun) exec "{find_toolchain().nvcc}" "$@" ;; esac\n'
                f'exec cp "{folder}/$(sha256sum <kernel.cu | cut -c 1-64)" kernel.cubin\n'
            )
            self._nvcc.chmod(0o755)
        [manifest] = (found for found in Cache(self.cache).kept(MANIFESTS) if found.engine == "sglang")
        self.entries, self.artifacts = set(manifest.sources), {found[::2] for found in artifacts_in(self.cache)}

    def copying_bake(self, cache: Path) -> Command:
        """Real discovery, with a stand-in for nvcc that copies the reference's cubins."""
        return Command(cache, "bake", *PLAN, "--no-batch", env={"DG_JIT_NVCC_COMPILER": str(self._nvcc)})

    def lost(self, cache: Path, only_baked: bool = False) -> list[str]:
        """What the cache lacks of the archive, or with `only_baked`, of PLAN."""
        wanted = {("deep_gemm", f"cache/{entry}") for entry in self.entries} if only_baked else self.artifacts
        missing = [f"{key} was lost" for _, key in wanted - {found[::2] for found in artifacts_in(cache)}]
        return missing + ([] if Cache(cache).kept(MANIFESTS) else ["the manifest was lost"])


def artifacts_in(cache: Path) -> list[Artifact]:
    """Every folder that a JIT could take, with a seal or without."""
    roots = {"triton": cache / OTHERS / "triton", "vllm_registry": cache / OTHERS / "vllm" / "modelinfos"}
    others = [Artifact(jit, root, path.name) for jit, root in roots.items() for path in root.glob("*") if path.is_dir()]
    return [*map(Cache(cache).own, Cache(cache).entry_names()), *(found for found in others if found.key != OURS)]


def damage_in(cache: Path) -> list[str]:
    health = {found.key: examine(found) for found in artifacts_in(cache)}
    problems = [f"{key} is {each.state}: {each.reason}" for key, each in health.items() if each.state != "sound"]
    return problems + [f"{path} {problem}" for path, problem in Holdings(Cache(cache)).unusable.items()]


def processes_under(scratch: Path) -> list[str]:
    """Every child of a bake has the scratch folder in its environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR", "").startswith(str(scratch)):
                found.append(" ".join(process.cmdline()))
    return found


def strays(scratch: Path) -> list[str]:
    """Processes and temporary files that are still there when the watchdog has had its time."""
    deadline = time.monotonic() + 20
    while True:
        problems = [f"still running: {line}" for line in processes_under(scratch)]
        problems += [f"left behind: {path}" for path in scratch.iterdir()]
        if not problems or time.monotonic() > deadline:
            return problems
        time.sleep(0.05)


def again(*prefix: str, module: str, arguments: list[str]) -> bool:
    """Run a script behind `prefix`; True if it passed."""
    return subprocess.run([*prefix, sys.executable, "-m", module, *arguments], check=False).returncode == 0


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
