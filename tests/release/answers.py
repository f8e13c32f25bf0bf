"""Runs every command with --json. `python -m tests.release.answers FOLDER` prints the outline of each answer."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.release.surface import outline

TINY = "--shape=normal:256x512 --max-m=16 --gpu=h200"
MODEL = "--model=deepseek-ai/DeepSeek-V4-Flash --tp 4 --port 1 --gpu=h200"


def answers(folder):
    cache = folder / "jit"
    (folder / "fleet.toml").write_text('[[deployment]]\nshapes = ["normal:256x512"]\n')
    seen = {}

    def call(name, arguments, tail=""):
        words = [*arguments.split(), "--json", f"--cache-dir={cache}", *tail.split()]
        done = subprocess.run([sys.executable, "-m", "dgprecompile", *words], capture_output=True, text=True)
        seen[name] = {"status": done.returncode, "json": outline(json.loads(done.stdout))}

    call("plan", f"plan {MODEL}")
    call("plan of a fleet", f"plan --deployments={folder}/fleet.toml")
    call("bake", TINY)
    call("run", f"run {TINY}", "-- true")
    call("run with nothing to bake", "run", "-- false")
    call("verify", f"verify {TINY}")
    call("doctor", "doctor")
    call("export", f"export {folder}/cache.tar.gz")
    shutil.rmtree(min((cache / "cache").iterdir()))
    call("status of an incomplete cache", "status")
    call("verify of an incomplete cache", f"verify {TINY}")
    call("import", f"import {folder}/cache.tar.gz")
    call("status", "status")
    (cache / "dgprecompile" / "quarantine" / "entry").mkdir(parents=True)
    call("prune", "prune")
    call("bad input", "plan --shape=normal")
    cache = folder / "fleet.toml" / "jit"
    call("a cache that cannot be written", TINY)
    return seen


if __name__ == "__main__":
    print(json.dumps(answers(Path(sys.argv[1])), indent=1))
