"""Kills commands at random moments, and checks what each one leaves behind.

python -m scripts.stress_kills [--kills 1000] [--compiling 30] [--seed 0]

`--compiling` of the kills hit a bake that discovers and compiles, with the real DeepGEMM and nvcc. The rest go
evenly to import, export, prune --unused, and a bake that only adds a manifest. All but the first kind have
artifacts of the other JITs too.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from dgprecompile.cache import archive
from dgprecompile.cache.artifacts import OURS, examine, seal_for
from dgprecompile.core.errors import InputError
from dgprecompile.core.fingerprint import digest
from dgprecompile.jits.protocol import SEAL
from scripts.stress_support import PLAN, Command, Reference, artifacts_in, cpu_seconds, damage_in, strays

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
CHEAP = ("import", "export", "prune", "listing bake")


def _entries(cache: Path) -> dict[str, int]:
    return {found.key: found.folder.stat().st_ino for found in artifacts_in(cache) if "spare" not in found.key}


def kill_once(
    cache: Path, arguments: Sequence[str | Path], number: signal.Signals, is_time: Callable[[float], bool]
) -> tuple[bool, list[str]]:
    """Returns whether the command was still running, and what is wrong afterwards."""
    with tempfile.TemporaryDirectory() as scratch:
        command = Command(cache, *arguments, env={"TMPDIR": scratch})
        started = time.monotonic()
        while command.poll() is None and not is_time(seconds := time.monotonic() - started):
            time.sleep(0.0005 if seconds < 0.5 else 0.01)
        finished = _entries(cache)
        if command.poll() is None:
            # A terminal sends Ctrl-C to the whole group; the others go to the one process.
            (os.killpg if number == signal.SIGINT else os.kill)(command.pid, number)
        problems = command.problems(-number) + strays(Path(scratch))
    kept = _entries(cache)
    problems += [f"{entry} was lost" for entry, inode in finished.items() if kept.get(entry) != inode]
    return command.status != 0, problems + damage_in(cache)


def _prepare(kind: str, cache: Path, reference: Reference) -> list[str | Path]:
    """Sets the scene, and returns the command."""
    if kind == "compiling bake":
        return ["bake", *PLAN]
    if kind == "import":
        return ["import", reference.archive]
    shutil.copytree(reference.cache, cache)
    if kind == "export":
        return ["export", shutil.copy(reference.archive, cache / "out.tar.gz")]
    if kind == "listing bake":
        return ["bake", *PLAN, "--max-m=31"]
    for original in artifacts_in(cache)[::2]:
        sums = examine(original).sums
        for index in range(4):
            name = f"spare.{index}{digest(original.key)[:31]}"
            for place in (original.folder.parent, original.root / OURS / "quarantine"):
                (shutil.copytree(original.folder, place / name) / SEAL).write_bytes(seal_for(name, sums, ""))
    return ["prune", "--unused"]


def _aftermath(kind: str, cache: Path, reference: Reference) -> list[str]:
    if kind == "export":
        try:
            archive.unpack(cache / "out.tar.gz", cache / "unpacked")
        except InputError as error:
            return [str(error)]
    listed = kind in CHEAP[1:] or any(cache.glob("dgprecompile/manifests/*"))
    # A manifest is written last, so with one there all kernels must be.
    return reference.lost(cache, kind not in CHEAP) if listed else []


def _trial(
    kind: str, folder: Path, reference: Reference, number: signal.Signals, moment: float, published: int | None = None
) -> tuple[bool, list[str], float]:
    """Kills at `moment`, or when so many kernels are `published`. Also returns how long the command had run."""
    cache, ran = folder / "cache", 0.0

    def is_time(seconds: float) -> bool:
        nonlocal ran
        ran = seconds
        return seconds >= moment if published is None else len(_entries(cache)) >= published

    killed, problems = kill_once(cache, _prepare(kind, cache, reference), number, is_time)
    problems += _aftermath(kind, cache, reference)
    shutil.rmtree(cache, ignore_errors=True)
    return killed, problems, ran


@click.command(help=__doc__)
@click.option("--kills", default=1000)
@click.option("--compiling", default=30)
@click.option("--seed", default=0)
def main(kills: int, compiling: int, seed: int) -> None:
    chance, failures, done = random.Random(seed), 0, Counter[str]()
    kinds = [*(CHEAP[index % len(CHEAP)] for index in range(kills - compiling)), *["compiling bake"] * compiling]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        reference = Reference(folder)
        lengths = {kind: _trial(kind, folder, reference, signal.SIGKILL, float("inf"))[2] for kind in set(kinds)}
        for index, kind in enumerate(kinds):
            number, killed = SIGNALS[index % len(SIGNALS)], False
            while not killed:
                # Kernels are published in the last part of a bake, so a third of its kills aim there.
                aimed = kind == "compiling bake" and chance.random() < 1 / 3
                published = chance.randint(1, len(reference.entries)) if aimed else None
                moment = chance.uniform(0, lengths[kind])
                killed, problems, ran = _trial(kind, folder, reference, number, moment, published)
                # The span follows the load, and stays a little longer than the command.
                lengths[kind] = lengths[kind] * 1.02 if killed else max(ran, lengths[kind] / 2)
                failures += bool(problems)
                if problems:
                    click.echo(f"{kind}, {number.name}: {'; '.join(problems)}")
            done[kind] += 1
            if done.total() % 100 == 0:
                click.echo(f"{done.total()} of {kills}", err=True)
    click.echo(f"{done.total()} kills {dict(done)}, {failures} with a problem; {cpu_seconds():.0f} CPU seconds")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
