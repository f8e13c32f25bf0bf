"""Whatever bytes come, the readers of archives, PTX, deployments and recordings give the right answer or refuse.

To fuzz them, set FUZZ_EXAMPLES to a large number: the examples are then new ones on each run.
"""

import gzip
import hashlib
import io
import json
import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dgprecompile import InputError
from dgprecompile.cache import archive
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.compiler import ptx
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.text_files import yaml_documents
from dgprecompile.planning.fleet.compose_variables import read_env_file
from dgprecompile.planning.fleet.entry import Budget
from dgprecompile.planning.fleet.files import entries_in
from dgprecompile.tracing.recording import read_recording
from tests.dgprecompile.fleets import GPUS, QWEN, SERVER, env, pod, thing
from tests.support import RELEASED, ROOT, archived, held_by, run

pytestmark = pytest.mark.quick
examples = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzzable = settings(max_examples=examples, derandomize=False) if examples else settings()

PACKED = (RELEASED / "cache.tar.gz").read_bytes()
TAR = gzip.decompress(PACKED)
with tarfile.open(fileobj=io.BytesIO(TAR)) as whole:
    MEMBERS = {member.name: whole.extractfile(member).read() for member in whole}
    HEADERS = [member.offset_data - 512 for member in whole] + [member.offset for member in whole]
INDEX, *_, MANIFEST = MEMBERS

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["1-9", "normal"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def spliced(data, draw, pieces):
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(pieces) + data[at + draw(st.integers(0, 8)) :]
    return data


@fuzzable
@given(st.data(), st.booleans())
def test_a_changed_archive_is_refused_or_still_the_same(data, inside):
    changed = spliced(TAR if inside else PACKED, data.draw, st.binary(max_size=8))
    with suppress(InputError):
        assert archived(gzip.compress(changed, 0) if inside else changed) == archived(PACKED)


@fuzzable
@given(
    st.sampled_from(HEADERS),
    st.sampled_from([0, 100, 124, 125, 136, 157, 257, 345, 482]),
    st.binary(max_size=12) | st.sampled_from([b"\xff" * 12, b"\x80" + b"\x7f" * 11, b"-1000\0", b"7" * 11]),
    st.sampled_from(b"0125LKSxg"),
)
def test_a_forged_tar_header_is_refused_or_harmless(header, field, value, kind):
    tar = bytearray(TAR)
    tar[header + field : header + field + len(value)] = value
    tar[header + 148 : header + 157] = b" " * 8 + bytes([kind])
    tar[header + 148 : header + 155] = b"%06o\0" % sum(tar[header : header + 512])
    with suppress(InputError):
        assert archived(gzip.compress(tar, 0)) == archived(PACKED)


@fuzzable
@given(st.data(), st.sampled_from([name for name in MEMBERS if name.endswith(".json") and "meta" not in name]))
def test_any_json_under_right_checksums_is_refused_or_can_be_written_again(data, name):
    body = place = json.loads(MEMBERS[name])
    while True:
        key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (place[key] and isinstance(place[key], dict | list) and data.draw(st.integers(0, 3))):
            break
        place = place[key]
    place[key] = data.draw(values)
    if name == MANIFEST:
        del body["sha256"]
        body["sha256"] = digest(body)
    members = {**MEMBERS, name: json.dumps(body).encode()}
    if name != INDEX:
        sums = {each: hashlib.sha256(content).hexdigest() for each, content in members.items() if each != INDEX}
        members[INDEX] = json.dumps({"format": 1, "sha256": sums}).encode()
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as tar:
        for each, content in members.items():
            member = tarfile.TarInfo(each)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    with tempfile.TemporaryDirectory() as folder:
        try:
            contents = archive.unpack(io.BytesIO(gzip.compress(plain.getvalue(), 0)), Path(folder))
        except InputError:
            return
        archive.pack(contents, again := io.BytesIO())
    assert archived(again.getvalue())[0] == held_by(contents)[0]
    assert contents.of(MANIFESTS)[0].fingerprint.differences(archived(PACKED)[1][0][1].fingerprint) is not None


@pytest.mark.parametrize("field", [{"groups": []}, {"template": "not JSON"}])
def test_a_manifest_with_a_senseless_shape_is_damaged(field):
    body = json.loads(MEMBERS[MANIFEST])
    del body["sha256"]
    body["shapes"][0]["shape"].update(field)
    with pytest.raises(ValueError, match="is damaged"):
        MANIFESTS.decode(json.dumps({**body, "sha256": digest(body)}).encode())


statements = st.lists(st.sampled_from(["ret;", "{ mov.b32 r1, 0; }", "// note", "ld.shared.b8 r1, [smem];"]))


@st.composite
def units(draw):
    """A merged unit's PTX, with its entries in any order, and the module that each kernel should get."""
    names = draw(st.lists(st.from_regex(r"_Z[a-c$]{1,3}", fullmatch=True), min_size=1, max_size=5, unique=True))
    bodies = [f".visible .entry {name}()\n{{\n" + "\n".join(draw(statements)) + "\n}\n" for name in names]
    shared = ".extern .shared .align 8 .b8 smem[];\n"
    head = [f".global .align 8 .u64 dgprecompile_entry_{index} = {name};\n" for index, name in enumerate(names)]
    head += [shared, *(f".visible .entry {name}()\n;\n" for name in names)]
    text = "".join([".version 9.0\n", *draw(st.permutations(head)), *draw(st.permutations(bodies))])
    return text, [".version 9.0\n" + shared * ("smem" in body) + body for body in bodies]


@fuzzable
@given(units())
def test_each_kernel_gets_its_own_entry(unit):
    text, modules = unit
    assert ptx.split(text, len(modules)) == modules
    assert ptx.split(text, len(modules) + 1) is None


@fuzzable
@given(units(), st.data())
def test_cut_off_ptx_never_gives_part_of_a_kernel(unit, data):
    text, modules = unit
    assert ptx.split(text[: data.draw(st.integers(0, len(text)))], len(modules)) in (None, modules)


@fuzzable
@given(units(), st.data())
def test_changed_ptx_is_refused_or_gives_one_entry_each(unit, data):
    text, modules = unit
    pieces = st.text(max_size=4) | st.sampled_from(["{", "}", ";\n", "\n.func f()\n{}\n", "\n.entry _Za()\n{}\n"])
    for module in ptx.split(spliced(text, data.draw, pieces), len(modules)) or ():
        assert sum(line.startswith((".entry ", ".visible .entry ")) for line in module.split("\n")) == 1
        assert "\n.func " not in module


@pytest.mark.parametrize("extra", [".global .u32 counter;\n", ".const .b8 table[1];\n", ".entry cut_off(\n"])
@given(units())
def test_nothing_after_an_entry_is_dropped_unseen(extra, unit):
    text, modules = unit
    assert ptx.split(text + extra, len(modules)) is None


def deployments():
    """Documents of each kind that the readers of deployments know."""
    main = {**SERVER, **GPUS, "name": "main", "env": env(A="$(B)", B={"secretKeyRef": {"name": "p", "key": "B"}})}
    main |= {"envFrom": [{"configMapRef": {"name": "p"}}], "volumeMounts": [{"name": "v", "mountPath": "/"}]}
    term = {"matchExpressions": [{"key": "gpu", "operator": "In", "values": ["h200"]}]}
    nodes = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    whole = pod(main, nodeSelector={"gpu": "h200"}, affinity=nodes, volumes=[{"name": "v", "configMap": {"name": "p"}}])
    component = {"name": "a", "podTemplate": whole, "compilationCache": {"mountPath": "/k"}, "envFromSecret": "p"}
    group = {"leader": {"runner": main}, "worker": {"size": 1, "runner": main}}
    llm = {"model": {"uri": f"hf://{QWEN}"}, "parallelism": {"data": 2}, "worker": {}, "baseRefs": [{"name": "p"}]}
    runtime = {"containers": [{**main, "name": "kserve-container"}], "supportedModelFormats": [{"name": "f"}]}
    service = {"command": f"vllm serve {QWEN} -tp ${{N:-2}}", "environment": ["A=1"], "volumes": ["./a:/a"]}
    other = {"extends": {"service": "a"}, "environment": {"B": None}, "env_file": [{"path": "e", "required": False}]}
    lws, kserve, ome = "leaderworkerset.x-k8s.io/v1", "serving.kserve.io/v1", "ome.io/v1"
    return [
        [whole, thing("ConfigMap", data={"C": "1"}), thing("Secret", data={"B": "MQ=="})],
        [thing("LeaderWorkerSet", api=lws, spec={"leaderWorkerTemplate": {"size": 2, "workerTemplate": whole}})],
        [thing("DynamoGraphDeployment", api="nvidia.com/v1", spec={"components": [component], "services": {"b": {}}})],
        [thing("LLMInferenceService", api=kserve, spec=llm), thing("LLMInferenceServiceConfig", api=kserve, spec=llm)],
        [
            thing("InferenceService", api=kserve, spec={"predictor": {"model": {"modelFormat": {"name": "f"}}}}),
            thing("ServingRuntime", api=kserve, spec=runtime),
        ],
        [
            thing("InferenceService", api=ome, spec={"model": {"name": "p"}, "runtime": {"name": "p"}, "engine": {}}),
            thing("ServingRuntime", api=ome, spec={"engineConfig": group}),
            thing("BaseModel", api=ome, spec={"storage": {"storageUri": f"hf://{QWEN}"}}),
        ],
        [{"services": {"a": service, "b": other}}],
    ]


def places_in(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places_in(value)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def is_refused_or_listed(path, content):
    """No model is looked up, since a changed name would be asked of the Hub."""
    path.write_bytes(content)
    with suppress(InputError):
        for entry in entries_in([path], None):
            assert entry.skipped or entry.unreadable or "replay" in entry.options or entry.engine
            assert all(type(text) is str for pair in entry.options.get("env", {}).items() for text in pair)


@pytest.mark.parametrize("kind", range(len(deployments())))
@fuzzable
@given(st.data(), st.sampled_from([json.dumps, lambda each: f"---\n{yaml.dump(each, Dumper=yaml.CSafeDumper)}"]))
def test_any_value_in_a_deployment_is_refused_or_read(scratch, kind, data, write):
    documents = json.loads(json.dumps(deployments()[kind]))
    place, key = data.draw(st.sampled_from(list(places_in(documents))))
    place[key] = data.draw(values | st.sampled_from(["$(A)", "${", "$", "/", "a\0", "{{ .Spec.Model.Uri.A }}"]))
    is_refused_or_listed(scratch / "d.yaml", "".join(map(write, documents)).encode())


FLEET = (
    f'model = "{QWEN}"\nflags = "--tp 2"\n[[deployment]]\nname = "a"\ncommand = "sglang serve"\nenv.A = 1\n'.encode()
)
SYNTAX = [
    b"&a ",
    b"*a ",
    b"<<: ",
    b"!x ",
    b"!!int ",
    b"? ",
    b"\n---\n",
    *(bytes([byte]) for byte in b"[]{}\"'.=$\n\t\\"),
]


@fuzzable
@given(st.data(), st.sampled_from([".toml", ".yaml", ""]))
def test_a_changed_deployments_file_is_refused_or_read(scratch, data, suffix):
    whole = FLEET if suffix == ".toml" else (ROOT / "tests" / "data" / "manifests.yaml").read_bytes()
    is_refused_or_listed(
        scratch / f"d{suffix}", spliced(whole, data.draw, st.binary(max_size=4) | st.sampled_from(SYNTAX))
    )


@fuzzable
@given(st.lists(values, max_size=3), st.booleans())
def test_yaml_is_read_as_pyyaml_reads_it(documents, flow):
    text = yaml.safe_dump_all([[each, each] for each in documents], default_flow_style=flow)
    assert repr(yaml_documents(text.encode(), "")) == repr(list(yaml.safe_load_all(text)))


@fuzzable
@given(st.lists(st.sampled_from([*"A=$'\"\\\n #{}-:", "${A:-", "A="]), max_size=12))
def test_any_file_of_variables_is_refused_or_read(scratch, pieces):
    (scratch / "e").write_text("".join(pieces))
    with suppress(InputError):
        assert all("\0" not in value and name for name, value in read_env_file(scratch / "e", {}, Budget()).items())


@fuzzable
@given(st.data())
def test_a_changed_recording_is_refused_or_read(scratch, data):
    whole = (RELEASED / "recording.jsonl").read_bytes()
    (scratch / "r").write_bytes(spliced(whole, data.draw, st.binary(max_size=4) | st.sampled_from(SYNTAX)))
    with suppress(InputError):
        assert all(call.shape.template for call in read_recording(scratch / "r").calls)


def capped(mebibytes, *arguments):
    limit = f'ulimit -v {mebibytes << 10}; exec "$@"'
    return run("sh", "-c", limit, "sh", sys.executable, "-m", "dgprecompile", "plan", "--gpu=h200", *arguments)


def test_a_small_recording_needs_little_memory():
    assert capped(300, "--replay", RELEASED / "recording.jsonl", "--json").ok().json["shapes"]


@pytest.mark.parametrize(
    ("option", "name", "text", "phrase"),
    [
        ("--deployments", "a.toml", "a" + ".a" * 100_000 + " = 1", "64 levels"),
        ("--deployments", "a.toml", "a = [" + "1," * 1_100_000 + "]", "1,000,000 values"),
        ("--deployments", "a.json", '{"a": [' + "1," * 1_100_000 + "1]}", "1,000,000 values"),
        ("--deployments", "a.yaml", "a:\n" + "- 1\n" * 1_100_000, "1,000,000 values"),
        ("--replay", "a.jsonl", "[" * (5 << 20), "4 MiB or longer"),
    ],
    ids=["a dotted key", "TOML", "JSON", "YAML", "a line"],
)
def test_a_refusal_needs_little_memory(option, name, text, phrase, tmp_path):
    (tmp_path / name).write_text(text)
    capped(300, option, tmp_path / name).failed(2, phrase)


def test_the_first_command_that_is_past_a_limit_ends_the_reading(tmp_path):
    sidecar = {"name": "first", "command": ["sh", "-c", "A=x; " + "A=$A$A; " * 30]}
    (tmp_path / "a.json").write_text(json.dumps(pod(sidecar, SERVER)))
    with pytest.raises(InputError, match=r"first: .*the limit of"):
        entries_in([tmp_path / "a.json"], None)


def test_references_are_bounded(tmp_path):
    users = [pod(SERVER | {"envFrom": [{"configMapRef": {"name": "p"}}]}, name=f"p{n}") for n in range(40)]
    (tmp_path / "a.json").write_text(json.dumps([thing("ConfigMap", data={"A": "x" * (1 << 20)}), *users]))
    with pytest.raises(InputError, match="with all that it refers to written out"):
        entries_in([tmp_path / "a.json"], None)
