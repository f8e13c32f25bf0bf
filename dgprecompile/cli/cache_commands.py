"""status, doctor, prune, export and import."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from dgprecompile.cache.holdings import Holdings, holdings
from dgprecompile.cache.manifests import Manifest
from dgprecompile.cli import options, output, picture
from dgprecompile.core.errors import SetupError
from dgprecompile.core.gpus import KNOWN
from dgprecompile.engines import choose_engine, find_stack
from dgprecompile.pipeline.folders import caches_elsewhere, open_cache
from dgprecompile.planning.planner import choose_gpu


def _describe(manifest: Manifest, held: Holdings, engine: str) -> dict[str, Any]:
    try:
        differences = find_stack(engine, KNOWN["h200"]).fingerprint.differences(manifest.fingerprint, gpu=False)
    except SetupError:
        differences = []
    states = [held.health[entry].state for entry in manifest.sources]
    return {
        "deployment": manifest.deployment,
        "environment": asdict(manifest.fingerprint),
        "differences": differences,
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
    """Show what a cache holds, for whom, and what is missing."""
    cache = open_cache(cache_dir, engine)
    held = holdings(cache)
    bakes = [_describe(manifest, held, choose_engine(engine).name) for manifest in held.manifests]
    problems = [f"{entry}: {health.reason or 'missing'}" for entry, health in held.health.items() if not health.usable]
    problems += [f"{path} {problem}" for path, problem in held.unusable_manifests.items()]
    kernels, missing, corrupt = held.count("sound", "native"), held.count("missing"), held.count("corrupt")
    elsewhere = [] if kernels else caches_elsewhere(cache)
    if as_json:
        counts = {"kernels": kernels, "missing": missing, "corrupt": corrupt, "unclaimed": len(held.unclaimed)}
        details = {"bytes": held.size, "bakes": bakes, "problems": problems, "elsewhere": elsewhere}
        output.print_json({"cache_dir": cache.root, **counts, **details})
    else:
        output.say(
            f"{cache.root}: {output.counted(kernels, 'kernel')} ({output.size(held.size)}), {missing} missing, "
            f"{corrupt} corrupt, {len(held.unclaimed)} in no manifest"
        )
        for manifest, described in zip(held.manifests, bakes, strict=True):
            _draw(manifest, described, held)
        if bakes:
            output.say(f"\n{picture.LEGEND}")
        output.bullets("To be repaired by a bake", problems, most=8)
        output.bullets("Elsewhere", elsewhere)
    return 1 if missing or corrupt else 0


@click.command()
@options.gpu
@options.cache
def doctor(gpu: str | None, cache_dir: str | None, engine: str | None, as_json: bool) -> int:
    """Check torch, DeepGEMM, nvcc, the GPU and the cache folder, with a real compile."""
    from dgprecompile.pipeline.doctor import diagnose

    checks = []
    for check in diagnose(choose_engine(engine).name, choose_gpu(gpu), open_cache(cache_dir, engine)):
        checks.append(check)
        if not as_json:
            output.say(f"{check.status:<8} {check.name:<14} {check.detail}")
    healthy = all(check.status != "failed" for check in checks)
    if as_json:
        output.print_json({"ok": healthy, "checks": [check._asdict() for check in checks]})
    return 0 if healthy else SetupError.exit_status


@click.command()
@click.option("--unused", is_flag=True, help="Also remove kernels that no manifest needs, DeepGEMM's own included.")
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
@options.cache
def prune(unused: bool, dry_run: bool, cache_dir: str | None, engine: str | None, as_json: bool) -> None:
    """Remove what stopped bakes and repairs left behind."""
    from dgprecompile.cache.prune import find_leftovers, remove

    cache = open_cache(cache_dir, engine)
    leftovers = find_leftovers(cache, unused)
    if not dry_run:
        remove(cache, leftovers)
    size = sum(leftover.size for leftover in leftovers)
    if as_json:
        found = {"removed": 0 if dry_run else len(leftovers), "bytes": size, "items": list(map(asdict, leftovers))}
        output.print_json({"cache_dir": cache.root, "dry_run": dry_run, **found})
        return
    for leftover in leftovers:
        output.say(f"{leftover.path.relative_to(cache.root)}: {leftover.reason}")
    verb = "Would remove" if dry_run else "Removed"
    output.say(f"{verb} {output.counted(len(leftovers), 'item')} ({output.size(size)}) from {cache.root}")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, readable=False, path_type=Path))
@options.cache
def export(file: Path, cache_dir: str | None, engine: str | None, as_json: bool) -> None:
    """Write the cache to one .tar.gz."""
    from dgprecompile.cache import archive

    cache = open_cache(cache_dir, engine)
    contents = archive.collect(cache)
    checksum, kernels = archive.write(contents, file), len(contents.entries)
    if as_json:
        found = {"kernels": kernels, "manifests": len(contents.manifests), "bytes": file.stat().st_size}
        output.print_json({"cache_dir": cache.root, "file": file, **found, "sha256": checksum})
    else:
        output.say(f"Wrote {output.counted(kernels, 'kernel')} to {file} ({output.size(file.stat().st_size)}).")


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path), metavar="FILE...")
@click.option("--force", is_flag=True, help="Import even what this DeepGEMM and nvcc would not hit.")
@options.cache
def import_archives(
    files: tuple[Path, ...], force: bool, cache_dir: str | None, engine: str | None, as_json: bool
) -> None:
    """Check archives from `export`, and add their kernels to the cache."""
    from dgprecompile.cache import archive
    from dgprecompile.pipeline import importing

    cache = open_cache(cache_dir, engine)
    archives = [archive.read(file) for file in files]
    for file, contents in zip(files, archives, strict=True) if not force else ():
        importing.check_compatible(contents, str(file))
    done = importing.publish(cache, archives)
    if as_json:
        output.print_json({"cache_dir": cache.root, **done._asdict()})
    else:
        kernels = output.counted(done.kernels, "kernel")
        output.say(f"{kernels}: {done.imported} imported, {done.cached} already there. Cache: {cache.root}")


COMMANDS = (status, doctor, prune, export, import_archives)
