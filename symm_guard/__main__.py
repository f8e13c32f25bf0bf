"""The command line: `torchrun --nproc-per-node N -m symm_guard check`, or `tune`."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import click

from symm_guard.all_reduce import MOST_BYTES, SIZES, TunedAllReduce
from symm_guard.errors import PeerError, SymmGuardError

_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout, from rank 0.")
_timeout = click.option("--timeout", type=click.FloatRange(1, 1e6), default=120, help="Seconds to wait for a rank.")


@click.group()
def main() -> None:
    """Tools for NCCL symmetric memory, and a tuned all-reduce."""


def _fail(message: str, status: int) -> NoReturn:
    """Exit at once: Python's own exit would wait for a GPU or a thread that hangs."""
    click.echo(f"symm_guard: error: {message}", err=True)
    os._exit(status)


@contextmanager
def _process_group(command: str, timeout: float) -> Iterator[bool]:
    """Join torchrun's ranks, over NCCL or else gloo. Gives whether they are on GPUs."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        _fail(f"found no RANK and WORLD_SIZE. Start it with `torchrun --nproc-per-node N -m symm_guard {command}`.", 2)
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        _fail(f"torch cannot be imported ({error}). Use the server's own Python.", 3)
    on_gpu, device = torch.cuda.is_available(), None
    if on_gpu:
        count = torch.cuda.device_count()
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count and "NCCL_HOSTID" not in os.environ:
            _fail(f"found {count} GPUs for {os.environ['LOCAL_WORLD_SIZE']} ranks. Lower --nproc-per-node.", 2)
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)
        torch.cuda.set_device(device)
    patience = timedelta(seconds=timeout + 5)  # so that our own time-out, which says more, comes first
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=patience, device_id=device)
    try:
        yield on_gpu
    except SymmGuardError as error:
        _fail(str(error), 1 if isinstance(error, PeerError) else 3)
    dist.destroy_process_group()


@main.command()
@_json
@_timeout
def check(as_json: bool, timeout: float) -> None:
    """Check that ranks can coordinate, and that the guard keeps symmetric pools in step."""
    with _process_group("check", timeout) as on_gpu:
        from symm_guard.check import Preflight

        preflight = Preflight(timeout)
        outcomes = [*preflight.coordination(), *(preflight.memory() if on_gpu else ())]
        passed = all(outcome.passed for outcome in outcomes)
        scope = "coordination and symmetric memory"
        scope = scope if on_gpu else "only the coordination, over gloo, since there is no GPU"
        if preflight.rank == 0 and as_json:
            checks, timings = ([each._asdict() for each in found] for found in (outcomes, preflight.timings))
            click.echo(json.dumps({"ok": passed, "checked": scope, "checks": checks, "timings": timings}))
        elif preflight.rank == 0:
            for outcome in outcomes:
                click.echo(f"{'ok' if outcome.passed else 'FAILED':<7} {outcome.name}: {outcome.detail}")
            for elements, symmetric, plain, _ in preflight.timings:
                click.echo(f"{elements:>8} bfloat16: symmetric {symmetric:8.1f} us, plain {plain:8.1f} us")
            click.echo(f"Checked {scope}.")
        if preflight.timings:
            wins = [timing.elements for timing in preflight.timings if timing.winner == "symmetric"]
            click.echo(f"rank {preflight.rank}: symmetric wins at {wins or 'no size'}, plain at the rest", err=True)
        preflight.gather(None)
    sys.exit(0 if passed else 1)


def _whole_vectors(context: click.Context, option: click.Parameter, sizes: tuple[int, ...]) -> tuple[int, ...]:
    for size in sizes:
        if size % 16:
            raise click.BadParameter(f"found {size}; expected a multiple of 16 bytes.")
    return sizes or SIZES


@main.command()
@click.option("--table-dir", type=click.Path(file_okay=False), help="Where tables are. Default: ~/.cache/symm_guard.")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    default="bfloat16",
    help="The type that is timed. Default: bfloat16.",
)
@click.option(
    "--size",
    "sizes",
    type=click.IntRange(16, MOST_BYTES),
    multiple=True,
    callback=_whole_vectors,
    metavar="BYTES",
    help="A message size; repeatable. Default: the powers of two from 512 B to 8 MiB.",
)
@click.option(
    "--candidate",
    "candidates",
    multiple=True,
    default=["*"],
    metavar="PATTERN",
    help="Try only these beside plain NCCL, such as 'packet/*'; repeatable.",
)
@click.option("--symmetric/--no-symmetric", default=True, help="Whether to try NCCL in the symmetric pool.")
@click.option("--retune", is_flag=True, help="Tune even if there is a table.")
@_json
@_timeout
def tune(as_json: bool, dtype: str, table_dir: str | None, **options: Any) -> None:
    """Find the fastest all-reduce for each message size, and store the table. A stored one is only loaded."""
    logging.getLogger("symm_guard.all_reduce").disabled = True  # its notes are printed below
    with _process_group("tune", options["timeout"]):
        import torch

        with TunedAllReduce(dtype=getattr(torch, dtype), table_dir=table_dir or None, **options) as tuned:
            if torch.distributed.get_rank() == 0:
                click.echo(_as_json(tuned) if as_json else _as_text(tuned))
    sys.exit(3 if tuned.table and not tuned.file else 0)


def _as_json(tuned: TunedAllReduce) -> str:
    rows = [{**row._asdict(), "gain": row.gain} for row in tuned.table]
    file = tuned.file and str(tuned.file)
    return json.dumps({"table": rows, "loaded": tuned.loaded, "file": file, "notes": tuned.notes})


def _as_text(tuned: TunedAllReduce) -> str:
    lines = [f"{'size':>9}  {'winner':<24}{'time':>13}  gain over plain"] * bool(tuned.table)
    for row in tuned.table:
        unit, name = next(each for each in ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")) if row.size % each[0] == 0)
        lines.append(f"{row.size // unit:>5} {name:<3}  {row.winner:<24}{row.time_us:>10.1f} us  {row.gain or 1:.2f}x")
    lines += tuned.notes
    if tuned.file:
        lines.append(f"Loaded {tuned.file}, and timed nothing." if tuned.loaded else f"Stored {tuned.file}.")
    return "\n".join(lines)


if __name__ == "__main__":
    main(prog_name="symm_guard")
