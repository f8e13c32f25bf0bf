"""Starts the installed engine on the dry device with the plugin on, and checks that it is served from a baked cache.

python -m scripts.dry_server CACHE MODEL GPU FLAG...

The engine loads dummy weights, warms up and serves requests, as in a rehearsal. Here DeepGEMM has the real nvcc, and
a copy of the real cache.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import choose_engine, find_stack
from dgprecompile.engines.rank import Rerun
from dgprecompile.host.processes import ChildProcesses, python_path


def _events(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def serve(children: ChildProcesses, cache: Path, model: Path, gpu: str, flags: list[str]) -> str:
    """Returns all that the engine printed."""
    folder, engine = children.folder, choose_engine(None).name
    stack = find_stack(engine, gpus.parse(gpu))
    job = {"engine": engine, "words": flags, "model": str(model), "draft": None, "adapters": [], "rank": 0}
    job["has_own_config"] = False
    (folder / "job").write_text(json.dumps({**job, "events": str(folder / "steps"), "thorough": False, "builds": None}))
    variables = {
        **engine_environment(children, stack),
        **dict.fromkeys(("DGPRECOMPILE", "DGPRECOMPILE_STRICT", "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"), "1"),
        "CUDA_HOME": stack.toolchain.home,
        "DGPRECOMPILE_EVENTS": str(folder / "events"),
        # A rehearsal may write only to its own folder.
        "DG_JIT_CACHE_DIR": str(shutil.copytree(cache, folder / "jit")),
        "HOME": str(folder),
        "PATH": os.pathsep.join([os.environ["PATH"], os.path.dirname(sys.executable)]),
        "PYTHONPATH": python_path(),
    }
    command: list[str | Path] = [sys.executable, "-m", "dgprecompile.rehearsal.stage", folder / "job"]
    log = children.run(command, env=variables)[1]
    # SGLang sets variables as it resolves its flags, and starts its ranks with them.
    reruns = [Rerun(*step["rerun"]) for step in _events(folder / "steps") if "rerun" in step]
    if reruns and reruns[0].variables:
        (folder / "steps").unlink()
        log = children.run(command, env={**variables, **reruns[0].variables})[1]
    return log


def main() -> None:
    cache, model, gpu, *flags = sys.argv[1:]
    baked = set(os.listdir(Path(cache, "cache")))
    with ChildProcesses() as children:
        log = serve(children, Path(cache), Path(model).absolute(), gpu, flags)
        steps, events = _events(children.folder / "steps"), _events(children.folder / "events")
        compiled = set(os.listdir(children.folder / "jit" / "cache")) - baked
    loaded = sum(event["loaded"] for event in events if event["event"] == "load")
    faults = {
        "the engine did not serve every request": {"step": "done"} not in steps,
        "the plugin loaded no kernel": not loaded,
        "the plugin baked, missed or fell back": any(event["event"] != "load" for event in events),
        "a hook of the plugin's is gone": "may not be counted" in log,
        "no kernel was launched": not any(step.get("entries") for step in steps),
        f"it compiled {', '.join(sorted(compiled))}": bool(compiled),
    }
    if any(faults.values()):
        sys.exit(f"{log[-4000:]}\n{'; '.join(fault for fault, found in faults.items() if found)}")
    print(f"the plugin loaded {loaded} of {len(baked)} kernels, and nothing was compiled")


if __name__ == "__main__":
    main()
