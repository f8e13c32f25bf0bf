"""The project as others meet it: its wheel, and its examples for CI."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.dgprecompile.configs import TOY, write
from tests.support import ROOT, TINY, engine_python, entries, forbidden_nvcc, run

FLEET = ROOT / "scripts" / "fleet"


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


def shell(script, folder, python=sys.executable, **env):
    path = f"{Path(python).parent}:{os.environ['PATH']}"
    return run("sh", "-ec", script, cwd=folder, env={"PATH": path, "PYTHONPATH": ROOT, **env}).ok()


def dockerfile_commands(name="Dockerfile"):
    text = (ROOT / "scripts" / name).read_text().replace("\\\n", "")
    return re.findall(r"^RUN (.*-m dgprecompile .*)", text, re.MULTILINE)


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
        assert shell(echo, tmp_path, MODEL="m", GPU="g", FLAGS=flags).out.splitlines()[7:] == words


@pytest.mark.parametrize(("name", "engine"), [("Dockerfile", "sglang"), ("Dockerfile.vllm", "vllm")])
def test_the_dockerfiles_commands_pass_with_their_defaults(name, engine, tmp_path):
    commands, text = dockerfile_commands(name), (ROOT / "scripts" / name).read_text()
    assert [re.search(r"-m dgprecompile (\w+)", command)[1] for command in commands] == ["bake", "verify"]
    [variable] = re.findall(r"^ENV (\w+)=/opt/deep_gemm", text, re.MULTILINE)
    defaults = dict(re.findall(r'^ARG (\w+)="?([^"\n]*)', text, re.MULTILINE))
    env = {**defaults, "FLAGS": defaults["FLAGS"] + " --max-m 1", variable: tmp_path / "jit"}
    for command in commands:
        assert "rehearsing" not in shell(command, tmp_path, engine_python(engine), **env).err
    assert entries(tmp_path / "jit")


def container_of(name, key):
    """Its script and its variables, once the object has been checked against Kubernetes' own schema."""
    found = yaml.safe_load((FLEET / name).read_text())
    kubernetes_validate.validate(found, "1.35", strict=True)
    [container] = found["spec"]["template"]["spec"][key]
    return container["args"][0], {variable["name"]: variable["value"] for variable in container["env"]}


def test_the_schedulers_fill_a_store_for_the_init_container(tmp_path):
    model, store = write(tmp_path, TOY, hidden_size=256, head_dim=128), tmp_path / "store"
    (tmp_path / "fleet.toml").write_text('[[deployment]]\nmodel = "model"\nflags = "--tp 2"\ngpu = "h200"\nmax_m = 8\n')
    script, env = container_of("indexed-job.yaml", "containers")
    env |= {"SHARDS": 2, "DEPLOYMENTS": "fleet.toml", "DGPRECOMPILE_REMOTE": store}
    shell(script, tmp_path, **env, JOB_COMPLETION_INDEX=0, SGLANG_DG_CACHE_DIR=tmp_path / "pod")
    shell(f"sh {FLEET}/array.sbatch fleet.toml {store}", tmp_path, SLURM_ARRAY_TASK_ID=2, SLURM_ARRAY_TASK_COUNT=2)

    script, env = container_of("init-container.yaml", "initContainers")
    env |= {"MODEL": model, "DGPRECOMPILE_REMOTE": store, "SGLANG_DG_CACHE_DIR": tmp_path / "jit"}
    done = shell(script.replace("--tp 2", "--tp 2 --max-m 8"), tmp_path, **env, **forbidden_nvcc(tmp_path))
    kernels = len(entries(tmp_path / "jit"))
    assert f"0 compiled, {kernels} cached, {kernels} fetched" in done.out


def test_the_workflows_commands(tmp_path):
    jobs = yaml.safe_load((ROOT / "scripts" / "github-workflow.yml").read_text())["jobs"]
    (tmp_path / "fleet.toml").write_text('[[deployment]]\nshapes = ["normal:256x512"]\nmax_m = 16\ngpu = "h200"\n')
    env = {"DEPLOYMENTS": "fleet.toml", "GITHUB_OUTPUT": tmp_path / "output"}
    # With two kernels and three shards, at least one shard has nothing to compile.
    for job, shard in (("bake", "1/3"), ("bake", "2/3"), ("bake", "3/3"), ("merge", "all")):
        for step in jobs[job]["steps"]:
            if "dgprecompile" in step.get("run", ""):
                shell(step["run"], tmp_path, SHARD=shard, SGLANG_DG_CACHE_DIR=tmp_path / shard, **env)
    assert len(set((tmp_path / "output").read_text().split())) == 3
    assert len(entries(tmp_path / "all")) == 2 and (tmp_path / "deep-gemm-cache.tar.gz").exists()
