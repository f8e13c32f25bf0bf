"""status, doctor, prune, export and import."""

import hashlib
import logging
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from dgprecompile.cache import outcomes
from dgprecompile.cache.files import explained, write_through
from dgprecompile.cache.holdings import Holdings, holdings
from dgprecompile.cache.manifests import Manifest
from dgprecompile.cache.outcomes import Outcome
from dgprecompile.cache.store import Cache
from dgprecompile.cli import options, output, picture
from dgprecompile.cli.jit_text import show_counts
from dgprecompile.core.errors import BakeError, InputError, SetupError
from dgprecompile.core.sizes import parse_size
from dgprecompile.engines import choose_engine, installed_engines, only_engine
from dgprecompile.pipeline.folders import caches_elsewhere, open_cache
from dgprecompile.pipeline.targets import reasons_to_miss
from dgprecompile.planning.planner import choose_gpu

log = logging.getLogger(__name__)


def _open(cache_dir: str | None, engine: str | None) -> Cache:
    """A folder that is named needs no engine."""
    return open_cache(cache_dir, engine or (only_engine().name if cache_dir is None and installed_engines() else None))


def _describe(manifest: Manifest, held: Holdings, records: list[Outcome], engine: str) -> dict[str, Any]:
    own = [outcome.state for outcome in records if outcome.manifest == manifest.file_name]
    try:
        set_by_command = outcomes.set_by_command(records, manifest.deployment)
        differences, unchecked = reasons_to_miss(engine, manifest.fingerprint, set_by_command), None
    except SetupError as error:
        differences, unchecked = [], str(error).partition(". ")[0]
    states = [held.health[entry].state for entry in manifest.sources]
    return {
        "deployment": manifest.deployment,
        "state": "failed" if "failed" in own else next(iter(own), None),
        "environment": asdict(manifest.fingerprint),
        "differences": differences,
        "unchecked": unchecked,
        "withheld": list(manifest.withheld),
        "kernels": len(states),
        "missing": states.count("missing"),
        "corrupt": states.count("corrupt"),
        "shapes": [each.to_json() for each in manifest.maps],
    }


def _draw(manifest: Manifest, described: dict[str, Any], held: Holdings) -> None:
    made = manifest.fingerprint
    output.say(f"\n{manifest.deployment}")
    output.say(
        f"  for {made.gpu}, DeepGEMM {made.deep_gemm}, nvcc {made.nvcc_release}: "
        f"{described['kernels']} kernels, {described['missing']} missing, {described['corrupt']} corrupt"
    )
    for difference in described["differences"]:
        output.say(f"  will not be hit here: {difference}")
    if described["unchecked"]:
        output.say(f"  not compared with this machine: {described['unchecked']}")
    if manifest.withheld:
        output.say(f"  its file holds the value of {', '.join(manifest.withheld)}; `prune` removes that")
    names = max((len(str(each.shape)) for each in manifest.maps), default=0)
    width = min(96, max(24, shutil.get_terminal_size().columns - names - 16))
    top = max((each.ms.last for each in manifest.maps), default=1)
    rows = [
        [f"  {each.shape}", str(len(each.sources)), picture.strip(each, held.health, top, width)]
        for each in manifest.maps
    ]
    output.table([["  M", "kernels", picture.axis(top, width)], *rows], right=[1])


@click.command()
@options.cache
def status(cache_dir: str | None, engine: str | None, as_json: bool) -> int:
    """Show what a cache holds, for whom, and what is missing. The status is 1 unless it is whole and can be hit."""
    from dgprecompile.cache import inventories
    from dgprecompile.pipeline.other_jits import survey_all

    cache = _open(cache_dir, engine)
    held, records = holdings(cache), outcomes.kept(cache)
    bakes = [_describe(manifest, held, records, choose_engine(engine).name) for manifest in held.manifests]
    failed = outcomes.failures(cache)
    problems = [f"{entry}: {health.reason or 'missing'}" for entry, health in held.health.items() if not health.usable]
    problems += [f"{path} {problem}" for path, problem in held.unusable_manifests.items()]
    others = survey_all(cache)
    unread = [f"{path} {found}" for path, found in inventories.files(cache).items() if isinstance(found, Exception)]
    failed += [*others.failures, *others.problems, *unread]
    kernels, missing, corrupt = held.count("sound", "native"), held.count("missing"), held.count("corrupt")
    elsewhere = [] if kernels else caches_elsewhere(cache)
    if not (held.health or bakes or others.inventories):
        failed.append(f"{cache.root} {'holds no kernels' if cache.root.is_dir() else 'does not exist'}")
    elif bakes and all(bake["differences"] for bake in bakes):
        failed.append("nothing in this cache will be hit here")
    problems, partial = failed + problems, [str(outcome) for outcome in records if outcome.state == "partial"]
    if as_json:
        counts = {"kernels": kernels, "missing": missing, "corrupt": corrupt, "unclaimed": len(held.unclaimed)}
        details = {"bytes": held.size, "bakes": bakes, "problems": problems, "elsewhere": elsewhere, "partial": partial}
        counts["damaged_manifests"] = held.damaged_manifests()
        jits = {"deep_gemm": {"kernels": kernels, "missing": missing, "corrupt": corrupt}, **others.counts()}
        output.print_json({"cache_dir": cache.root, **counts, **details, "jits": jits})
    else:
        output.say(
            f"{cache.root}: {output.counted(kernels, 'kernel')} ({output.size(held.size)}), {missing} missing, "
            f"{corrupt} corrupt, {len(held.unclaimed)} in no manifest"
        )
        show_counts(others.counts(), others.left_to_server)
        for manifest, described in zip(held.manifests, bakes, strict=True):
            _draw(manifest, described, held)
        if bakes:
            output.say(f"\n{picture.LEGEND}")
        output.bullets("To be repaired by a bake", problems, most=8)
        output.bullets("Accepted with --allow-partial", partial)
        output.bullets("Elsewhere", elsewhere)
    return 1 if missing or corrupt or held.damaged_manifests() or failed else 0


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
@click.option("--unused", is_flag=True, help="Also remove kernels that no manifest needs, DeepGEMM's own included.")
@click.option("--stale", is_flag=True, help="Also remove deployments that the installed DeepGEMM and nvcc cannot hit.")
@click.option("--max-size", type=parse_size, metavar="SIZE", help="Also remove the least recently baked, to fit this.")
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@options.cache
def prune(
    unused: bool,
    stale: bool,
    max_size: int | None,
    dry_run: bool,
    cache_dir: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Remove what stopped bakes and repairs left behind."""
    from dgprecompile.cache import prune as pruning
    from dgprecompile.pipeline.retiring import Retirement

    cache = _open(cache_dir, engine)
    retire = Retirement(engine, stale, max_size)
    leftovers = pruning.prune(cache, unused, dry_run, retire if stale or max_size is not None else None)
    if retire.excess:
        log.warning("kernels of no manifest keep it %s over --max-size; add --unused", output.size(retire.excess))
    size = sum(leftover.size for leftover in leftovers)
    if as_json:
        found = {"removed": 0 if dry_run else len(leftovers), "bytes": size, "items": list(map(asdict, leftovers))}
        output.print_json({"cache_dir": cache.root, "dry_run": dry_run, **found})
        return
    for leftover in leftovers:
        inside = leftover.path.is_relative_to(cache.root)
        output.say(f"{leftover.path.relative_to(cache.root) if inside else leftover.path}: {leftover.reason}")
    verb = "Would remove" if dry_run else "Removed"
    output.say(f"{verb} {output.counted(len(leftovers), 'item')} ({output.size(size)}) from {cache.root}")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False, allow_dash=True))
@click.option("--allow-partial", is_flag=True, help="Export even a cache whose bake failed.")
@options.cache
def export(file: str, allow_partial: bool, cache_dir: str | None, engine: str | None, as_json: bool) -> None:
    """Write the cache to one .tar.gz. With - it goes to stdout, and the report to stderr."""
    from dgprecompile.cache import archive

    cache = _open(cache_dir, engine)
    contents = archive.collect(cache)
    if not allow_partial and (faults := contents.faults()):
        raise BakeError(
            f"{faults[0].rstrip('.')}. Nothing was exported. Bake it again, or pass --allow-partial. If that "
            f"deployment is no longer wanted, delete the file in {cache.outcomes_folder} that names it."
        )
    packed, kernels, piped = archive.pack(contents), len(contents.entries), _is_stdout(file)
    if piped:
        _write_to_stdout(packed)
    else:
        with explained(file):
            write_through(Path(file), packed)
    if missing := contents.lacking():
        shards = any(outcome.state == "shard" for outcome in contents.outcomes)
        log.log(
            logging.INFO if shards else logging.WARNING,
            "the archive lacks %s that its manifests name. That is right for a shard; otherwise bake again first.",
            output.counted(missing, "kernel"),
        )
    if as_json:
        found = {"kernels": kernels, "missing": missing, "manifests": len(contents.manifests), "bytes": len(packed)}
        found["other_kernels"] = len(contents.units)
        checksum = hashlib.sha256(packed).hexdigest()
        output.print_json({"cache_dir": cache.root, "file": Path(file), **found, "sha256": checksum}, err=piped)
    else:
        others = f", and {len(contents.units)} of other JITs," if contents.units else ""
        output.say(
            f"Wrote {output.counted(kernels, 'kernel')}{others} to {file} ({output.size(len(packed))}).", err=piped
        )


def _is_stdout(file: str) -> bool:
    """Also under a name such as /dev/stdout."""
    return file == "-" or (os.path.exists(file) and os.path.samestat(os.stat(file), os.fstat(1)))


def _write_to_stdout(packed: bytes) -> None:
    if sys.__stdout__ is None or os.isatty(1):
        found = "closed" if sys.__stdout__ is None else "a terminal"
        raise InputError(f"stdout is {found}; expected a pipe or a file for the archive. Redirect it, or name a file.")
    with explained("stdout"), open(1, "wb", closefd=False) as stream:
        stream.write(packed)


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(readable=False, allow_dash=True), metavar="FILE...")
@click.option("--force", is_flag=True, help="Import even what this DeepGEMM and nvcc would not hit.")
@click.option("--allow-partial", is_flag=True, help="Import even an archive whose bake failed.")
@options.cache
def import_archives(
    files: tuple[str, ...], force: bool, allow_partial: bool, cache_dir: str | None, engine: str | None, as_json: bool
) -> None:
    """Check archives from `export`, and add their kernels to the cache. - reads one from stdin."""
    from dgprecompile.cache import archive
    from dgprecompile.pipeline import importing

    cache = _open(cache_dir, engine)
    if files.count("-") > 1 or ("-" in files and sys.stdin.isatty()):
        raise InputError("- stands for one archive on stdin. Give it once, and pipe the archive in.")
    archives = [archive.read(sys.stdin.buffer if file == "-" else Path(file)) for file in files]
    for file, contents in zip(files, archives, strict=True):
        name = "the archive on stdin" if file == "-" else file
        if not allow_partial and (faults := contents.faults()):
            raise BakeError(
                f"in {name}, {faults[0].rstrip('.')}. Nothing was imported. Bake and export it again, or pass "
                "--allow-partial."
            )
        if not force:
            importing.check_compatible(contents, name)
    done = importing.publish(cache, archives)
    if as_json:
        output.print_json({"cache_dir": cache.root, **done._asdict()})
    else:
        kernels = output.counted(done.kernels, "kernel")
        output.say(f"{kernels}: {done.imported} imported, {done.cached} already there. Cache: {cache.root}")
        if done.other_kernels:
            output.say(f"{done.other_kernels} of other JITs: {done.other_imported} imported.")


COMMANDS = (status, doctor, prune, export, import_archives)
