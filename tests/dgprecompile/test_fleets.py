"""Deployments files: our TOML, the names of deployments, and the YAML and JSON that kubectl takes."""

import json

import pytest
import yaml

from dgprecompile import InputError, plan
from dgprecompile.core.text_files import yaml_documents
from dgprecompile.planning.fleet import read_fleets
from tests.dgprecompile.configs import found
from tests.dgprecompile.fleets import QWEN, SERVER, V3, env, fleet, pod, summary
from tests.support import ROOT, cli

pytestmark = pytest.mark.quick

MANIFESTS = ROOT / "tests" / "data" / "manifests.yaml"


def test_commands_and_variables_in_toml(tmp_path):
    (tmp_path / "server.yaml").write_text(f"model-path: {V3}\ntp-size: 8\n")
    (tmp_path / "fleet.toml").write_text("""
        engine = "sglang"
        env = { SGLANG_USE_DEEPGEMM_BMM = true, N = 2 }
        [[deployment]]
        command = "sglang serve --config server.yaml"
        [[deployment]]
        command = ["vllm", "serve", "Qwen/Qwen3-32B-FP8", "-tp", 4]
        [[deployment]]
        command = "vllm serve Qwen/Qwen3-32B-FP8 -tp $N"
        env.OTHER = "1"
    """)
    plans = read_fleets([tmp_path / "fleet.toml"], {"gpu": "h200"}).plans
    assert [made.deployment for made in plans] == [
        f"sglang: {V3} --tp 8",
        "vllm: Qwen/Qwen3-32B-FP8 --tp 4",
        "vllm: Qwen/Qwen3-32B-FP8 --tp 2",
    ]
    assert found(plans[0], "mla_bmm") == {"mla_bmm:512x128x16", "mla_bmm:128x512x16"}


def test_kubernetes():
    done = cli("plan", "--deployments", MANIFESTS, "--gpu=h20", "--json").ok()
    plans = done.json["deployments"]
    assert [(made["deployment"], made["gpu"]) for made in plans] == [
        (f"sglang: {V3} --tp 8", "h100"),
        ("vllm: Qwen/Qwen3-32B-FP8 --tp 2", "h20"),
        ("vllm: Qwen/Qwen3-32B-FP8 --tp 4", "h20"),
    ]
    assert "mla_bmm" in {shape["kind"] for shape in plans[0]["shapes"]}
    assert [made["name"] for made in plans] == [
        "LeaderWorkerSet/chat/server",
        "Pod/small/server",
        "DynamoGraphDeployment/graph/Worker",
    ]
    assert done.json["unchecked"] == []
    assert done.json["skipped"] == [
        "LeaderWorkerSet/chat/fetch: its command starts no SGLang or vLLM server",
        "LeaderWorkerSet/chat/proxy: it has no command or args, so only its image knows what it runs",
    ]
    assert "skipped LeaderWorkerSet/chat/proxy" in done.err


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("apiVersion: v1\nkind: Service", "found no deployment to plan"),
        ("containers:\n- args: vllm serve", "`args` is not a list"),
        (f"containers:\n- name: x\n  args: [vllm, serve, {V3}, -tp, 3]", "document 1/x: .*heads"),
        ("a: [\n", "line 2: not valid YAML"),
        ("a:\n\tb: 1", "line 2: .*such as a tab"),
        ("a: !!int x", "does not allow"),
        ("{{- if .Values.on }}\napiVersion: v1", "helm template"),
        ("containers:\n- image: {{ .Values.image }}", "helm template"),
        (f'containers:\n- args: [vllm, serve, {V3}, --port, "{{{{ .Values.port }}}}"]', "helm template"),
        ("a: *b", "line 1: not valid YAML .an alias has no anchor"),
        ("containers: [x]", "not a mapping"),
    ],
)
def test_bad_manifests(text, phrase, tmp_path):
    (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(InputError, match=phrase):
        read_fleets([tmp_path / "pod.yaml"], {"gpu": "h200"})


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(21)),
        "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(21)),
        f"a: &a {'x' * 20000}\nb: [{'*a, ' * 1000}]",
        "a: &a [*a]",
        "a: " + "[" * 2000,
    ],
    ids=["lists", "merges", "long text", "itself", "deep"],
)
def test_yaml_is_bounded(text, tmp_path):
    (tmp_path / "big.yaml").write_text(text)
    with pytest.raises(InputError, match="limit of 1,000,000 values, 16 MiB or 64 levels"):
        plan(V3, ["--config", tmp_path / "big.yaml"])
    with pytest.raises(InputError, match="limit of 1,000,000 values"):
        read_fleets([tmp_path / "big.yaml"], {})


@pytest.mark.parametrize(
    ("common", "own", "expected"),
    [
        (f'model = "{QWEN}"\nrevision = "v1"', f'command = "sglang serve --model-path {V3} --tp 8"', f"{V3} --tp 8"),
        (f'model = "{QWEN}"', f'flags = "--model-path {V3} --tp 8"', f"{V3} --tp 8"),
        (f'model = "{QWEN}"\nrevision = "v1"', f'model = "{V3}"\nflags = "--tp 8"', f"{V3} --tp 8"),
        (f'model = "{QWEN}"', 'command = "sglang serve --model-path /on/the/server --tp 2"', f"{QWEN} --tp 2"),
        (f'model = "{QWEN}"\nflags = "--tp 4"', 'flags = "--tp 2"', f"{QWEN} --tp 2"),
        ('flags = "--tp-size 4 --ep 8"', f'command = "sglang serve --model-path {V3} --tp 8"', f"{V3} --tp 8 --ep 8"),
    ],
)
def test_a_deployment_overrides_the_keys_above_the_tables(common, own, expected, tmp_path):
    [made] = fleet(tmp_path, f"{common}\n[[deployment]]\n{own}", suffix=".toml", engine="sglang").plans
    model, _, flags = expected.partition(" ")
    wanted = plan(model, flags, engine="sglang", gpu="h200")
    assert (made.deployment, made.requests) == (wanted.deployment, wanted.requests)


def test_a_table_of_flags_holds_the_keywords_of_an_engines_class(tmp_path):
    text = f"""
        model = "{V3}"
        flags.max_num_seqs = 64
        flags.tensor_parallel_size = 4
        [[deployment]]
        flags.tensor_parallel_size = 8
        flags.speculative_config.method = "mtp"
        flags.speculative_config.num_speculative_tokens = 1
        [[deployment]]
        command = "vllm serve -tp 8"
    """
    batch, server = fleet(tmp_path, text, suffix=".toml").plans
    draft = {"method": "mtp", "num_speculative_tokens": 1}
    wanted = plan(V3, gpu="h200", max_num_seqs=64, tensor_parallel_size=8, speculative_config=draft)
    assert (batch.engine, batch.deployment, batch.requests) == ("vllm", wanted.deployment, wanted.requests)
    assert server.requests == plan(command=f"vllm serve {V3} -tp 8 --max-num-seqs 64", gpu="h200").requests
    assert [made.shapes[0].ms.last for made in (batch, server)] == [16384, 8192]
    with pytest.raises(InputError, match="it is for vllm, and --engine is sglang"):
        fleet(tmp_path, text, suffix=".toml", engine="sglang")


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".sh", f'source "$(dirname "$0")/sizes"\nvllm serve {QWEN} -tp $N'),
        ("", f"#!/bin/bash -a\nN=2\nbash -c 'vllm serve {QWEN} -tp $N'"),
        (".slurm", f"#!/bin/bash\n#SBATCH --nodes=2\nsrun vllm serve {QWEN} -tp $SLURM_NNODES"),
    ],
)
def test_a_script_is_a_file_of_deployments(suffix, text, tmp_path):
    (tmp_path / "sizes").write_text("N=2")
    assert summary(fleet(tmp_path, text, suffix=suffix)) == [f"vllm: {QWEN} --tp 2"]


NAMED = f"""
[[deployment]]
name = "chat"
command = "sglang serve --model-path {QWEN} --tp 2"
[[deployment]]
name = "code"
engine = "vllm"
model = "{QWEN}"
[[deployment]]
name = "either"
model = "{QWEN}"
"""


def test_an_engine_skips_the_entries_of_the_other(tmp_path):
    plans, skipped = fleet(tmp_path, NAMED, suffix=".toml", engine="vllm")
    assert [(made.name, made.engine) for made in plans] == [("code", "vllm"), ("either", "vllm")]
    assert skipped == ["chat: it is for sglang, and --engine is vllm"]
    with pytest.raises(InputError, match=r"no vllm deployment(?s:.*)chat: it is for sglang"):
        fleet(tmp_path, NAMED, suffix=".toml", engine="vllm", only=["chat"])
    with pytest.raises(InputError, match="the engine is 'vlm'"):
        fleet(tmp_path, NAMED.replace('"vllm"', '"vlm"'), suffix=".toml", engine="sglang")


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_script_that_starts_both_engines_is_split(engine, tmp_path):
    text = f"sglang serve --model-path {QWEN} &\nvllm serve {QWEN}"
    read = fleet(tmp_path, text, suffix=".sh", engine=engine)
    assert (summary(read), len(read.skipped)) == ([f"{engine}: {QWEN}"], 1)


def test_a_command_that_cannot_be_read_counts_only_if_it_is_chosen(tmp_path):
    text = NAMED.replace("--tp 2", "--tp '2")
    assert len(fleet(tmp_path, text, suffix=".toml", only=["code"]).plans) == 1
    with pytest.raises(InputError, match=r"deployment chat: .*line 1"):
        fleet(tmp_path, text, suffix=".toml")


def test_only_chooses_by_name(tmp_path):
    assert [made.name for made in fleet(tmp_path, NAMED, suffix=".toml", only=["code", "chat"]).plans] == [
        "chat",
        "code",
    ]
    with pytest.raises(InputError, match="--only is 'cod'; expected one of chat, code, either"):
        fleet(tmp_path, NAMED, suffix=".toml", only=["cod"])
    closed = pod({"resources": {"limits": {"nvidia.com/gpu": 1}}}, name="closed")
    for name in ("Pod/p/c", "p", "Pod/p"):
        assert [made.name for made in fleet(tmp_path, [pod(SERVER), closed], only=[name]).plans] == ["Pod/p/c"]


def test_the_model_option_stands_for_one_on_the_servers_disk(tmp_path):
    a, b = (pod({"name": "c", "command": ["vllm", "serve", f"/nowhere/{n}", "-tp", "8"]}, name=n) for n in "ab")
    assert summary(fleet(tmp_path, [a, pod(SERVER)], model=V3)) == [f"vllm: {V3} --tp 8", f"vllm: {QWEN} --tp 2"]
    assert summary(fleet(tmp_path, [a, b], model=V3, only=["b"])) == [f"vllm: {V3} --tp 8"]
    with pytest.raises(InputError, match=r"/nowhere/a, /nowhere/b are not here. Choose one with --only"):
        fleet(tmp_path, [a, b], model=V3)
    with pytest.raises(InputError, match="Leave --model out"):
        fleet(tmp_path, [pod(SERVER)], model=V3)


def test_only_and_allow_partial_on_the_command_line(tmp_path):
    closed = pod({"resources": {"limits": {"nvidia.com/gpu": 1}}}, name="closed")
    (tmp_path / "a.yaml").write_text(yaml.dump_all([pod(SERVER), closed]))
    words = ("plan", "--deployments", tmp_path / "a.yaml", "--gpu=h200", "--json")
    cli(*words).failed(2, "asks for GPUs")
    assert cli(*words, "--only", "p").ok().json["name"] == "Pod/p/c"
    assert len(cli(*words, "--allow-partial").ok().json["skipped"]) == 1
    cli("plan", "--model", QWEN, "--only", "p").failed(2, "Give --deployments too")


def test_whole_deployments_may_share_a_name_and_a_patch_is_refused(tmp_path):
    assert len(fleet(tmp_path, NAMED.replace("code", "chat"), suffix=".toml", only=["chat"]).plans) == 2
    whole = [pod(SERVER | {"image": "ours"})]
    assert [made.name for made in fleet(tmp_path, whole, whole).plans] == ["Pod/p/c"] * 2
    for patch in (SERVER, {"name": "c", "image": "newer", "env": env(VLLM_USE_DEEP_GEMM="0")}):
        with pytest.raises(InputError, match=r"Pod/p/c is in both .*0\.yaml and .*1\.yaml.*kustomize build"):
            fleet(tmp_path, whole, [pod(patch)])
    apart = fleet(tmp_path, [pod(SERVER, namespace="a"), pod(SERVER, namespace="b")], *[[{"containers": [SERVER]}]] * 2)
    assert [made.name for made in apart.plans] == ["a/Pod/p/c", "b/Pod/p/c", "", ""]


@pytest.mark.parametrize("suffix", [".yaml", ""])
@pytest.mark.parametrize(
    "text",
    [
        yaml.dump(pod(SERVER)) + "---\nkind: Alert\ntext: |\n  {{ if .Firing }}{{ .Name }}{{ end }}\nmatch: =\n",
        f"a: &n 8\nb: &n 2\ncontainers:\n- command: [vllm, serve, {QWEN}, -tp, *n]",
        f"base: &base {{command: [vllm], args: [x]}}\ncontainers:\n- <<: *base\n  args: [serve, {QWEN}, -tp, 2]",
        json.dumps({**pod(SERVER), "note": "\U0001f680"}, indent="\t"),
        json.dumps({"kind": "List", "apiVersion": "v1", "items": [pod(SERVER)]}),
        json.dumps({"kind": "Service"}) + json.dumps(pod(SERVER)),
    ],
    ids=["braces and =", "an anchor twice", "a merge", "tabs", "a list on one line", "JSON after JSON"],
)
def test_what_kubectl_accepts(text, suffix, tmp_path):
    assert summary(fleet(tmp_path, text, suffix=suffix)) == [f"vllm: {QWEN} --tp 2"]


def test_yaml_values_are_those_of_pyyaml():
    text = "a: &a {x: 1, y: [0x1f, 1.5, no, ~, '1', !!str 2, 2020-01-02]}\nb: {y: 0, <<: [*a, {x: 2, z: 3}]}\n---\n- ''"
    assert yaml_documents(text, "") == list(yaml.safe_load_all(text))
    assert yaml_documents("[010, 1.10, no, 1:30, ~, <<]", "", typed=False) == [
        ["010", "1.10", "no", "1:30", None, "<<"]
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("suffix", "text", "encodings"),
    [
        (".json", json.dumps(pod(SERVER), indent=1), "utf-8-sig utf-16 utf-16-le"),
        (".yaml", yaml.dump(pod(SERVER)), "utf-8-sig utf-16"),
        (".toml", f"[[deployment]]\ncommand = '''vllm serve {QWEN} \\\n -tp 2'''", "utf-8-sig"),
        (".sh", f"vllm serve {QWEN} \\\n -tp 2\n", "utf-8-sig"),
    ],
    ids=["JSON", "YAML", "TOML", "script"],
)
def test_an_encoding_is_read_or_named(suffix, text, encodings, encoding, tmp_path):
    data = text.replace("\n", "\r\n").encode(encoding)
    if encoding in encodings.split():
        assert summary(fleet(tmp_path, data, suffix=suffix)) == [f"vllm: {QWEN} --tp 2"]
    else:
        with pytest.raises(InputError, match="Save it as UTF-8"):
            fleet(tmp_path, data, suffix=suffix)


@pytest.mark.parametrize(
    "default", ["".join(f"env.V{n} = 1\n" for n in range(1000)), f'flags = "{"--a " * 10_000}"\n'], ids=["env", "flags"]
)
def test_defaults_count_once_for_each_deployment(default, tmp_path):
    with pytest.raises(InputError, match="above its tables: the input is over the limit"):
        fleet(tmp_path, default + "[[deployment]]\n" * 1001, suffix=".toml")
