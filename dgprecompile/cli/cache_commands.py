"""The commands `doctor`, `prune`, `export` and `import`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import click

from dgprecompile.cache.archive import Contents, pack, unpack
from dgprecompile.cache.files import explained, replacing
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.cache.outcomes import OUTCOMES
from dgprecompile.cache.tables import TABLES
from dgprecompile.cli import options, output
from dgprecompile.core.errors import BakeError, InputError, SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.core.sizes import parse_size
from dgprecompile.engines import choose_engine, only_engine
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.pipeline import transfer
from dgprecompile.pipeline.folders import open_cache
from dgprecompile.pipeline.prune import prune_cache, prune_store
from dgprecompile.pipeline.rehearsing import is_open, looked_up
from dgprecompile.pipeline.retirement import Retirement
from dgprecompile.planning.planner import choose_gpu

log = logging.getLogger(__name__)


@click.command()
@options.gpu
@options.cache
def doctor(gpu: str | None, cache_dir: str | None, engine: str | None, as_json: bool) -> int:
    """Check torch, DeepGEMM, nvcc, the GPU and the cache folder, with a real compile."""
    from dgprecompile.pipeline.doctor import diagnose

    checks, engine = [], engine or only_engine().name
    for check in diagnose(engine, choose_gpu(gpu), open_cache(cache_dir, engine)):
        checks.append(check)
        if not as_json:
            output.say(f"{check.status:<8} {check.name:<14} {check.detail}")
    healthy = all(check.status != "failed" for check in checks)
    if as_json:
        output.print_json({"ok": healthy, "checks": [check._asdict() for check in checks]})
    return 0 if healthy else SetupError.exit_status


@click.command()
@click.option("--unused", is_flag=True, help="Also remove kernels that no deployment needs, DeepGEMM's own included.")
@click.option("--stale", is_flag=True, help="Also retire this engine's deployments that cannot be hit here.")
@click.option("--max-size", type=parse_size, metavar="SIZE", help="Also retire the least recently baked, to fit this.")
@click.option("--retire", multiple=True, metavar="NAME", help="Also retire the deployment of this name; repeatable.")
@click.option("--deployments", multiple=True, metavar="FILE", help="Also retire all that this file does not need.")
@click.option("--gpu", multiple=True, metavar="NAME", help="For those of its deployments that name none; repeatable.")
@options.remote
@click.option(
    "--min-age",
    type=click.FloatRange(0, 1e6),
    default=24,
    metavar="HOURS",
    help="In a store, spare what is younger than this. Default: 24.",
)
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@options.cache
def prune(
    remote: str | None, dry_run: bool, cache_dir: str | None, engine: str | None, as_json: bool, **given: Any
) -> None:
    """Remove what stopped bakes and repairs left behind, and the deployments that you retire."""
    store, plans = options.typed_store(remote, read_only=dry_run), list[Plan]()
    for name, value in {"--max-size": given["max_size"], "--cache-dir": cache_dir}.items():
        if store and value is not None:
            raise InputError(f"{name} is for a cache; found --remote too. Prune one of them at a time.")
    cache = None if store else options.named_cache(cache_dir, engine)
    if given["deployments"]:
        plans, _ = options.make_plans(
            given["deployments"], gpu=given["gpu"], engine=engine, needs_gpu=True, allow_empty=True, from_engine=None
        )
        plans = [looked_up(plan, cache.setting if cache else None, store) if is_open(plan) else plan for plan in plans]
    # The GPU that this machine happens to have says nothing about the rest of a fleet.
    other_gpus = bool(store and plans and not given["gpu"] and present_gpu())
    retirement = Retirement(choose_engine(engine).name, given["stale"], given["retire"], plans, other_gpus)
    place: dict[str, Any]
    if store:
        leftovers, recent = prune_store(store, retirement, given["min_age"], dry_run)
        place, root = {"remote": str(store.remote), "recent": recent}, Path()
        if recent:
            log.info("spared %s younger than --min-age, %g hours", output.counted(recent, "object"), given["min_age"])
    elif cache:
        leftovers, excess = prune_cache(cache, retirement, given["max_size"], given["unused"], dry_run)
        place, root = {"cache_dir": cache.root}, cache.root
        if excess:
            log.warning("kernels of no manifest keep it %s over --max-size; add --unused", output.size(excess))
    size = sum(leftover.size for leftover in leftovers)
    if as_json:
        found = {"removed": 0 if dry_run else len(leftovers), "bytes": size, "items": [x._asdict() for x in leftovers]}
        output.print_json({**place, "dry_run": dry_run, **found})
        return
    for leftover in leftovers:
        output.say(f"{str(leftover.path).removeprefix(f'{root}/')}: {leftover.reason}")
    verb, where = "Would remove" if dry_run else "Removed", store.remote if store else root
    output.say(f"{verb} {output.counted(len(leftovers), 'item')} ({output.size(size)}) from {where}")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False, allow_dash=True))
@click.option("--allow-partial", is_flag=True, help="Export even a cache whose bake failed.")
@options.cache
def export(file: str, allow_partial: bool, cache_dir: str | None, engine: str | None, as_json: bool) -> None:
    """Write the cache to one .tar.gz. With - it goes to stdout, and the report to stderr."""
    cache = options.named_cache(cache_dir, engine)
    contents = transfer.collect(cache, named=cache_dir is not None)
    if not allow_partial and (faults := transfer.faults(contents)):
        raise BakeError(
            f"{faults[0]}. Nothing was exported. Bake it again, or pass --allow-partial. If that deployment is no "
            "longer wanted, run `dgprecompile prune --retire NAME`."
        )
    piped = file == "-" or (os.path.exists(file) and os.path.samestat(os.stat(file), os.fstat(1)))
    with explained("stdout" if piped else file), _stdout() if piped else replacing(Path(file), public=False) as stream:
        size, checksum = pack(contents, stream)
    kernels, others = len(contents.entries), len(contents.artifacts) - len(contents.entries)
    tables = len(contents.of(TABLES))
    if missing := transfer.lacking(contents):
        log.log(
            logging.INFO if any(outcome.state == "shard" for outcome in contents.of(OUTCOMES)) else logging.WARNING,
            "the archive lacks %s that its manifests name. That is right for a shard; otherwise bake again first.",
            output.counted(missing, "kernel"),
        )
    if as_json:
        found = {"kernels": kernels, "missing": missing, "manifests": len(contents.of(MANIFESTS)), "bytes": size}
        found |= {"other_kernels": others, "tables": tables}
        output.print_json({"cache_dir": cache.root, "file": Path(file), **found, "sha256": checksum}, err=piped)
    else:
        more = f", and {others} of other JITs," if others else ""
        output.say(f"Wrote {output.counted(kernels, 'kernel')}{more} to {file} ({output.size(size)}).", err=piped)
        if tables:
            output.say(f"It holds {output.counted(tables, 'tuning table')} too.", err=piped)


@contextmanager
def _stdout() -> Iterator[BinaryIO]:
    if sys.__stdout__ is None or os.isatty(1):
        found = "closed" if sys.__stdout__ is None else "a terminal"
        raise InputError(f"stdout is {found}; expected a pipe or a file for the archive. Redirect it, or name a file.")
    with open(1, "wb", closefd=False) as stream:
        yield stream


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(readable=False, allow_dash=True), metavar="FILE...")
@click.option("--force", is_flag=True, help="Import even what this machine's packages would not hit.")
@click.option("--allow-partial", is_flag=True, help="Import even an archive whose bake failed.")
@options.cache
def import_archives(
    files: tuple[str, ...], force: bool, allow_partial: bool, cache_dir: str | None, engine: str | None, as_json: bool
) -> None:
    """Check archives from `export`, and add their kernels to the cache. - reads one from stdin."""
    cache, archives = options.named_cache(cache_dir, engine), list[tuple[Contents, Path]]()
    if files.count("-") > 1 or ("-" in files and sys.stdin.isatty()):
        raise InputError("- stands for one archive on stdin. Give it once, and pipe the archive in.")
    with ChildProcesses() as children:  # whose watchdog removes the folder, even after SIGKILL
        for file in files:
            name = "the archive on stdin" if file == "-" else file
            folder = children.folder / str(len(archives))
            archives.append((contents := unpack(sys.stdin.buffer if file == "-" else Path(file), folder), folder))
            if not allow_partial and (faults := transfer.faults(contents)):
                raise BakeError(
                    f"in {name}, {faults[0]}. Nothing was imported. Bake and export it again, or pass --allow-partial."
                )
            if not force:
                transfer.check_compatible(contents, name, folder)
        done = transfer.publish(cache, archives)
    if as_json:
        output.print_json({"cache_dir": cache.root, **done})
    else:
        kernels = output.counted(done["kernels"], "kernel")
        output.say(f"{kernels}: {done['imported']} imported, {done['cached']} already there. Cache: {cache.root}")
        if done["other_kernels"]:
            output.say(f"{done['other_kernels']} of other JITs: {done['other_imported']} imported.")
        if done["tables"]:
            output.say(f"{output.counted(done['tables'], 'tuning table')} imported into {cache.folder_of(TABLES)}.")
