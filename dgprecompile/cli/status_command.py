"""The command `status`, for a cache or a store."""

import shutil
from collections.abc import Mapping
from typing import Any

import click

from dgprecompile.cache.artifacts import Health
from dgprecompile.cache.manifests import Manifest
from dgprecompile.cli import options, output, picture
from dgprecompile.core.fingerprint import Fingerprint
from dgprecompile.engines import choose_engine
from dgprecompile.pipeline.status import Status, of_store


@click.command()
@options.remote
@options.cache
def status(remote: str | None, cache_dir: str | None, engine: str | None, as_json: bool) -> int:
    """Show what a cache holds, for whom, and what is missing. The status is 1 unless it is whole and can be hit."""
    if store := options.typed_store(remote):
        report, whole = of_store(store)
        output.print_json(report) if as_json else _show_store(report)
        return int(not whole)
    found = Status(options.named_cache(cache_dir, engine), choose_engine(engine).name)
    report, whole = found.report()
    if as_json:
        output.print_json(report)
        return int(not whole)
    output.say(
        f"{report['cache_dir']}: {output.counted(report['kernels'], 'kernel')} ({output.size(report['bytes'])}), "
        f"{report['missing']} missing, {report['corrupt']} corrupt, {report['unclaimed']} in no manifest"
    )
    output.show_counts(report["jits"], found.others.left_to_server)
    for manifest, described in zip(found.manifests, report["bakes"], strict=True):
        _draw(manifest, described, found.health)
    if found.manifests:
        output.say(f"\n{picture.LEGEND}")
    output.bullets("The other JITs are baked for", list(map(_line_for, report["inventories"])))
    output.bullets("Compiled or tuned by live servers", list(map(_line_for, report["learned"])))
    _show_tables(report)
    output.bullets("To be repaired by a bake", report["problems"], most=8)
    output.bullets("Accepted with --allow-partial", report["partial"])
    output.bullets("Elsewhere", report["elsewhere"])
    return int(not whole)


def _line_for(inventory: dict[str, Any]) -> str:
    missed = "".join(f"; will not be hit here: {line}" for line in inventory["differences"][:1])
    size = f"{output.counted(inventory['kernels'], 'kernel')} ({output.size(inventory['bytes'])})"
    return f"{inventory['deployment']}: {size}{missed}"


def _show_tables(report: dict[str, Any]) -> None:
    lines = []
    for table in report["tables"]:
        group = f"{table['ranks']} ranks on {output.counted(table['nodes'], 'node')}"
        versions = ", ".join(f"{name} {version}" for name, version in table["versions"].items())
        mark = "; its ranks shared a GPU, so it stays here" * table["shared_gpu"]
        lines.append(f"{table['name']}: {group}, GPU {table['gpu']}, {table['dtype']} ({versions}){mark}")
    output.bullets("Tuning tables", lines)
    output.bullets("To be tuned again", report["damaged_tables"])


def _draw(manifest: Manifest, described: dict[str, Any], health: Mapping[str, Health]) -> None:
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
        [f"  {each.shape}", str(len(each.sources)), picture.strip(each, health, top, width)] for each in manifest.maps
    ]
    output.table([["  M", "kernels", picture.axis(top, width)], *rows], right=[1])


def _show_store(report: dict[str, Any]) -> None:
    deployments = report["deployments"]
    held = f"{output.counted(len(deployments), 'deployment')} in {output.counted(report['objects'], 'object')}"
    output.say(f"{report['remote']}: {held} ({output.size(report['bytes'])})")
    rows = [["deployment", "engine", "GPU", "DeepGEMM", "nvcc", "build", "kernels", "other JITs", "missing", "size"]]
    for each in deployments:
        made = Fingerprint(**each["environment"])
        counts = [str(each[name]) for name in ("kernels", "other_kernels", "missing")]
        stack = [made.gpu, made.deep_gemm, made.nvcc_release.rpartition(" ")[2].lstrip("V"), each["build"][:8]]
        engine = f"{each['engine']} {each['packages'].get(each['engine'], '')}".strip()
        rows.append([each["deployment"], engine, *stack, *counts, output.size(each["bytes"])])
    if deployments:
        output.table(rows, right=[6, 7, 8, 9])
    if report["format_1_bytes"]:
        output.say(f"v1/ holds {output.size(report['format_1_bytes'])} more, which names no deployments.")
    _show_tables(report)
    output.bullets("To be repaired by a bake", report["problems"], most=8)
