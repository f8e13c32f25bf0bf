"""The project as others meet it: its wheel, and its examples for CI."""

import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.recipes import dockerfile_commands, shell
from tests.support import ROOT, TINY, engine_python, entries, run


def test_the_wheel_bakes_from_a_folder_with_a_warmup_py_of_its_own(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__")
    )
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source).ok()
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env").ok()
    python = tmp_path / "env" / "bin" / "python"
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").out.strip())
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl")
    ).ok()
    (home := tmp_path / "user").mkdir()
    (home / "warmup.py").write_text("MINE = True\n")

    def there(*command):
        return run(*command, cwd=home, env={"PYTHONPATH": None})

    (site / "stack.pth").write_text(str(tmp_path / "click-only"))
    shutil.copytree(Path(sysconfig.get_path("purelib"), "click"), tmp_path / "click-only" / "click")
    there(python, "-m", "dgprecompile", *TINY).failed(3, "DeepGEMM is not installed")

    (site / "stack.pth").write_text(sysconfig.get_path("purelib"))
    there(python, "-m", "dgprecompile", *TINY, "--cache-dir=jit").ok()
    assert len(entries(home / "jit")) == 2
    assert "0 compiled" in there(python.with_name("dgprecompile"), *TINY, "--cache-dir=jit").ok().out
    script = (
        "import warmup, dgprecompile as d; print(warmup.MINE, d.__file__, len(d.plan('Qwen/Qwen3-32B-FP8').shapes))"
    )
    assert there(python, "-c", script).ok().out == f"True {site}/dgprecompile/__init__.py 4\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", []),
        ('--tp 8  --a {"b":1} * $(id)', ["--tp", "8", "--a", '{"b":1}', "*", "$(id)"]),
        ('--a {"b": {"c": [1, 2]}} --d={"e": "f g"}', ["--a", '{"b": {"c": [1, 2]}}', '--d={"e": "f g"}']),
        ("""--a '{"b": 1}' --c 'd e'""", ["--a", '{"b": 1}', "--c", "d e"]),
    ],
)
@pytest.mark.quick
def test_the_dockerfile_keeps_json_in_its_flags_whole(flags, words, tmp_path):
    for command in (*dockerfile_commands(), *dockerfile_commands("Dockerfile.vllm")):
        echo = command.replace("python3 -m dgprecompile", "printf '%s\\n'")
        assert shell(echo, tmp_path, MODEL="m", GPU="g", FLAGS=flags).out.splitlines()[8:] == words


@pytest.mark.parametrize(("name", "engine"), [("Dockerfile", "sglang"), ("Dockerfile.vllm", "vllm")])
def test_the_dockerfiles_commands_pass_with_their_defaults(name, engine, tmp_path):
    commands, text = dockerfile_commands(name), (ROOT / "scripts" / name).read_text()
    assert [re.search(r"-m dgprecompile (\w+)", command)[1] for command in commands] == ["bake", "verify"]
    defaults = dict(re.findall(r'^ARG (\w+)="?([^"\n]*)', text, re.MULTILINE))
    env = {**defaults, "FLAGS": defaults["FLAGS"] + " --max-m 1", "DGPRECOMPILE_CACHE_ROOT": tmp_path}
    for command in commands:  # the other JITs are slow for such a model, and are tested with a toy
        by_rules = command.replace("--all-jits", "")
        assert "rehearsing" not in shell(by_rules, tmp_path, engine_python(engine), **env).err
    assert entries(tmp_path / "deep_gemm")
