"""The objects of LeaderWorkerSet, Dynamo, KServe and OME give the plans of the commands that their operators make."""

import pytest

from dgprecompile import InputError, plan
from dgprecompile.engines.command import read_command
from dgprecompile.planning.fleet.files import entries_in
from tests.dgprecompile.fleets import GPUS, QWEN, SERVER, V3, env, fleet, pod, summary, thing

pytestmark = pytest.mark.quick

DYNAMO = {"command": ["python3", "-m", "dynamo.vllm"], "args": ["--model", QWEN, "-tp", "$(TP)"]}


def assert_plans(read, **commands):
    """Each keyword is how a deployment's name ends."""
    assert len(read.plans) == len(commands)
    for made, (name, command) in zip(read.plans, commands.items(), strict=True):
        wanted = plan(command=command, gpu="h200")
        assert made.name.endswith(name.replace("_", "/")) and made.unknown == ()
        assert (made.deployment, made.requests) == (wanted.deployment, wanted.requests)


def test_leader_worker_set(tmp_path):
    words = ["vllm", "serve", QWEN, "-tp", "$(N)", "--node-rank", "$(LWS_WORKER_INDEX)"]
    template = pod({"name": "c", "command": words, "env": env(LWS_GROUP_SIZE="8", N="$(LWS_GROUP_SIZE)")})
    group = {"size": 4, "leaderTemplate": template, "workerTemplate": template}
    found = thing("LeaderWorkerSet", api="leaderworkerset.x-k8s.io/v1", spec={"leaderWorkerTemplate": group})
    assert_plans(fleet(tmp_path, [found]), p_leader_c=f"vllm serve {QWEN} -tp 4", p_c=f"vllm serve {QWEN} -tp 4")
    role = {"name": "decode", "spec": {"leaderWorkerTemplate": {"size": 2, "workerTemplate": template}}}
    found = thing("DisaggregatedSet", api="disaggregatedset.x-k8s.io/v1", spec={"roles": [role]})
    assert_plans(fleet(tmp_path, [found]), p_decode_c=f"vllm serve {QWEN} -tp 2")


@pytest.mark.parametrize(
    "script", ["ray start --address=$(LWS_LEADER_ADDRESS):6379 --block", "bash /w/multi-node-serving.sh worker"]
)
def test_a_ray_worker_is_covered_only_by_a_leader(script, tmp_path):
    group = {"size": 2, "workerTemplate": pod({"name": "w", "command": ["sh", "-c", script], **GPUS})}
    found = thing("LeaderWorkerSet", spec={"leaderWorkerTemplate": group})
    with pytest.raises(InputError, match="p/w: it asks for GPUs"):
        fleet(tmp_path, [found, pod(SERVER)])
    group["leaderTemplate"] = pod(SERVER)
    assert_plans(fleet(tmp_path, [found]), leader_c=f"vllm serve {QWEN} -tp 2")


@pytest.mark.parametrize(("cache", "folder"), [({"pvcName": "k", "mountPath": "/k"}, "/k"), ({"pvcName": "k"}, None)])
def test_dynamo_v1beta1(cache, folder, tmp_path):
    components = [
        {"name": "front"},
        {"name": "a", "compilationCache": cache, "podTemplate": pod({"name": "main", **DYNAMO})},
        {"name": "b", "podTemplate": pod({"name": "main", **DYNAMO, "env": env(TP="4")})},
    ]
    spec = {"env": env(TP="2"), "components": components}
    read = fleet(tmp_path, [thing("DynamoGraphDeployment", api="nvidia.com/v1beta1", spec=spec)])
    assert_plans(read, a_main=f"vllm serve {QWEN} -tp 2", b_main=f"vllm serve {QWEN} -tp 4")
    assert [made.cache_variables for made in read.plans] == [(("VLLM_CACHE_ROOT", folder or "/root/.cache/vllm"),), ()]


def test_dynamo_v1alpha1(tmp_path):
    mounts = [{"name": "k", "mountPoint": "/k", "useAsCompilationCache": True}]
    worker = {"envFromSecret": "sizes", "volumeMounts": mounts, "extraPodSpec": {"mainContainer": DYNAMO}}

    def graph(**services):
        return thing("DynamoGraphDeployment", api="nvidia.com/v1alpha1", spec={"services": services})

    read = fleet(tmp_path, [graph(worker=worker), thing("Secret", "sizes", stringData={"TP": "2"})])
    assert_plans(read, p_worker=f"vllm serve {QWEN} -tp 2")
    assert read.plans[0].cache_variables == (("VLLM_CACHE_ROOT", "/k"),)
    with pytest.raises(InputError, match="p/worker: it asks for GPUs"):
        fleet(tmp_path, [graph(worker={"resources": {"limits": {"gpu": "1"}}}), pod(SERVER)])


@pytest.mark.parametrize("in_shell", [False, True])
@pytest.mark.parametrize(
    ("engine", "flags", "added"),
    [
        ("sglang", "--tp 4", "--nnodes 2 --dist-init-addr leader:29500"),
        ("vllm", "--tensor-parallel-size 4", "--nnodes 2"),
        ("vllm", "--data-parallel-size 4", "--data-parallel-size-local 2"),
        ("vllm", "--tensor-parallel-size 2", ""),
    ],
)
def test_dynamo_on_several_nodes(engine, flags, added, in_shell, tmp_path):
    words = f"python3 -m dynamo.{engine} --model {QWEN} {flags}"
    main = {"args": [words]} if in_shell else {"command": words.split()[:3], "args": words.split()[3:]}
    spec = {"multinode": {"nodeCount": 2}, "extraPodSpec": {"mainContainer": main}, **GPUS}
    read = fleet(tmp_path, [thing("DynamoComponentDeployment", api="nvidia.com/v1alpha1", spec=spec)])
    assert_plans(read, p=f"{words} {added}")
    [entry] = entries_in([tmp_path / "0.yaml"], None)
    assert read_command(entry.options["command"]).flags == f"{added} --model {QWEN} {flags}".split()


def kserve(kind, name="p", **spec):
    return thing(kind, name, "serving.kserve.io/v1alpha1", spec=spec)


def test_llm_inference_service(tmp_path):
    more = env(VLLM_ADDITIONAL_ARGS="--max-num-batched-tokens 512\n--served-model-name 'a b'")
    base = kserve("LLMInferenceServiceConfig", "base", model={"uri": f"hf://{QWEN}"}, parallelism={"tensor": 8})
    own = {"name": "main", "command": ["vllm", "serve", "/mnt/models", "-tp", "{{ .Spec.Parallelism.Tensor }}"]}
    service = kserve(
        "LLMInferenceService",
        baseRefs=[{"name": "base"}],
        parallelism={"tensor": 2},
        template={"containers": [own]},
        prefill={"template": {"containers": [{"name": "main", "env": more, "args": ["-tp", "4"]}]}},
    )
    prefill = f"vllm serve {QWEN} -tp 4 --max-num-batched-tokens 512"
    assert_plans(fleet(tmp_path, [service], [base]), p_main=f"vllm serve {QWEN} -tp 2", prefill_main=prefill)
    with pytest.raises(InputError, match="LLMInferenceServiceConfig base is not in the input"):
        fleet(tmp_path, [service])
    on_a_volume = [kserve("LLMInferenceService", model={"uri": "pvc://weights"})]
    with pytest.raises(InputError, match=r"pvc://weights is a URL.*--model"):
        fleet(tmp_path, on_a_volume)
    assert_plans(fleet(tmp_path, on_a_volume, model=QWEN), p_main=f"vllm serve {QWEN} -tp 1")


def test_llm_inference_service_with_workers(tmp_path):
    sizes = {"data": 16, "dataLocal": 8, "expert": True}
    service = kserve("LLMInferenceService", model={"uri": f"hf://{V3}"}, parallelism=sizes, worker={})
    command = f"vllm serve {V3} -tp 1 -dp 16 -dpl 8 -ep"
    assert_plans(fleet(tmp_path, [service]), p_main=command, worker_main=command)


def test_inference_service_and_its_runtime(tmp_path):
    main = {"name": "kserve-container", "command": ["vllm", "serve"], "args": ["/mnt/models", "-tp", "8"]}
    runtime = kserve("ClusterServingRuntime", "r", containers=[main], supportedModelFormats=[{"name": "vLLM"}])
    model = {"modelFormat": {"name": "vLLM"}, "storageUri": f"hf://{QWEN}", "args": ["-tp", "2"]}
    service = kserve("InferenceService", predictor={"model": model})
    assert_plans(fleet(tmp_path, [runtime, service]), InferenceService_p=f"vllm serve {QWEN} -tp 2")
    with pytest.raises(InputError, match="ServingRuntime"):
        fleet(tmp_path, [service, pod(SERVER)])


def test_ome(tmp_path):
    def ome(kind, name, **spec):
        return thing(kind, name, "ome.io/v1beta1", spec=spec)

    words = ["sglang", "serve", "--model-path", "$(MODEL_PATH)", "--tp", "$(PARALLELISM_SIZE)"]
    runner = {"runner": {"name": "c", "command": words, **GPUS}}
    group = {"leader": runner, "worker": {"size": 1, **runner}}
    runtime = ome("ClusterServingRuntime", "r", engineConfig=group, decoderConfig=runner)
    model = ome("ClusterBaseModel", "m", storage={"storageUri": f"hf://{QWEN}", "path": "/raid/m"})
    changes = {"engine": {"worker": {"size": 3}}, "decoder": {}}
    service = ome("InferenceService", "p", model={"name": "m"}, runtime={"name": "r"}, **changes)
    command = f"sglang serve --model-path {QWEN} --tp "
    read = fleet(tmp_path, [runtime, model, service])
    assert_plans(read, leader_c=command + "8", worker_c=command + "8", decoder_c=command + "2")
    with pytest.raises(InputError, match="BaseModel m is not in the input"):
        fleet(tmp_path, [runtime, service])
    words[3] = QWEN
    assert summary(fleet(tmp_path, [runtime])) == [f"sglang: {QWEN} --tp {size}" for size in (4, 4, 2)]
