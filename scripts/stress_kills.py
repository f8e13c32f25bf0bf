"""Kills bakes at random moments, and checks what each one leaves behind.

python -m scripts.stress_kills [--kills 50] [--seed 0]
"""

from __future__ import annotations

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click
import psutil

from dgprecompile.cache.store import Cache

OPTIONS = ("--shape=normal:512x1024", "--shape=masked:256x512x2", "--max-m=200", "--gpu=h200", "--engine=sglang")
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


def _command(cache: Path) -> list[str]:
    return [sys.executable, "-m", "dgprecompile", *OPTIONS, f"--cache-dir={cache}", "--json"]


def processes_under(scratch: Path) -> list[str]:
    """Every child of a bake has the scratch folder in its environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR", "").startswith(str(scratch)):
                found.append(" ".join(process.cmdline()))
    return found


def _entries(cache: Path) -> dict[str, int]:
    return {entry.name: entry.stat().st_ino for entry in cache.glob("cache/*")}


def kill_once(cache: Path, number: signal.Signals, is_time: Callable[[float], bool]) -> tuple[bool, list[str]]:
    """Returns whether the bake was still running, and what is wrong afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        scratch, started = Path(folder), time.monotonic()
        bake = subprocess.Popen(
            _command(cache),
            env={**os.environ, "TMPDIR": folder},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs inherit it ignored
        )
        while bake.poll() is None and not is_time(time.monotonic() - started):
            time.sleep(0.005)
        finished = _entries(cache)
        if bake.poll() is None:
            # A terminal sends Ctrl-C to the whole group; the others go to the one process.
            (os.killpg if number == signal.SIGINT else os.kill)(bake.pid, number)
        said = bake.communicate(timeout=30)[1].decode()
        deadline = time.monotonic() + 2
        while (processes_under(scratch) or any(scratch.iterdir())) and time.monotonic() < deadline:
            time.sleep(0.05)
        problems = [f"still running: {line}" for line in processes_under(scratch)]
        problems += [f"left behind: {path}" for path in scratch.iterdir()]
    health = Cache(cache).inspect(dict.fromkeys(_entries(cache)))
    problems += [f"{entry} is {found.state}" for entry, found in health.items() if found.state != "sound"]
    problems += [f"{entry} was lost" for entry, inode in finished.items() if _entries(cache).get(entry) != inode]
    problems += [f"{path} {problem}" for path, problem in Cache(cache).manifests()[1].items()]
    if "Traceback" in said or bake.returncode not in (0, -number):
        problems.append(f"status {bake.returncode}: {said}")
    return bake.returncode != 0, problems


def finish(cache: Path) -> list[str]:
    """A last bake compiles exactly what is still missing."""
    kept = len(_entries(cache))
    report = json.loads(subprocess.run(_command(cache), capture_output=True, check=True).stdout)
    return (
        []
        if report["cached"] == kept and len(_entries(cache)) == report["kernels"]
        else [f"kept {kept}, then {report}"]
    )


@click.command(help=__doc__)
@click.option("--kills", default=50)
@click.option("--seed", default=0)
def main(kills: int, seed: int) -> None:
    chance, failures, done = random.Random(seed), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        finish(Path(folder, "whole"))
        length, total = time.monotonic() - started, len(_entries(Path(folder, "whole")))
        while done < kills:
            cache = Path(tempfile.mkdtemp(dir=folder))
            number, moment = SIGNALS[done % 3], chance.uniform(0.3, length)
            # Kernels are published in the last part of a bake, so half of the kills aim there.
            published = chance.randint(1, total) if done % 2 else total + 1

            def is_time(seconds: float, at: float = moment, count: int = published, cache: Path = cache) -> bool:
                return len(_entries(cache)) >= count if count <= total else seconds >= at

            killed, problems = kill_once(cache, number, is_time)
            kept = len(_entries(cache))
            problems += finish(cache) if kept and done % 5 == 0 else []
            done, failures = done + killed, failures + bool(problems)
            if killed or problems:
                click.echo(f"{done:3} {number.name:8} {kept}/{total} kernels kept  {'; '.join(problems) or 'ok'}")
    click.echo(f"{done} kills, {failures} with a problem")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
