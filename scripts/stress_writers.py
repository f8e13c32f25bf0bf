"""Many writers fill one cache while two pruners run beside them: with locks, with locks that do nothing, and with none.

python -m scripts.stress_writers [--writers 32] [--bakes 3] [--rounds 10]

The writers are imports. In the first round `--bakes` of them are bakes, with real discovery and a stand-in for nvcc
that copies real cubins. Every other round starts with kernels that no manifest names, which `prune --unused` wants.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from scripts.stress_support import OTHERS, Command, Reference, again, cpu_seconds, damage_in, strays

FLOCKS = {"work": None, "do nothing": "return 0;", "give ENOSYS": "errno = ENOSYS; return -1;"}


def race(cache: Path, reference: Reference, writers: int, bakes: int) -> tuple[int, list[str]]:
    """Returns how many prunes ran, and what went wrong."""
    options: list[list[str]] = [[], ["--unused"]]
    pruners = [Command(cache, "prune", *each) for each in options]
    running = [reference.copying_bake(cache) for _ in range(bakes)]
    prunes, problems = len(pruners), []
    while len(running) < writers or any(writer.poll() is None for writer in running):
        # The imports wait for the bakes' first kernel, or they would leave them nothing to do.
        if any(cache.glob("cache/*")) or all(writer.poll() is not None for writer in running):
            running += [Command(cache, "import", reference.archive) for _ in range(writers - len(running))]
        for index, pruner in enumerate(pruners):
            if pruner.poll() is not None:
                problems += _of_pruner(pruner)
                pruners[index], prunes = Command(cache, "prune", *options[index]), prunes + 1
        time.sleep(0.1 if bakes else 0.002)
    problems += [problem for pruner in pruners for problem in _of_pruner(pruner)]
    problems += [problem for writer in running for problem in writer.problems()]
    problems += [f"left behind: {path}" for path in cache.glob("**/dgprecompile/staging/*")]
    return prunes, problems + damage_in(cache) + reference.lost(cache)


def _of_pruner(pruner: Command) -> list[str]:
    problems = pruner.problems()
    return [] if "a bake is running" in pruner.said else problems


def _rounds(folder: Path, locks: str, writers: int, bakes: int, rounds: int) -> bool:
    reference, cache, prunes, failures = Reference(folder), folder / "cache", 0, 0
    for index in range(rounds):
        if index % 2:
            for part in ("cache", OTHERS):
                shutil.copytree(reference.cache / part, cache / part)
        count, problems = race(cache, reference, writers, 0 if index else bakes)
        prunes, failures = prunes + count, failures + bool(problems)
        for problem in problems:
            click.echo(problem)
        shutil.rmtree(cache)
    click.echo(f"locks {locks}: {rounds} rounds of {writers} writers, {prunes} prunes, {failures} with a problem")
    return not failures


@click.command(help=__doc__)
@click.option("--writers", default=32)
@click.option("--bakes", default=3)
@click.option("--rounds", default=10)
@click.option("--inside", type=(Path, str), hidden=True)
def main(writers: int, bakes: int, rounds: int, inside: tuple[Path, str] | None) -> None:
    if inside:
        sys.exit(0 if _rounds(*inside, writers, bakes, rounds) else 1)
    passed = True
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        Reference(Path(folder))
        for locks, body in FLOCKS.items():
            prefix = ["env", f"TMPDIR={scratch}"]
            if body:
                compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/flock.so"]
                subprocess.run(compiler, input=f"#include <errno.h>\nint flock() {{ {body} }}", text=True, check=True)
                prefix.append(f"LD_PRELOAD={folder}/flock.so")
            arguments = [f"--writers={writers}", f"--bakes={bakes}", f"--rounds={rounds}", "--inside", folder, locks]
            passed &= again(*prefix, module="scripts.stress_writers", arguments=arguments)
        for problem in strays(Path(scratch)):
            passed = False
            click.echo(problem)
    click.echo(f"{'Passed' if passed else 'FAILED'}; {cpu_seconds():.0f} CPU seconds")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
