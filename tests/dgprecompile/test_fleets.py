"""Deployments files: commands in TOML, and Kubernetes YAML."""

import pytest

from dgprecompile import InputError, plan
from dgprecompile.planning.fleet import read_fleet
from tests.dgprecompile.configs import found
from tests.support import ROOT, cli

pytestmark = pytest.mark.quick

V3 = "deepseek-ai/DeepSeek-V3"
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
    plans = read_fleet(tmp_path / "fleet.toml", {"gpu": "h200"})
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
    assert done.json["unchecked"] == [
        "the value of SGLANG_SHARED_EXPERT_TP1 is not in the manifest. Write it under `value`."
    ]
    assert done.json["skipped"] == [
        "LeaderWorkerSet/chat/fetch: its command starts no SGLang or vLLM server",
        "LeaderWorkerSet/chat/proxy: it has no command or args, so only its image knows what it runs",
    ]
    assert "skipped LeaderWorkerSet/chat/proxy" in done.err
    assert len(cli("plan", *["--deployments", MANIFESTS] * 2, "--json").ok().json["deployments"]) == 6


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("apiVersion: v1\nkind: Service", "no container that starts a server"),
        ("containers:\n- args: vllm serve", "`args` is not a list"),
        (f"containers:\n- name: x\n  args: [vllm, serve, {V3}, -tp, 3]", "document 1/x: .*heads"),
        ("a: [\n", "line 2: not valid YAML"),
        ("a: !!int x", "does not allow"),
        ("{{- if .Values.on }}\napiVersion: v1", "helm template"),
    ],
)
def test_bad_manifests(text, phrase, tmp_path):
    (tmp_path / "pod.yaml").write_text(text)
    with pytest.raises(InputError, match=phrase):
        read_fleet(tmp_path / "pod.yaml", {"gpu": "h200"})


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
        read_fleet(tmp_path / "big.yaml", {})
