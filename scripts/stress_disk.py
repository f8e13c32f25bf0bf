"""Gives each command more and more room until it passes, so that the disk fills at each of its stages in turn.

python -m scripts.stress_disk

Each failure must name the full disk and leave only sound entries. It needs `unshare -rm`, for a small tmpfs. The
bake onto a small cache has a stand-in for nvcc that copies real cubins; the one with a small TMPDIR has the real one.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import click

from scripts.stress_support import PLAN, Command, Reference, again, cpu_seconds, damage_in, strays

_PAGE = 4096


def _leave_room(disk: Path, size: int) -> None:
    used = shutil.disk_usage(disk).used
    subprocess.run(["mount", "-o", f"remount,size={used + size}", disk], check=True)


def _climb(
    name: str, disk: Path, sizes: Iterable[int], attempt: Callable[[int], tuple[Command, list[str]]]
) -> list[str]:
    problems = []
    for count, size in enumerate(sizes):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", disk], check=True)
        (disk / "ballast").write_bytes(b"x")  # a tmpfs of size 0 has no limit
        command, found = attempt(size)
        if command.status and not re.search(r"(?i)no space (is )?left", command.said):
            found.append(f"the full disk is not named: {command.said}")
        problems += [f"{name}, with {size >> 10} KiB: {problem}" for problem in found]
        subprocess.run(["umount", "--lazy", disk], check=True)
        if command.status == 0:
            click.echo(f"{name}: filled the disk {count} times, then passed with {size >> 10} KiB")
            return problems
    return [*problems, f"{name} never passed"]


def _stages(folder: Path) -> list[str]:
    reference, disk = Reference(folder), folder / "disk"
    disk.mkdir()
    cache = disk / "jit"

    def filling(start: Callable[[], Command], only_baked: bool = False) -> Callable[[int], tuple[Command, list[str]]]:
        def attempt(size: int) -> tuple[Command, list[str]]:
            _leave_room(disk, size)
            command = start()
            problems = command.problems(3) + damage_in(cache)
            problems += [f"left behind: {path}" for path in cache.glob("**/dgprecompile/staging/*")]
            return command, problems + (reference.lost(cache, only_baked) if command.status == 0 else [])

        return attempt

    def export(size: int) -> tuple[Command, list[str]]:
        (file := disk / "out.tar.gz").write_bytes(b"old")
        _leave_room(disk, size)
        command = Command(reference.cache, "export", file)
        problems = command.problems(3)
        if file.read_bytes() != (b"old" if command.status else reference.archive.read_bytes()):
            problems.append("the file is neither the old one nor the new")
        return command, problems + [f"left behind: {path}" for path in disk.glob(".*")]

    def prune(size: int) -> tuple[Command, list[str]]:
        shutil.copytree(reference.cache, cache)
        shutil.copytree(cache / "cache" / min(reference.entries), cache / "cache" / f"spare.{0:032}")
        _leave_room(disk, size)
        command = Command(cache, "prune", "--unused")
        return command, command.problems() + damage_in(cache) + reference.lost(cache)

    def small_scratch(size: int) -> tuple[Command, list[str]]:
        (scratch := disk / "tmp").mkdir()
        _leave_room(disk, size)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            command = Command(Path(name), "bake", *PLAN, env={"TMPDIR": str(scratch)})
            problems = command.problems(3) + damage_in(Path(name)) + strays(scratch)
            return command, problems + (reference.lost(Path(name), True) if command.status == 0 else [])

    pages = range(0, 1 << 20, _PAGE)
    # The first write, the first kernel, a later kernel, the manifest, and enough.
    baked = (file for entry in reference.entries for file in (reference.cache / "cache" / entry).iterdir())
    needed = sum(-(-file.stat().st_size // _PAGE) for file in baked) + 1
    bake_sizes = [_PAGE * count for count in (0, 2, needed // 2, needed, needed + 12)]
    return [
        *_climb("import", disk, pages, filling(lambda: Command(cache, "import", reference.archive))),
        *_climb("export", disk, pages, export),
        *_climb("prune", disk, pages, prune),
        *_climb("bake", disk, bake_sizes, filling(lambda: reference.copying_bake(cache), True)),
        *_climb("bake's TMPDIR", disk, [0, *(_PAGE << power for power in range(0, 20, 2))], small_scratch),
    ]


@click.command(help=__doc__)
@click.option("--inside", is_flag=True, hidden=True)
def main(inside: bool) -> None:
    if not inside:
        sys.exit(0 if again("unshare", "-rm", module="scripts.stress_disk", arguments=["--inside"]) else 1)
    with tempfile.TemporaryDirectory() as folder:
        problems = _stages(Path(folder))
    for problem in problems:
        click.echo(problem)
    click.echo(f"{len(problems)} problems; {cpu_seconds():.0f} CPU seconds")
    sys.exit(1 if problems else 0)


if __name__ == "__main__":
    main()
