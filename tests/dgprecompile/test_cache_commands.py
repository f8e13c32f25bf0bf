"""verify, status, doctor, prune, export and import."""

import io
import json
import os
import shutil
import tarfile
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile import InputError, plan, verify
from dgprecompile.cache import archive, local
from dgprecompile.cache.artifacts import examine
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.cache.writer import Writer
from tests.support import (
    RELEASED,
    ROOT,
    SHAPES,
    SMALL,
    TINY,
    archived,
    cli,
    entries,
    fake_nvcc,
    forbidden_nvcc,
    snapshot,
)


@pytest.mark.stack
def test_verify_reads_only_and_needs_no_manifest(cache, tmp_path):
    shutil.rmtree(cache / "dgprecompile")
    before = snapshot(cache)
    report = cli("verify", *SMALL, "--cache-dir", cache, "--json", env=forbidden_nvcc(tmp_path)).ok().json
    assert (report["kernels"], report["missing"], report["corrupt"]) == (len(entries(cache)), 0, 0)
    assert snapshot(cache) == before


def test_verify_reads_no_entry_outside_its_plan(baked, monkeypatch):
    read = set()
    monkeypatch.setattr(local, "examine", lambda folder, *rest: read.add(folder) or examine(folder, *rest))
    result = verify(plan(shapes=SHAPES[:1], max_m=16, gpu="h200"), baked)
    assert result.ok and len(read) == result.kernels < len(entries(baked))


@pytest.mark.parametrize(
    ("options", "env", "phrases"),
    [
        (["--gpu=b200"], {}, ["GPU: sm100 here, sm90 in the bake", "SM count: 148 here, 132 in the bake"]),
        (
            ["--max-m=2000", "--shape=masked:256x512x3"],
            {},
            ["M range: normal:256x512 needs 1872 more", "x3 was not baked"],
        ),
        ([], {"DG_JIT_WITH_LINEINFO": "1"}, ["JIT variables: DG_JIT_WITH_LINEINFO=1 here, none in the bake"]),
        ([], "nvcc", ["nvcc: release 13.9"]),
    ],
)
def test_verify_names_what_differs(options, env, phrases, baked, tmp_path):
    env = fake_nvcc(tmp_path, version="echo release 13.9, V13.9.1") if env == "nvcc" else env
    cli("verify", *TINY, *options, "--cache-dir", baked, env=env).failed(1, *phrases)


def test_another_deep_gemm_is_named_and_its_manifest_is_not_trusted(baked):
    [manifest] = Cache(baked).kept(MANIFESTS)
    made, requests = manifest.fingerprint, {sweep.shape: sweep.ms for sweep in manifest.maps}
    upgraded = replace(made, deep_gemm="9.9", deep_gemm_digest="0" * 64)
    rebuilt = replace(made, deep_gemm_digest="0" * 64)
    assert upgraded.differences(made) == [f"DeepGEMM version: 9.9 here, {made.deep_gemm} in the bake"]
    assert rebuilt.differences(made)[0].startswith("DeepGEMM build: 000000000000 here")
    known = [any(sweep.ms for sweep in Cache(baked).known(each, requests).values()) for each in (made, rebuilt)]
    assert known == [True, False]


def test_verify_on_a_gpu_that_is_not_there(baked):
    cli("verify", *TINY, "--on-gpu", "--cache-dir", baked, env={"CUDA_VISIBLE_DEVICES": ""}).failed(3, "found no GPU")


@given(st.data())
def test_any_change_to_an_entry_shows(baked, tmp_path_factory, data):
    original = data.draw(st.sampled_from(entries(baked)))
    entry = Cache(tmp_path_factory.mktemp("changed")).own(original.name)
    file = shutil.copytree(original, entry.folder) / data.draw(st.sampled_from(["kernel.cu", "kernel.cubin"]))
    at = data.draw(st.integers(0, len(whole := file.read_bytes()) - 1))
    assert examine(entry).state == "sound"
    file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    assert examine(entry).state == "corrupt"
    # Without a checksum, the ELF file alone gives away a cut.
    (entry.folder / "dgprecompile.json").unlink()
    file.write_bytes(whole)
    assert examine(entry).state == "unsealed"
    os.truncate(entry.folder / "kernel.cubin", at)
    assert examine(entry).state == "corrupt"


def test_status_draws_what_is_missing(cache):
    def dense_row(done):
        return next(line for line in done.out.splitlines() if line.startswith("  normal:256x512")).split()[-1]

    whole = dense_row(cli("status", "--cache-dir", cache).ok())
    assert whole.startswith("aaaa") and "b" in whole and "!" not in whole
    [manifest] = Cache(cache).kept(MANIFESTS)
    sweep = next(sweep for sweep in manifest.maps if sweep.shape.kind == "normal")
    shutil.rmtree(cache / "cache" / next(entry for entry, ms in sweep.forms["rows"].items() if ms.last == 16))
    assert dense_row(cli("status", "--cache-dir", cache).failed(1, "1 missing", "sm90:132")) == whole.replace("a", "!")
    assert cli("status", "--cache-dir", cache, "--json").json["bakes"][0]["missing"] == 1


def test_doctor(baked, tmp_path):
    shutil.copytree(baked, tmp_path / ".cache" / "vllm" / "deep_gemm")
    checks = {check["name"]: check for check in cli("doctor", "--json", env={"HOME": tmp_path}).ok().json["checks"]}
    assert "2 kernels" in checks["test compile"]["detail"]
    assert checks.pop("other cache")["detail"].startswith(f"{tmp_path}/.cache/vllm/deep_gemm, the folder of vLLM")
    assert {check["status"] for check in checks.values()} == {"ok"}
    cli("doctor", env={"CUDA_HOME": tmp_path}).failed(3, "failed   nvcc", "Set CUDA_HOME", "ok       host compiler")


def test_prune(cache):
    def prune(*options):
        return {
            os.path.relpath(item["path"], cache)
            for item in cli("prune", "--json", "--cache-dir", cache, *options).ok().json["items"]
        }

    spare = shutil.copytree(entries(cache)[0], cache / "cache" / f"spare.{'0' * 32}")
    theirs = [
        cache / "notes.txt",
        cache / "cache" / "mine" / "kernel.cu",
        cache / "cache" / f"mine.{'0' * 32}" / "notes",
        cache / "tmp" / "mine" / "a",
    ]
    stale = [cache / "dgprecompile" / "quarantine" / "old" / "kernel.cu", cache / "tmp" / "123-ab-cd" / "kernel.cu"]
    for file in (*theirs, *stale):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        os.utime(file.parent, (0, 0))
    with Writer(Cache(cache)) as running:
        dead = shutil.copytree(running.folder, running.folder.with_name("dead"))
        (dead / "owner").write_text(json.dumps({**json.loads((dead / "owner").read_text()), "started": 0}))
        before, leftovers = (
            snapshot(cache),
            {"dgprecompile/quarantine/old", "dgprecompile/staging/dead", "tmp/123-ab-cd"},
        )
        assert prune("--dry-run") == leftovers and snapshot(cache) == before
        assert prune() == leftovers and running.folder.exists() and spare.exists() and not dead.exists()
        cli("prune", "--unused", "--cache-dir", cache).failed(1, "a bake is running")
    assert prune("--unused") == {f"cache/{spare.name}"}
    assert all(file.exists() for file in theirs) and not spare.exists()
    assert cli(*SMALL, "--cache-dir", cache, "--json").ok().json["compiled"] == 0


@pytest.fixture(scope="module")
def exported(baked, tmp_path_factory):
    file = tmp_path_factory.mktemp("exported") / "cache.tar.gz"
    cli("export", file, "--cache-dir", baked).ok()
    return file


@pytest.mark.stack
def test_the_same_bake_exports_the_same_bytes_and_imports_whole(exported, tmp_path):
    cli(*SMALL, "--jobs=3", "--cache-dir", tmp_path / "again").ok()
    cli("export", tmp_path / "again.tar.gz", "--cache-dir", tmp_path / "again").ok()
    assert (tmp_path / "again.tar.gz").read_bytes() == exported.read_bytes()
    reports = [cli("import", exported, "--cache-dir", tmp_path / "new", "--json").ok().json for _ in range(2)]
    assert [report["imported"] for report in reports] == [len(entries(tmp_path / "again")), 0]
    assert cli(*SMALL, "--cache-dir", tmp_path / "new", "--json", env={"NVCC_CCBIN": "none"}).ok().json["compiled"] == 0


def repacked(file, change):
    packed = io.BytesIO()
    with tarfile.open(file) as old, tarfile.open(fileobj=packed, mode="w:gz") as new:
        members = [(member, old.extractfile(member).read()) for member in old]
        for member, data in change(members):
            member.size = len(data)
            new.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def link(name):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = tarfile.SYMTYPE, "elsewhere"
    return member, b""


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda members: [*members, (tarfile.TarInfo("../outside"), b"x")], "expected cache entries"),
        (lambda members: [*members, (tarfile.TarInfo(f"cache/a.{'0' * 32}/../../x"), b"x")], "expected cache entries"),
        (lambda members: [*members, link(f"cache/a.{'0' * 32}/kernel.cu")], "a link"),
        (lambda members: [*members, members[-1]], "each once"),
        (lambda members: members[:-2] + members[-1:], "was altered"),
        (lambda members: [(m, data + b" " * m.name.endswith("cubin")) for m, data in members], "was altered"),
        (lambda members: members[1:], "no readable dgprecompile-archive.json"),
        (lambda members: [(members[0][0], b'{"format": 99}'), *members[1:]], "upgrade"),
        (lambda members: [(members[0][0], b'{"format": 1, "sha256": [[1, 1]]}'), *members[1:]], "no readable"),
    ],
)
def test_a_bad_archive_publishes_nothing(change, phrase, exported, tmp_path):
    (tmp_path / "bad.tar.gz").write_bytes(repacked(exported, change))
    cli("import", exported, tmp_path / "bad.tar.gz", "--cache-dir", tmp_path / "jit").failed(2, phrase)
    assert os.listdir(tmp_path) == ["bad.tar.gz"]


@given(st.floats(0, 1, exclude_max=True))
def test_a_cut_off_archive_is_refused(exported, part):
    cut = exported.with_name("cut")
    cut.write_bytes(exported.read_bytes()[: int(part * exported.stat().st_size)])
    with pytest.raises(InputError, match="cut off"):
        archived(cut)


@pytest.mark.quick
def test_an_archive_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="more than the limit"):
        archive.unpack(RELEASED / "cache.tar.gz", tmp_path, limit=4 << 10)


def test_an_archive_for_another_environment(exported, tmp_path):
    command, env = (
        ["import", exported, "--cache-dir", tmp_path / "jit"],
        fake_nvcc(tmp_path, version="echo release 13.9,"),
    )
    cli(*command, env=env).failed(3, "nvcc: release 13.9 here", "--force")
    assert not (tmp_path / "jit").exists()
    cli(*command, "--force", env=env).ok()


def test_a_damaged_cache_is_not_exported(cache, tmp_path):
    os.truncate(entries(cache)[0] / "kernel.cubin", 10)
    cli("export", tmp_path / "out.tar.gz", "--cache-dir", cache).failed(1, "damaged")
    assert not (tmp_path / "out.tar.gz").exists()


@pytest.mark.quick
def test_a_manifest_of_format_1_still_opens():
    data = (ROOT / "tests" / "data" / "manifest-1.json").read_bytes()
    manifest = MANIFESTS.decode(data)
    assert (manifest.fingerprint.gpu, len(manifest.sources), MANIFESTS.encode(manifest)) == ("sm90:132", 2, data)
