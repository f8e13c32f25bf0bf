import glob
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile import InputError, plan
from dgprecompile.discovery.driver import discover
from dgprecompile.engines import find_stack
from dgprecompile.host import stand_ins
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.tracing.recording import prepare, read_recording
from tests.support import RELEASED, ROOT, cli, entries, forbidden_nvcc, on, program, real_nvcc

OWN_CALLS = [sys.executable, "-m", "tests.programs.own_calls"]
EVERY_CALL = [sys.executable, "-m", "tests.programs.every_call"]


@pytest.mark.stack
def test_record_replay_and_catch_a_miss(device, tmp_path):
    calls, where = tmp_path / "calls.jsonl", ["--cache-dir", tmp_path / "jit"]
    first = cli(
        "run", "--record", calls, "--on-miss=warn", "--cache-dir", tmp_path / "first", *on(device, *OWN_CALLS, 1, 1, 5)
    ).ok()
    assert first.err.count("dgprecompile: compiling") == len(entries(tmp_path / "first")) == 2
    assert "compiling sm90_fp8_gemm_1d2d_impl<" in first.err
    lines = [json.loads(line) for line in calls.read_text().splitlines()[1:]]
    assert [line["settings"] for line in lines] == [{}, {"num_sms": 64}] * 2
    assert lines[2]["args"][0][1] == {"dtype": "float32", "shape": [5, 4], "strides": [1, 8]}

    assert cli("bake", "--replay", calls, "--max-m=100", *where, "--json").ok().json["compiled"] > 2
    served = cli("run", "--on-miss=error", *where, *on(device, *OWN_CALLS, 1, 23, 100)).ok()
    assert "not in the cache" not in served.err
    if not device:
        assert served.last_json["results"] == [[512, 256]] * 3

    before = entries(tmp_path / "jit")
    caught = cli("run", "--on-miss=error", *where, *on(device, *OWN_CALLS, "--unplanned", 1))
    assert caught.status == 1
    assert "dgprecompile: refused to compile sm90_fp8_gemm_1d2d_impl<cute::UMMA::Major::K,0,384,768" in caught.err
    assert entries(tmp_path / "jit") == before


OWN_SERVER = """
import json, torch, dgprecompile
from tests.programs.own_calls import serve
result = dgprecompile.warm_up(dgprecompile.plan(shapes=["normal:384x512"], max_m=1))
square = torch.ones(64, 64, device="cuda", dtype=torch.bfloat16)
(square @ square).softmax(0)
serve(1, 512)
print(json.dumps({"folder": str(result.cache_dir), "compiled": result.compiled, "gpu": torch.cuda.get_device_name()}))
"""


@pytest.mark.skipif(bool(glob.glob("/dev/nvidia[0-9]*")), reason="needs a machine with no GPU")
def test_a_server_of_ones_own_is_recorded_with_no_gpu_and_reads_the_folder_that_was_baked(tmp_path):
    calls, own = tmp_path / "calls.jsonl", {"DG_JIT_CACHE_DIR": tmp_path / "jit", "TMPDIR": tmp_path / "tmp"}
    own["TMPDIR"].mkdir()
    baked = cli("bake", "--shape=normal:384x512", "--max-m=1", "--gpu=h20", "--json", env=own).ok().json
    assert baked["cache_dir"] == cli("status", "--json", env=own).json["cache_dir"] == str(tmp_path / "jit")
    done = cli("run", "--record", calls, "--gpu=h20", "--", sys.executable, "-c", OWN_SERVER, env=own).ok()
    assert done.last_json == {"folder": baked["cache_dir"], "compiled": 0, "gpu": "NVIDIA H20"}
    assert "on a dry h20" in done.err and not list(own["TMPDIR"].glob("dgprecompile*"))
    recording = read_recording(calls)
    assert recording.gpu == "sm90:78" and any("masked" in call.shape.template for call in recording.calls)
    for options in (["--record", calls], ["--gpu=h20"]):
        assert cli("run", *options, "--", "printenv", "LD_PRELOAD", env=own).out == ""


def every_call(dry, gpu, cache, *ms, record=()):
    """Placeholders stand for the cubins, so only the entries' names mean anything."""
    cache.mkdir()
    device = {**dry(gpu), "DG_JIT_NVCC_COMPILER": stand_ins.recorder(cache, real_nvcc())}
    assert cli("run", *record, "--cache-dir", cache, *on(device, *EVERY_CALL, *ms)).last_json == {}
    return {entry.name for entry in entries(cache)}


@pytest.mark.stack
@pytest.mark.parametrize("gpu", ["h200", "b200"])
def test_a_replay_of_every_family_has_the_kernels_of_other_ms(gpu, dry, tmp_path):
    calls = tmp_path / "calls"
    seen = every_call(dry, gpu, tmp_path / "seen", 200, record=["--record", calls])
    made = plan(replay=[calls], max_m=1100)
    with ChildProcesses() as children:
        sweeps = discover(children, find_stack("sglang", made.gpu), made.requests, 2)
    others = every_call(dry, gpu, tmp_path / "others", 1, 2, 17, 33, 128, 129, 700, 1020)
    assert others - seen
    assert others | seen <= {entry for sweep in sweeps.values() for entry in sweep.sources}
    [fixed] = [sweep for shape, sweep in sweeps.items() if '"mnk"' in shape.template]
    assert len(fixed.ms) == 1, "a call with M compiled in has a kernel for every M"


@pytest.mark.gpu
def test_a_replay_of_every_family_loads_and_serves(dry, tmp_path):
    calls, cache = tmp_path / "calls", tmp_path / "jit"
    # The schedule for 192 requests is then loaded at 192, which fills its shared memory to the last word.
    every_call(dry, "h200", tmp_path / "seen", 192, record=["--record", calls])
    options = ["--replay", calls, "--max-m=136", "--cache-dir", cache]
    kernels = cli(*options, "--json", env={"CUDA_VISIBLE_DEVICES": ""}).ok().json["kernels"]
    loaded = program("load", cache, json.dumps({"replay": [str(calls)], "max_m": 136}), env=forbidden_nvcc(tmp_path))
    assert (loaded["loaded"], loaded["changed_bytes"]) == (kernels, 0)
    assert cli("run", "--on-miss=error", "--cache-dir", cache, "--", *EVERY_CALL, 1, 33, 128).last_json == {}


@pytest.fixture(scope="module")
def recording(dry, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    seen = program("own_calls", "--record", folder / "calls", 3, 9, env={**dry(), "DG_JIT_CACHE_DIR": folder})
    assert not seen["wrapped"], "the context manager left its wrappers behind"
    return (folder / "calls").read_bytes()


def ms_seen(path):
    return sorted((call.layer, list(call.seen)) for call in read_recording(path).calls)


def test_a_recording_of_format_1_still_replays():
    made = plan(replay=[ROOT / "tests" / "data" / "recording-1.jsonl"], max_m=256)
    with ChildProcesses() as children:
        sweeps = discover(children, find_stack("sglang", made.gpu), made.requests, 2)
    assert (made.gpu.spec, len(sweeps)) == ("sm90:132", 17)
    assert sum(len(sweep.ms) == 256 for sweep in sweeps.values()) == 12


def test_a_cut_off_last_line_loses_only_that_line(recording, tmp_path):
    path = tmp_path / "calls"
    for cut in (2, 30, 150):
        path.write_bytes(recording[:-cut])
        assert [ms for _, ms in ms_seen(path)] == [[3, 9], [3]]
    prepare(path)
    with path.open("ab") as stream:
        stream.write(recording)
    assert [ms for _, ms in ms_seen(path)] == [[3, 9], [3, 9]]


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        (b"m_grouped_bf16_gemm_nt_masked", b"_build_module", "expected one of DeepGEMM's kernel functions"),
        (b'"num_sms"', b'"system"', "found the setting 'system'"),
        (b'"num_sms":64', b'"num_sms":"x"', "SM count"),
        (b'"format":1,"function"', b'"format":2,"function"', "upgrade"),
        (b'"bfloat16"', b'"cuda"', "expected a tensor"),
        (b"[3,512]", b"[-3,512]", "expected sizes and strides"),
        (b'"args":[', b'"args":[],"rest":[', "too few arguments|expected a tensor|not in"),
        (b'"gpu"', b"gpu", "line 2: found no JSON"),
    ],
)
def test_a_recording_is_only_data(old, new, phrase, recording, tmp_path):
    assert old in recording
    (tmp_path / "calls").write_bytes(recording.replace(old, new))
    with pytest.raises(InputError, match=phrase):
        plan(replay=[tmp_path / "calls"])


@pytest.mark.quick
def test_recording_never_overwrites_another_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for option, status in (("--no-keep-going", 2), ("--keep-going", 0)):
        cli("run", option, "--record", tmp_path / "notes", "--", "true").failed(status, "is not a recording")
    assert (tmp_path / "notes").read_text() == "mine"


STORED = (RELEASED / "recording.jsonl").read_bytes()
HEADER, DENSE, MASKED = STORED.splitlines(keepends=True)[:3]


@pytest.mark.parametrize(
    "content",
    [
        b'{"format":"csv","rows":3}',
        b'{"format":1,"rows":3}\n{"format":1,"rows":4}',
        b'{"format":1,"function":"mine"}\n',
        b'{"format":2,"about":"DeepGEMM calls, recorded by dgprecompile"}\n{"format":2',
        STORED + b"my own note",
        STORED + b"x" * 70000,
        DENSE[:40],
    ],
    ids=range(7),
)
@pytest.mark.quick
def test_a_file_that_only_looks_like_a_recording_is_left_alone(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match="is not a recording"):
        prepare(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == content


@pytest.mark.parametrize("content", [STORED, HEADER, DENSE], ids=["calls", "header", "no header"])
@pytest.mark.quick
def test_a_whole_last_line_without_a_newline_is_kept(content, tmp_path):
    (tmp_path / "calls").write_bytes(content[:-1])
    prepare(tmp_path / "calls")
    assert (tmp_path / "calls").read_bytes() == content


@pytest.mark.quick
def test_a_recording_from_two_gpus_plans_both(tmp_path):
    calls = tmp_path / "calls"
    calls.write_bytes(HEADER + DENSE + MASKED.replace(b"sm90:132", b"sm100:148"))
    plans = cli("plan", "--replay", calls, "--json", env={"CUDA_VISIBLE_DEVICES": ""}).ok().json["deployments"]
    assert [(made["architecture"], [shape["layers"] for shape in made["shapes"]]) for made in plans] == [
        ("sm90:132", [["fp8_gemm_nt"]]),
        ("sm100:148", [["m_grouped_bf16_gemm_nt_masked"]]),
    ]
    assert plan(replay=[calls]).not_covered == ("the calls recorded on sm100:148. Plan for that GPU too.",)


@pytest.mark.quick
def test_num_sms_applies_to_a_replay(tmp_path):
    (tmp_path / "calls").write_bytes(DENSE)
    (tmp_path / "fewer").write_bytes(DENSE + DENSE.replace(b'"settings":{}', b'"settings":{"num_sms":100}'))
    made = plan(replay=[tmp_path / "calls"], num_sms=[100], gpu="h200")
    assert [shape.num_sms for shape in made.requests] == [0, 100]
    assert made.requests == plan(replay=[tmp_path / "fewer"], gpu="h200").requests


@pytest.mark.quick
def test_the_indexers_schedule_follows_the_sm_count():
    made = plan(replay=[ROOT / "tests" / "data" / "recording-1.jsonl"], num_sms=[100], gpu="h200")
    calls = {call["function"]: call["args"] for call in (json.loads(s.template) for s in made.requests if s.num_sms)}
    assert (calls["get_paged_mqa_logits_metadata"][2], calls["fp8_fp4_paged_mqa_logits"][5]["shape"]) == (100, [101, 2])


EVERY_FAMILY = (ROOT / "tests" / "data" / "recording-1.jsonl").read_text().splitlines()
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-1, 300) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "num_sms"]), inner),
    max_leaves=5,
)


@given(st.sampled_from(EVERY_FAMILY), st.lists(st.integers(0, 9), min_size=1, max_size=5), JSON)
@pytest.mark.quick
def test_any_value_anywhere_in_a_recording_is_planned_or_refused(tmp_path_factory, line, way, value):
    record = inner = json.loads(line)
    for step in way:
        owner, key = inner, (list(inner) if isinstance(inner, dict) else range(len(inner)))[step % len(inner)]
        inner = owner[key]
        if not (inner and isinstance(inner, dict | list)):
            break
    owner[key] = value
    path = tmp_path_factory.getbasetemp() / "changed.jsonl"
    path.write_text(json.dumps(record) + "\n")
    try:
        assert plan(replay=[path], gpu="h200", num_sms=[64], max_m=8).to_json()["shapes"]
    except InputError as error:
        assert str(error).endswith(".")


@given(st.integers(len(HEADER), len(STORED)))
@pytest.mark.quick
def test_a_recording_cut_anywhere_keeps_its_whole_lines(tmp_path_factory, length):
    path = tmp_path_factory.getbasetemp() / "cut.jsonl"
    path.write_bytes(STORED[:length])
    before = read_recording(path).calls
    prepare(path)
    assert path.read_bytes() == STORED[: STORED.rindex(b"\n", 0, length + 1) + 1]
    assert read_recording(path).calls == before


@pytest.mark.quick
def test_recording_keeps_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    done = cli("run", "--record", tmp_path / "calls", "--", sys.executable, "-c", "", env={"PYTHONPATH": tmp_path})
    assert done.ok().out == "mine\nmine\n"
