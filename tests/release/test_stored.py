"""What users stored with a release opens whole. tests/data/RELEASE holds files as that release wrote them."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from dgprecompile.cache import archive
from dgprecompile.cache.manifests import key_for
from dgprecompile.planning.fleet import read_fleets
from tests.support import RELEASED, ROOT, cli, entries, forbidden_nvcc, in_a_mount, run, snapshot

KEYS = ["0b0c84ef0869c4f6", "dd827162c91a57da", "8ed1469c75bf79d6", "17e2446f2625a917", "b64811ab16284515"]


@pytest.mark.quick
def test_an_archive_its_checksums_and_its_manifest(tmp_path):
    where = ["--cache-dir", tmp_path / "jit", "--json"]
    assert cli("import", "--force", RELEASED / "cache.tar.gz", *where).ok().json["imported"] == 2
    status = cli("status", *where).ok().json
    assert [status[key] for key in ("kernels", "missing", "corrupt", "unclaimed")] == [2, 0, 0, 0]
    cli("export", tmp_path / "again.tar.gz", *where).ok()
    assert archive.read(tmp_path / "again.tar.gz") == archive.read(RELEASED / "cache.tar.gz")

    cubin = entries(tmp_path / "jit")[0] / "kernel.cubin"
    cubin.write_bytes(cubin.read_bytes() + b"\0")
    cli("status", *where).failed(1, "does not match its checksum")


@pytest.mark.quick
def test_a_deployments_file_and_a_recording_give_the_same_keys():
    [manifest] = archive.read(RELEASED / "cache.tar.gz").manifests
    plans = read_fleets([RELEASED / "deployments.toml"], {}).plans
    assert [key_for(manifest.fingerprint, plan.requests) for plan in plans] == [f"d4319b45d2c0d768-{k}" for k in KEYS]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Runs the released code itself, out of the project's history."""
    folder = tmp_path_factory.mktemp("release")
    if not shutil.which("git") or run("git", "archive", "-o", folder / "tar", RELEASED.name).status != 0:
        pytest.skip(f"needs the commit {RELEASED.name} in the checkout's history")
    subprocess.run(["tar", "-xf", "tar"], cwd=folder, check=True)
    assert run(sys.executable, "-c", "import dgprecompile as d; print(d.__file__)", cwd=folder).out.startswith(
        str(folder)
    )
    return lambda *arguments: cli(*arguments, cwd=folder).ok()


@pytest.mark.stack
def test_an_unchanged_plan_keeps_its_cache_key(release):
    options = ["plan", "--json", "--deployments", RELEASED / "deployments.toml", "--shard=1/2"]
    assert cli(*options).ok().json["cache_key"] == release(*options).json["cache_key"] is not None


@pytest.mark.stack
def test_a_cache_that_the_release_baked_is_hit(release, dry, tmp_path):
    cache, recording = tmp_path / "jit", RELEASED / "recording.jsonl"
    wanted = ["--shape=normal:256x512", f"--replay={recording}", "--max-m=16", "--gpu=h200", "--json"]
    kernels = release(*wanted, "--cache-dir", cache).json["kernels"]
    release("export", tmp_path / "released.tar.gz", "--cache-dir", cache)
    before, env = snapshot(cache), forbidden_nvcc(tmp_path)

    # Discovery would need the host compiler.
    report = cli(*wanted, "--cache-dir", cache, env={**env, "NVCC_CCBIN": "none"}).ok().json
    assert (report["compiled"], report["cached"], snapshot(cache)) == (0, kernels, before)
    cli("import", tmp_path / "released.tar.gz", "--cache-dir", tmp_path / "imported").ok()
    assert cli(*wanted, "--cache-dir", tmp_path / "imported", env=env).ok().json["compiled"] == 0

    keywords = json.dumps({"shapes": ["normal:256x512"], "replay": [str(recording)], "max_m": 16})
    script = f"""
        mount -o remount,ro,bind "$CACHE" && cd "{ROOT}" &&
        "$PYTHON" -m dgprecompile bake {" ".join(wanted)} --cache-dir "$CACHE" &&
        "$PYTHON" -m dgprecompile verify {" ".join(wanted)} --cache-dir "$CACHE" &&
        "$PYTHON" -m dgprecompile export "{tmp_path}/ours.tar.gz" --cache-dir "$CACHE" &&
        env {shlex.join(f"{name}={value}" for name, value in dry().items())} \
            "$PYTHON" -m tests.programs.load "$CACHE" '{keywords}'
    """
    loaded = in_a_mount(cache, '--bind "$CACHE"', script, env).last_json
    assert (loaded["loaded"], loaded["compiled"], loaded["compiled_while_loading"]) == (kernels, 0, [])
    assert (tmp_path / "ours.tar.gz").read_bytes() == (tmp_path / "released.tar.gz").read_bytes()
    assert os.listdir(cache / "dgprecompile" / "staging") == []
