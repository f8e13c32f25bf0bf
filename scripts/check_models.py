"""Bakes one config of each architecture with --all-jits and the engine's default backends, and counts how each ended.

python -m scripts.check_models CONFIG... --root DIR [--gpu h200 --gpu b200] [--build-seconds 600]

Run it with an engine's own Python. A CONFIG is a config.json, or a folder that has one. Of those of one architecture,
the first in block FP8 is taken, or else the first. One that has blocks where they seldom fit is the last
choice. It runs on 8 ranks, or on the most that its heads and blocks can be divided by. If the engine finds another size
uneven, it runs on one.
DIR keeps the caches and each result, so each distinct build runs once, even one that was stopped, and an interrupted
run goes on where it was. Delete a result to try that model again.
"""

import json
import math
import os
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import click

from dgprecompile.engines import choose_engine
from dgprecompile.models.config import Config
from dgprecompile.models.model import fp8_encoders
from dgprecompile.models.source import load_config
from scripts.live_server import OFFLINE

_SERVERS = {"sglang": ("sglang", "serve", "--model-path"), "vllm": ("vllm", "serve")}
_STOPPED = re.compile("the rehearsal of .* failed")
_UNEVEN = re.compile("divisible|divide")
_STOPPED_BUILD = "stopped after "
# What these cannot start without, by a glob of the engine, the GPU and the architecture.
_NEEDS = {
    "sglang-*-MiMoV2FlashForCausalLM": "--trust-remote-code",
    "sglang-h200-KimiK3*": "--tp 32 --ep-size 32 --pp-size 2 --nnodes 8",
    "sglang-b200-KimiK3*": "--tp 16 --ep-size 16 --nnodes 2",
    "sglang-*-Qwen3_5MoeForCausalLM": "--tp 16 --pp-size 2 --nnodes 4",
}


def one_of_each(paths: tuple[Path, ...]) -> dict[str, Path]:
    """A config for each architecture."""
    configs = {path: load_config(str(path)) for path in paths}
    ordered = sorted(configs, key=lambda path: (_has_uneven_blocks(configs[path]), not _block(configs[path].data)))
    return dict(sorted({configs[path].data["architectures"][0]: path for path in reversed(ordered)}.items()))


def _block(config: Mapping[str, Any]) -> int | None:
    """The rows of a weight that share a scale, if the model is in block FP8."""
    found = re.search(r'"weight_block_size": \[(\d+)', json.dumps(config))
    return int(found[1]) if found else None


def _has_uneven_blocks(config: Config) -> bool:
    """Whether it leaves a tower, or the few rows of linear attention's gates, in block FP8."""
    text = json.dumps(config.data)
    has_gates = "linear_num_value_heads" in text and "in_proj_b" not in text
    return bool(fp8_encoders(config) or (has_gates and _block(config.data)))


def rank_counts(model: Path) -> list[int]:
    """The numbers of ranks to try, the most first. It takes an engine half a minute to refuse one."""
    config = load_config(str(model)).data
    text = config.get("text_config", config)
    blocks = (text.get("moe_intermediate_size") or text.get("intermediate_size") or 0) // (_block(config) or 1)
    return sorted({math.gcd(8, blocks, text.get("num_attention_heads", 0)), 1}, reverse=True)


def bake(engine: str, model: Path, gpu: str, flags: list[str], variables: dict[str, str]) -> dict[str, Any]:
    """Bake one model, and say how it ended: `refused`, `stopped` part way, or `ended`, with or without gaps."""
    words = [sys.executable, "-m", "dgprecompile", "bake", "--all-jits", "--allow-partial", "--json", "--max-m=1"]
    words += [f"--gpu={gpu}", "--", *_SERVERS[engine], str(model.resolve()), *flags]
    started = time.monotonic()
    done = subprocess.run(words, env={**os.environ, **OFFLINE, **variables}, capture_output=True, text=True)
    seconds = round(time.monotonic() - started)
    if done.returncode:
        verdict = "refused" if done.returncode == 2 else "stopped"
        return {"verdict": verdict, "seconds": seconds, "why": [done.stderr.rpartition("error: ")[2]], "builds": []}
    gaps = json.loads(done.stdout)["gaps"]
    why, builds = ([gap for gap in gaps if (_STOPPED_BUILD in gap) == is_build] for is_build in (False, True))
    verdict = "stopped" if any(map(_STOPPED.search, why)) else "ended with gaps" if why else "ended"
    return {"verdict": verdict, "seconds": seconds, "why": why, "builds": builds}


def _without_stopped_builds(results: Path) -> dict[str, str]:
    """The variables with which a bake leaves out the builds that any earlier result has as stopped."""
    stopped = {gap for file in results.iterdir() for gap in json.loads(file.read_text())["builds"]}
    paths = [str(Path(__file__).with_name("stopped_builds")), os.environ.get("PYTHONPATH")]
    return {"CHECK_MODELS_STOPPED": json.dumps(sorted(stopped)), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


@click.command(help=__doc__)
@click.argument("configs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--root", type=click.Path(file_okay=False, path_type=Path), required=True)
@click.option("--gpu", "gpus", multiple=True, default=("h200", "b200"), show_default=True)
@click.option("--flags", default="", help="More flags for the server.")
@click.option("--build-seconds", default=600, show_default=True, help="Stop a longer build. 0 only lists the builds.")
def main(configs: tuple[Path, ...], root: Path, gpus: tuple[str, ...], flags: str, build_seconds: int) -> None:
    engine, verdicts, builds = choose_engine(None).name, Counter[str](), set[str]()
    variables = {"DGPRECOMPILE_CACHE_ROOT": str(root.resolve()), "DGPRECOMPILE_BUILD_TIMEOUT": str(build_seconds)}
    (results := root / "results").mkdir(parents=True, exist_ok=True)
    for gpu in gpus:
        for architecture, model in one_of_each(configs).items():
            if not (file := results / f"{engine}-{gpu}-{architecture}.json").exists():
                needed = next((words for glob, words in _NEEDS.items() if fnmatch(file.stem, glob)), "")
                variables |= _without_stopped_builds(results) if build_seconds else {}
                for ranks in rank_counts(model):
                    words = [f"--tensor-parallel-size={ranks}", *shlex.split(f"{needed} {flags}")]
                    result = bake(engine, model, gpu, words, variables)
                    if not any(map(_UNEVEN.search, result["why"])):
                        break
                file.write_text(json.dumps({**result, "ranks": ranks}, indent=1))
            result = json.loads(file.read_text())
            verdicts[result["verdict"]] += 1
            builds.update(result["builds"])
            why = " ".join(" ".join(result["why"]).split())
            click.echo(f"{result['verdict']}: {architecture} on {gpu}, in {result['seconds']} s. {why}")
    click.echo(", ".join(f"{number} {verdict}" for verdict, number in verdicts.most_common()))
    click.echo(f"{len(builds)} builds were stopped after {build_seconds} s")
    if verdicts["stopped"]:
        raise click.ClickException("a rehearsal did not get to its end")


if __name__ == "__main__":
    main()
