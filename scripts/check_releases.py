"""Installs the newest release of each engine, and runs a small bake, a rehearsal and the plugin on it.

python -m scripts.check_releases [ENGINE | ENGINE==VERSION]... [--folder DIR] [--record]

It needs nvcc and g++, no GPU, and about 12 GB for each release. Where pip cannot install one of the engine's own pins,
it takes the nearest older version, and says so. The status is 1 if any step failed.
"""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import click

from dgprecompile.dry_device.library import lacking_functions
from dgprecompile.engines import ENGINES, find_library
from dgprecompile.engines.tested import TESTED_FILE, Release, numbers, read_results
from dgprecompile.host.library import torch_version
from scripts.live_server import OFFLINE
from scripts.release_install import ROOT, Installed, install

MANUAL = ROOT / "docs" / "tested.md"
TABLE = re.compile(r"^\| release \| torch \|.*\n(?:\|.*\n)+", re.MULTILINE)

# DeepGEMM maps another process's memory with these, for MegaMoE. `cuBLASLt` is a word in its messages.
_NEVER_CALLED = re.compile(
    r"cuMem(AddressFree|AddressReserve|GetAllocationGranularity|ImportFromShareableHandle|Map|Release|SetAccess|Unmap)"
    r"|cuBLASLt"
)

# A dense FP8 model with few kernels.
_MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 1024,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"},
}

# Short steps, and as few as can be of FlashInfer's modules, each of which takes minutes to build.
_FLAGS = {
    "sglang": "--attention-backend=triton --sampling-backend=pytorch --cuda-graph-backend-decode=disabled "
    "--cuda-graph-backend-prefill=disabled --chunked-prefill-size=32 --max-running-requests=2 --context-length=256",
    "vllm": "--attention-backend=TRITON_ATTN --max-num-batched-tokens=32 --max-num-seqs=2 --max-model-len=256",
}
_MAX_M = "32"
_VARIABLES = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
}


def describe_stack() -> None:
    """Runs in an engine's Python. It prints the versions there, and the functions that the dry device should have."""
    library = find_library(None)
    lacking = sorted(name for name in lacking_functions(library) if not _NEVER_CALLED.fullmatch(name))
    print(
        json.dumps(
            {"torch": (torch_version() or "").partition("+")[0], "deep_gemm": library.version, "lacking": lacking}
        )
    )


def _steps(engine: str, folder: Path) -> dict[str, list[str]]:
    """The arguments of the engine's Python, in order."""
    model, cache, flags = str(folder / "model"), str(folder / "jit"), _FLAGS[engine].split()
    where = [f"--engine={engine}", "--gpu=h200", f"--cache-dir={cache}"]
    deployment = [*where, f"--model={model}", f"--max-m={_MAX_M}", *flags]
    return {
        "doctor": ["dgprecompile", "doctor", *where],
        "plan": ["dgprecompile", "plan", *deployment],
        "rehearsal": ["dgprecompile", "plan", "--from-engine", *deployment],
        "bake": ["dgprecompile", "bake", "--from-engine", *deployment],
        "verify": ["dgprecompile", "verify", "--from-engine", *deployment],
        "plugin": ["scripts.dry_server", cache, model, "h200", *flags],
        "bake --all-jits": ["dgprecompile", "bake", "--all-jits", *deployment],
        "verify --all-jits": ["dgprecompile", "verify", "--all-jits", *deployment],
    }


def check(engine: str, installed: Installed, folder: Path) -> Release:
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(_MODEL))
    variables = {**os.environ, **OFFLINE, **_VARIABLES, "HOME": str(folder), "DGPRECOMPILE_MAX_M": _MAX_M}
    # The engine was installed without bytecode, and each step would compile all its Python again.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)

    def run(*arguments: str) -> subprocess.CompletedProcess[str]:
        command = [str(installed.python), *arguments]
        return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)

    described = run("-c", "from scripts.check_releases import describe_stack; describe_stack()")
    if described.returncode:
        click.echo(f"  FAILED   finding DeepGEMM\n{described.stderr[-3000:]}")
        return Release(engine, installed.version, "", "", installed.replaced, ["finding DeepGEMM"])
    stack = json.loads(described.stdout)
    failed = ["CUDA functions"] if stack["lacking"] else []
    lacking = f": the dry device lacks {', '.join(stack['lacking'])}" if failed else ""
    click.echo(f"  {'FAILED' if failed else 'ok':<8} CUDA functions{lacking}")
    for name, arguments in _steps(engine, folder).items():
        started, done = time.monotonic(), run("-m", *arguments)
        click.echo(f"  {'FAILED' if done.returncode else 'ok':<8} {name}, in {time.monotonic() - started:.0f} s")
        if done.returncode:
            failed.append(name)
            click.echo((done.stdout + done.stderr)[-5000:])
    return Release(engine, installed.version, stack["torch"], stack["deep_gemm"], installed.replaced, failed)


def _replacements(replaced: dict[str, str | None]) -> str:
    return ", ".join(f"`{pin}` ({version or 'left out'})" for pin, version in replaced.items()) or "none"


def table(releases: Iterable[Release]) -> str:
    rows = [["release", "torch", "DeepGEMM", "pins that did not install, and what stood in", "result"]]
    for release in releases:
        result = f"failed: {', '.join(release.failed)}" if release.failed else "passed"
        title = f"{ENGINES[release.engine].title} {release.version}"
        rows.append([title, release.torch, release.deep_gemm, _replacements(release.replaced), result])
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---" * len(rows[0]) + "|\n", *body])


def record(release: Release) -> None:
    others = [other for other in read_results() if other[:2] != release[:2]]
    releases = sorted([*others, release], key=lambda release: (release.engine, numbers(release.version)))
    TESTED_FILE.write_text("".join(json.dumps(release._asdict()) + "\n" for release in releases))
    MANUAL.write_text(TABLE.sub(lambda _: table(releases), MANUAL.read_text()))


@click.command(help=__doc__)
@click.argument("wanted", nargs=-1)
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), help="Keep the environments here.")
@click.option("--record", "recording", is_flag=True, help="Write the results into the manual, and for `doctor`.")
def main(wanted: tuple[str, ...], folder: Path | None, recording: bool) -> None:
    for name in wanted:
        if not re.fullmatch(rf"({'|'.join(ENGINES)})(==[\w.+]+)?", name):
            raise click.UsageError(f"found {name!r}; expected {' or '.join(ENGINES)}, perhaps with ==VERSION.")
    failed = []
    for name in wanted or ENGINES:
        engine = name.partition("==")[0]
        click.echo(f"Installing {name}")
        with tempfile.TemporaryDirectory(prefix="dgprecompile-release-") as scratch:
            try:
                installed = install(name, (folder or Path(scratch)).absolute())
            except click.ClickException as error:  # the other releases are still worth a try
                click.echo(f"  FAILED   {error.message}")
                failed.append(name)
                continue
            title = f"{ENGINES[engine].title} {installed.version}"
            click.echo(f"{title}; pins that did not install: {_replacements(installed.replaced)}")
            release = check(engine, installed, Path(scratch))
        failed += [title] if release.failed else []
        if recording:
            record(release)
    if failed:
        raise click.ClickException(f"{' and '.join(failed)} failed")


if __name__ == "__main__":
    main()
