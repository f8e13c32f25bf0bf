"""Times dgprecompile beside the stock sweep and stock nvcc, on the reference workload.

    python -m scripts.benchmark RESULTS.json [ROW ...]

Rows add to RESULTS.json, so the slow ones can run apart, on one machine. Rows that need a GPU are left
out where there is none. `python -m scripts.benchmark_report` turns the results into a table and a chart.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from dgprecompile.core import gpus
from dgprecompile.engines import find_library, find_stack
from dgprecompile.host.gpu import present_gpu
from dgprecompile.host.library import torch_version
from scripts import workload
from scripts.benchmark_steps import CORES, code_digest
from scripts.measure import measure

ROWS = (
    *("cold", "warm", "launch", "stock-warm", "compile", "nvcc", "floor"),
    *("cold-4", "cold-8", "moved", "store", "stock-full", "stock-fast"),
)
_NEED_A_GPU = ("launch", "stock-warm", "stock-full", "stock-fast")


class Bench:
    def __init__(self, folder: Path, remote: str | None) -> None:
        self.folder, self.remote = folder, remote or str(folder / "store")
        self.warm: Path | None = None

    def _contents(self, cache: Path) -> dict[str, Any]:
        cubins = [file.read_bytes() for file in cache.glob("cache/*/kernel.cubin")]
        return {"kernels": len(cubins), "code": code_digest(cubins)}

    def _bake(self, cache: Path, cores: int | None = None, **variables: str) -> dict[str, Any]:
        command = [sys.executable, "-m", "dgprecompile", *workload.OPTIONS, "--engine=sglang", "--gpu=h200", "--json"]
        result = measure([*command, f"--cache-dir={cache}"], {"CUDA_VISIBLE_DEVICES": "", **variables}, cores)
        self.warm = self.warm or cache
        figures = {name: result[name] for name in ("wall_seconds", "cpu_seconds", "host_bytes", "fetched", "reused")}
        return {**figures, **self._contents(cache), "gpu_bytes": 0}

    def _sweep(self, mode: str, cache: Path) -> dict[str, Any]:
        command = [sys.executable, "-m", "scripts.stock_sweep", mode, str(workload.MAX_M), *workload.SHAPES]
        return {**measure(command, {"DG_JIT_CACHE_DIR": str(cache)}), **self._contents(cache)}

    def _step(self, name: str, path: Path) -> dict[str, Any]:
        return measure([sys.executable, "-m", "scripts.benchmark_steps", name, str(path)])

    def run(self, row: str) -> dict[str, Any]:
        empty = Path(tempfile.mkdtemp(dir=self.folder))
        if row.startswith("cold"):
            return self._bake(empty, int(row.partition("-")[2] or CORES))
        if row in ("stock-full", "stock-fast"):
            return self._sweep(row.partition("-")[2], empty)
        if row in ("compile", "nvcc", "floor"):
            kernels = self.folder / "kernels.pickle"
            if not kernels.exists():
                self._step("kernels", kernels)
            return self._step({"compile": "compile_step", "nvcc": "stock_nvcc", "floor": "floor"}[row], kernels)
        if self.warm is None:
            self._bake(self.folder / "warm")
        assert self.warm is not None
        if row == "store":
            self._bake(self.warm, None, DGPRECOMPILE_REMOTE=self.remote)
            return self._bake(empty, None, DGPRECOMPILE_REMOTE=self.remote)
        if row == "moved":
            shutil.copytree(find_library("sglang").folder, empty / "deep_gemm")
            cache = shutil.copytree(self.warm, empty / "jit")
            result = self._bake(cache, None, PYTHONPATH=os.pathsep.join([str(empty), os.environ.get("PYTHONPATH", "")]))
            for entry in (self.warm / "cache").iterdir() if result["reused"] else ():
                shutil.rmtree(cache / "cache" / entry.name)
            return {**result, **self._contents(cache)}
        if row == "launch":  # watching the memory would slow the timed run
            return {**self._step("launch_memory", self.warm), **self._step("launch", self.warm)}
        return self._bake(self.warm) if row == "warm" else self._sweep("full", self.warm)


def _machine() -> dict[str, Any]:
    gpu, stack = present_gpu(), find_stack("sglang", gpus.KNOWN["h200"])
    cpu = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if "model name" in line
    ]
    return {
        "gpu": gpu.name if gpu else None,
        "cpu": cpu[0] if cpu else os.uname().machine,
        "cores": CORES,
        "torch": torch_version(),
        "deep_gemm": stack.library.version,
        "nvcc": "{}.{}".format(*stack.toolchain.release),
    }


@click.command(help=__doc__)
@click.argument("results", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("rows", nargs=-1, type=click.Choice(ROWS))
@click.option("--remote", metavar="URL", help="An empty store for the row `store`. Default: a temporary folder.")
def main(results: Path, rows: tuple[str, ...], remote: str | None) -> None:
    """A row named more than once runs that often, and the report takes its median."""
    machine = _machine()
    data = json.loads(results.read_text()) if results.exists() else {"machine": machine, "rows": {}}
    if data["machine"] != machine:
        raise click.ClickException(f"{results} is from {data['machine']}, and this is {machine}. Name a new file.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), remote)
        for row in rows or ROWS:
            if (row in _NEED_A_GPU and not machine["gpu"]) or (row[-1].isdigit() and int(row[5:]) >= CORES):
                click.echo(f"{row}: left out on this machine")
                continue
            result = {name: round(v, 3) if isinstance(v, float) else v for name, v in bench.run(row).items()}
            data["rows"].setdefault(row, []).append(result)
            results.write_text(json.dumps(data, indent=1) + "\n")
            click.echo(f"{row}: {json.dumps(result)}")
    codes = {run["code"] for row, runs in data["rows"].items() for run in runs if "code" in run and row != "stock-fast"}
    if len(codes) > 1:
        raise click.ClickException("the rows did not all give the same kernels and machine code")
    if any(run["fetched"] != run["kernels"] for run in data["rows"].get("store", ())):
        raise click.ClickException("the row `store` did not fetch every kernel")


if __name__ == "__main__":
    main()
