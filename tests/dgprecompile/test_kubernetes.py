"""A pod is planned with the variables and the GPU that the cluster would give it, or says what cannot be known."""

import base64
from contextlib import nullcontext

import pytest

from dgprecompile import InputError
from dgprecompile.planning.fleet.entry import Budget
from dgprecompile.planning.fleet.pod_variables import expanded
from tests.dgprecompile.fleets import GPUS, QWEN, SERVER, env, fleet, pod, summary, thing

pytestmark = pytest.mark.quick

BY_VARIABLE = {"name": "c", "command": ["vllm", "serve", QWEN, "-tp", "$(TP)"]}
TP2, TP4 = (f"vllm: {QWEN} --tp {size}" for size in (2, 4))
CONFIG = thing("ConfigMap", "settings", data={"TP": "2", "P": "4"})
FROM_CONFIG = {"envFrom": [{"configMapRef": {"name": "settings"}}]}
PRODUCT = "nvidia.com/gpu.product"


def key(kind, key="TP", name="settings", **more):
    return {f"{kind}KeyRef": {"name": name, "key": key, **more}}


@pytest.mark.parametrize(
    ("container", "source", "expected"),
    [
        (FROM_CONFIG, CONFIG, TP2),
        ({"envFrom": [{"prefix": "T", "configMapRef": {"name": "settings"}}]}, CONFIG, TP4),
        ({**FROM_CONFIG, "env": env(TP="$(P)")}, CONFIG, TP4),
        ({"env": env(TP=key("configMap", "P"))}, CONFIG, TP4),
        ({**FROM_CONFIG, "env": env(TP=key("configMap", "absent", optional=True))}, CONFIG, TP2),
        (
            {"env": env(TP=key("secret"))},
            thing("Secret", "settings", data={"TP": base64.b64encode(b"4").decode()}),
            TP4,
        ),
        ({"envFrom": [{"secretRef": {"name": "settings"}}]}, thing("Secret", "settings", stringData={"TP": "2"}), TP2),
    ],
)
def test_variables_come_from_any_file_of_the_input(container, source, expected, tmp_path):
    assert summary(fleet(tmp_path, [pod(BY_VARIABLE | container)], [source])) == [expected]


def test_a_pod_gets_the_config_map_of_its_own_namespace_and_file(tmp_path):
    server, other = BY_VARIABLE | FROM_CONFIG, {"data": {"TP": "4"}}
    maps = [
        thing("ConfigMap", "settings", namespace="a", data={"TP": "2"}),
        thing("ConfigMap", "settings", "v1", "b", **other),
    ]
    assert summary(fleet(tmp_path, [pod(server, namespace="a"), pod(server, namespace="b")], maps)) == [TP2, TP4]
    assert summary(fleet(tmp_path, [CONFIG, pod(server)], [CONFIG | other, pod(server, name="q")])) == [TP2, TP4]
    for namespace in ("c", None):
        assert (
            "ConfigMap settings is not in"
            in summary(fleet(tmp_path, [pod(SERVER | FROM_CONFIG, namespace=namespace)], maps, allow_partial=True))[1]
        )


@pytest.mark.parametrize(
    ("container", "named"),
    [
        (FROM_CONFIG, "ConfigMap settings"),
        ({"envFrom": [{"configMapRef": {"name": "hf-token", "optional": True}}]}, "ConfigMap hf-token"),
        *(
            ({"envFrom": [{"secretRef": {"name": name}}]}, name)
            for name in ("tuning-secret", "tokenizer", "max-tokens")
        ),
        *(({"envFrom": [{"secretRef": {"name": name}}]}, None) for name in ("hf-token-secret", "s3-credentials")),
        ({"envFrom": [{"prefix": "DB_", "secretRef": {"name": "database"}}]}, None),
        ({"env": env(VLLM_USE_DEEP_GEMM=key("secret", name="hf-token-secret"))}, "VLLM_USE_DEEP_GEMM"),
        ({"env": env(A=key("configMap"), DG_JIT_CPP_STANDARD="$(A)")}, "DG_JIT_CPP_STANDARD"),
        ({"env": env(A=key("configMap")), "args": ["--enforce-eager", "$(A)"]}, "A"),
        ({"env": env(HF_TOKEN=key("secret"), VLLM_API_KEY=key("secret"), SGLANG_X=key("secret"))}, None),
        (
            {"env": env(VLLM_HOST_IP={"fieldRef": {"fieldPath": "status.podIP"}}), "args": ["--host=$(VLLM_HOST_IP)"]},
            None,
        ),
    ],
)
def test_only_what_may_change_kernels_is_unknown(container, named, tmp_path):
    with pytest.raises(InputError, match=f"(?s)--allow-partial.* {named} ") if named else nullcontext():
        fleet(tmp_path, [pod(SERVER | container)])
    deployment, *unknown = summary(fleet(tmp_path, [pod(SERVER | container)], allow_partial=True))
    assert deployment == TP2 and [f" {named} " in line for line in unknown] == [True] * bool(named)


def test_a_credential_stays_in_its_secret(tmp_path):
    secret = thing("Secret", "settings", stringData={"TP": "hunter2"})
    misplaced = {"env": env(HF_TOKEN=key("secret")), "args": ["$(HF_TOKEN)"]}
    said = str(summary(fleet(tmp_path, [pod(SERVER | misplaced), secret], allow_partial=True)))
    assert "HF_TOKEN" in said and "hunter2" not in said


def test_expansion_is_the_kubelets():
    cases = {"$(A)$(B)": "1$(B)", "$$(A)$$": "$(A)$", "$(echo $(A))": "$(echo $(A))", "$(U)x": "${U}x", "$($$": "$($"}
    assert {text: expanded(text, {"A": "1", "U": "$U"}, Budget()) for text in cases} == cases


def test_a_script_in_a_config_map_is_read(tmp_path):
    container = {"command": ["bash", "/app/go.sh"], "volumeMounts": [{"name": "v", "mountPath": "/app/"}], **GPUS}
    volume = {"name": "v", "configMap": {"name": "scripts", "items": [{"key": "k", "path": "go.sh"}]}}
    scripts = thing("ConfigMap", "scripts", data={"k": f"#!/bin/bash\nexec vllm serve {QWEN} -tp 4\n"})
    assert summary(fleet(tmp_path, [pod(container, volumes=[volume]), scripts])) == [TP4]


@pytest.mark.parametrize(
    ("command", "mount", "projected"),
    [
        (["vllm", "serve", "--config", "/etc/s/c.yaml"], {"mountPath": "/etc/s"}, False),
        (["vllm", "serve", "--config", "/etc/one.yaml"], {"mountPath": "/etc/one.yaml", "subPath": "c.yaml"}, True),
        (["sh", "-c", f". /s/sizes && vllm serve {QWEN} -tp $N"], {"mountPath": "/s"}, False),
    ],
)
def test_other_files_in_a_config_map_are_read(command, mount, projected, tmp_path):
    volume = {"configMap": {"name": "p"}}
    volumes = [{"name": "v", **({"projected": {"sources": [volume]}} if projected else volume)}]
    files = thing("ConfigMap", data={"c.yaml": f"model: {QWEN}\ntensor-parallel-size: 4", "sizes": "N=4"})
    server = pod({"command": command, "volumeMounts": [{"name": "v", **mount}]}, volumes=volumes)
    assert summary(fleet(tmp_path, [server, files])) == [TP4]
    with pytest.raises(InputError, match=mount["mountPath"]):
        fleet(tmp_path, [server])


def test_a_variable_that_only_holds_flags_is_judged_by_them(tmp_path):
    variables = env(IP={"fieldRef": {"fieldPath": "status.podIP"}}, VLLM_EXTRA_ARGS="-tp 4 --host $(IP)")
    server = {"command": ["sh", "-c", f"vllm serve {QWEN} $VLLM_EXTRA_ARGS"], "env": variables}
    assert summary(fleet(tmp_path, [pod(server)])) == [TP4]


def required(*terms):
    keys = ("key", "operator", "values")
    terms = [{"matchExpressions": [dict(zip(keys, each, strict=True)) for each in term]} for term in terms]
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


def selector(key, value):
    return {"nodeSelector": {key: value}}


PREFERRED = [{"preference": {"matchExpressions": [{"key": PRODUCT, "operator": "In", "values": ["NVIDIA-B200"]}]}}]


@pytest.mark.parametrize(
    ("spec", "gpus"),
    [
        (selector(PRODUCT, "NVIDIA-H100-80GB-HBM3-SHARED"), "h100"),
        (selector("cloud.google.com/gke-accelerator", "nvidia-h100-mega-80gb"), "h100"),
        (selector("node.kubernetes.io/instance-type", "BM.GPU.H100.8"), "h100"),
        (selector("karpenter.k8s.aws/instance-gpu-name", "b200"), "b200"),
        (selector("node.kubernetes.io/instance-type", "p6e-gb200.36xlarge"), "gb200"),
        (selector("node.kubernetes.io/instance-type", "Standard_NC80adis_H100_v5"), "h100-nvl"),
        ({"nodeSelector": {"nvidia.com/gpu.present": "true", "accelerator": "nvidia", "zone": "a"}}, "h20"),
        ({"nodeSelector": {"node.kubernetes.io/instance-type": "ours", PRODUCT: "NVIDIA-B200"}}, "b200"),
        (required([(PRODUCT, "In", ["NVIDIA-B200", "NVIDIA-H200"])]), "b200 h200"),
        (required([(PRODUCT, "In", ["NVIDIA-B200", "NVIDIA-H200"]), (PRODUCT, "NotIn", ["NVIDIA-B200"])]), "h200"),
        (required([(PRODUCT, "In", ["NVIDIA-B200"])], [("zone", "In", ["a"])]), "b200 h20"),
        (required([(PRODUCT, "In", ["NVIDIA-B200", "NVIDIA-H200"])]) | selector(PRODUCT, "NVIDIA-B200"), "b200"),
        (required([(PRODUCT, "In", ["NVIDIA-B200"])], []), "b200"),
        (
            required([(PRODUCT, "In", ["NVIDIA-B200", "NVIDIA-H200"]), (PRODUCT, "NotIn", ["NVIDIA-B200-SHARED"])]),
            "b200 h200",
        ),
        (
            required(
                [("accelerator", "In", ["h100", "h200", "b200"]), (PRODUCT, "In", ["NVIDIA-H100-PCIe", "NVIDIA-H200"])]
            ),
            "h100 h200 h100-pcie",
        ),
        ({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": PREFERRED}}}, "b200 h20"),
    ],
)
def test_a_pod_is_planned_for_each_gpu_that_it_may_get(spec, gpus, tmp_path):
    plans = fleet(tmp_path, [pod(SERVER, **spec)], gpu=["h20"]).plans
    assert [(made.gpu.name, made.unknown) for made in plans] == [(name, ()) for name in gpus.split()]
    assert not any(made.unknown for made in fleet(tmp_path, [pod(SERVER, **spec)], gpu=[]).plans)


@pytest.mark.parametrize(
    ("spec", "container", "named"),
    [
        (selector(PRODUCT, "NVIDIA-H200-MIG-3g.71gb"), {}, "MIG-3g.71gb"),
        (selector(PRODUCT, "NVIDIA-H200"), {"resources": {"limits": {"nvidia.com/mig-3g.71gb": 1}}}, "mig-3g.71gb"),
        (
            {"nodeSelector": {PRODUCT: "NVIDIA-B200", "cloud.google.com/gke-gpu-partition-size": "1g.23gb"}},
            {},
            "1g.23gb",
        ),
        (selector("node.kubernetes.io/instance-type", "p9.48xlarge"), {}, "p9.48xlarge"),
        (selector("nvidia.com/gpu.family", "blackwell"), {}, "blackwell"),
        (selector("agentpool", "b200-spot"), {}, "b200-spot"),
        (required([(PRODUCT, "In", ["NVIDIA-B200", "NVIDIA-X1"])]), {}, "NVIDIA-X1"),
        (required([(PRODUCT, "NotIn", ["NVIDIA-H200"])]), {}, "NotIn"),
    ],
)
def test_a_gpu_that_is_not_known_needs_the_option(spec, container, named, tmp_path):
    [line] = summary(fleet(tmp_path, [pod(SERVER | container, **spec)], gpu=[], allow_partial=True))[1:]
    assert named in line and "--gpu" in line
    made = fleet(tmp_path, [pod(SERVER | container, **spec)], gpu=["sm90:60"]).plans[-1]
    assert (made.gpu.spec, made.unknown) == ("sm90:60", ())


@pytest.mark.parametrize(
    "closed",
    [
        pod({"name": "c", "image": "ours", **GPUS}, name="closed"),
        pod({"name": "c", "command": ["/opt/start"], "resources": {"claims": [{"name": "a"}]}}, name="closed"),
        pod({"name": "c", "command": ["bash", "/opt/start.sh"], **GPUS}, name="closed"),
        thing("NIMService", "closed", spec={"image": {"repository": "ours"}, **GPUS}),
    ],
)
def test_a_gpu_pod_that_cannot_be_read_is_not_skipped(closed, tmp_path):
    with pytest.raises(InputError, match=r"closed.*asks for GPUs.*--allow-partial"):
        fleet(tmp_path, [pod(SERVER), closed])
    read = fleet(tmp_path, [pod(SERVER), closed], allow_partial=True)
    assert summary(read) == [TP2] and ["closed" in line for line in read.skipped] == [True]


@pytest.mark.parametrize("resource", ["amd.com/gpu", "google.com/tpu"])
def test_a_server_on_another_makers_chip_is_skipped(resource, tmp_path):
    read = fleet(tmp_path, [pod(SERVER), pod(SERVER | {"resources": {"limits": {resource: 4}}}, name="other")])
    assert summary(read) == [TP2] and [resource in line for line in read.skipped] == [True]


def test_an_unread_script_is_refused_only_in_an_engines_image(tmp_path):
    other = {"name": "c", "command": ["bash", "/opt/start.sh"]}
    assert len(fleet(tmp_path, [pod(SERVER, other | {"image": "proxy"})]).skipped) == 1
    with pytest.raises(InputError, match=r"may be a server, and the script /opt/start\.sh is not here"):
        fleet(tmp_path, [pod(SERVER, other | {"image": "lmsysorg/sglang"})])


def test_an_init_container_with_gpus_is_no_server(tmp_path):
    read = fleet(tmp_path, [pod(SERVER, initContainers=[{"name": "check", "command": ["nvidia-smi"], **GPUS}])])
    assert read.skipped == ["Pod/p/check: its command starts no SGLang or vLLM server"]


def test_the_groups_of_an_object_have_their_own_names(tmp_path):
    groups = [{"groupName": name, "template": pod(SERVER)} for name in ("a", "b", "b")]
    plans = fleet(tmp_path, [thing("RayCluster", spec={"workerGroupSpecs": groups})]).plans
    assert [made.name for made in plans] == ["RayCluster/p/a/c", "RayCluster/p/b/c", "RayCluster/p/b/c-2"]


def test_a_merge_replaces_the_keys_above_it_only_for_kubectl(tmp_path):
    base = f"x-base: &base {{image: i, command: [vllm, serve, {QWEN}, -tp, '2']}}\n"
    own = f"command: [vllm, serve, {QWEN}, -tp, '4']"
    containers = f"[{{name: a, {own}, <<: *base}}, {{name: b, <<: *base, {own}}}]"
    assert summary(fleet(tmp_path, f"{base}apiVersion: v1\nkind: Pod\nspec: {{containers: {containers}}}")) == [
        TP2,
        TP4,
    ]
    assert summary(fleet(tmp_path, f"{base}services: {{a: {{{own}, <<: *base}}}}")) == [TP4]
