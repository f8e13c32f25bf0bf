"""The command line: `torchrun --nproc-per-node N -m symm_guard check`."""

import json
import os
import sys
from datetime import timedelta

import click

from symm_guard.errors import PeerError, SymmGuardError


@click.group()
def main() -> None:
    """Tools for NCCL symmetric memory."""


def _fail(message: str, status: int) -> None:
    click.echo(f"symm_guard: error: {message}", err=True)
    sys.exit(status)


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout, from rank 0.")
@click.option("--timeout", type=click.FloatRange(1), default=120, help="Seconds to wait for a rank.")
def check(as_json: bool, timeout: float) -> None:
    """Check that ranks can coordinate, and that the guard keeps symmetric pools in step."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        _fail("found no RANK and WORLD_SIZE. Start it with `torchrun --nproc-per-node N -m symm_guard check`.", 2)
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        _fail(f"torch cannot be imported ({error}). Use the server's own Python.", 3)
    from symm_guard.check import Preflight

    on_gpu, device = torch.cuda.is_available(), None
    if on_gpu:
        count = torch.cuda.device_count()
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count and "NCCL_HOSTID" not in os.environ:
            _fail(f"found {count} GPUs for {os.environ['LOCAL_WORLD_SIZE']} ranks. Lower --nproc-per-node.", 2)
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(seconds=timeout), device_id=device)
    preflight = Preflight(timeout)
    try:
        outcomes = [*preflight.coordination(), *(preflight.memory() if on_gpu else ())]
    except SymmGuardError as error:
        _fail(str(error), 1 if isinstance(error, PeerError) else 3)
    passed = all(outcome.passed for outcome in outcomes)
    scope = "coordination and symmetric memory" if on_gpu else "only the coordination, over gloo, since there is no GPU"
    if preflight.rank == 0 and as_json:
        timings = [{**timing._asdict(), "winner": timing.winner} for timing in preflight.timings]
        click.echo(
            json.dumps({"ok": passed, "checked": scope, "checks": [o._asdict() for o in outcomes], "timings": timings})
        )
    elif preflight.rank == 0:
        for outcome in outcomes:
            click.echo(f"{'ok' if outcome.passed else 'FAILED':<7} {outcome.name}: {outcome.detail}")
        for elements, symmetric, plain in preflight.timings:
            click.echo(f"{elements:>8} bfloat16: symmetric {symmetric:8.1f} us, plain {plain:8.1f} us")
        click.echo(f"Checked {scope}.")
    if preflight.timings:
        wins = [timing.elements for timing in preflight.timings if timing.winner == "symmetric"]
        click.echo(f"rank {preflight.rank}: symmetric wins at {wins or 'no size'}, plain at the rest", err=True)
    preflight.gather(None)
    dist.destroy_process_group()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main(prog_name="symm_guard")
