"""Makes the pods that LeaderWorkerSet's, Dynamo's, KServe's and OME's operators make of their objects."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from dgprecompile.planning.fleet.containers import placeholder
from dgprecompile.planning.fleet.entry import Table, is_on, list_at, merged, table_at, tables_at, text_at, text_of
from dgprecompile.planning.fleet.nodes import gpu_count
from dgprecompile.planning.fleet.objects import Object, Objects, Pod

_KSERVE, _OME = "serving.kserve.io", "ome.io"
MODEL_MOUNT = "/mnt/models"
_DYNAMO_MODULE = r"(?:dynamo\.(?:sglang|vllm)|sglang\.launch_server)"
_GIVE_IT = "Give its manifest with another --deployments."


def _group_variables(size: str, leader: bool) -> dict[str, str]:
    return {
        "LWS_LEADER_ADDRESS": placeholder("LWS_LEADER_ADDRESS"),
        "LWS_GROUP_SIZE": size,
        "LWS_WORKER_INDEX": "0" if leader or size == "1" else placeholder("LWS_WORKER_INDEX"),
    }


def _number(node: Table, key: str, default: int) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text := text_at(node, key)) else default


def group_pods(place: tuple[str, ...], group: Table) -> Iterator[Pod]:
    """The pods of a `leaderWorkerTemplate`. With no template of its own, the leader is one of the workers."""
    size = text_at(group, "size") or "1"
    if leader := table_at(group, "leaderTemplate", "spec"):
        yield Pod((*place, "leader"), leader, injected=_group_variables(size, True))
    worker = table_at(group, "workerTemplate", "spec")
    yield Pod(place, worker, injected=_group_variables(size, False), has_leader=bool(leader))


def _dynamo_graph(found: Object, objects: Objects) -> Iterator[Pod]:
    """The pods of a Dynamo graph. v1alpha1 has `services` and `envs`, and v1beta1 has `components` and `env`."""
    shared = [*tables_at(found.spec, "envs"), *tables_at(found.spec, "env")]
    services = table_at(found.spec, "services")
    for name in services:
        yield from _dynamo_pods((str(name),), table_at(services, name), shared)
    for component in tables_at(found.spec, "components"):
        yield from _dynamo_pods((text_at(component, "name"),), component, shared)


def _dynamo_component(found: Object, objects: Objects) -> Iterator[Pod]:
    return _dynamo_pods((), found.spec, [])


def _dynamo_pods(place: tuple[str, ...], component: Table, shared: list[Table]) -> Iterator[Pod]:
    """The pods of a Dynamo component. The operator changes only the main container."""
    pod = table_at(component, "podTemplate", "spec") or table_at(component, "extraPodSpec")
    containers = tables_at(pod, "containers")
    main = next((each for each in containers if each.get("name") == "main"), None)
    yield Pod(place, {**pod, "containers": [each for each in containers if each is not main]})
    main = main or {**table_at(pod, "mainContainer"), "name": ""}
    env = [*shared, *tables_at(component, "envs"), *tables_at(main, "env")]
    secret = [{"secretRef": {"name": name}} for name in [text_at(component, "envFromSecret")] if name]
    main = {**main, "env": env, "envFrom": [*tables_at(main, "envFrom"), *secret]}
    if not main.get("command") and len(list_at(main, "args")) == 1:
        main["command"] = ["/bin/sh", "-c"]
    main["resources"] = merged(table_at(component, "resources"), table_at(main, "resources"))
    if "multinode" in component and (nodes := _number(table_at(component, "multinode"), "nodeCount", 2)) > 1:
        main |= _on_nodes(main, nodes)
    mounts = tables_at(component, "volumeMounts")
    caches = [text_at(mount, "mountPoint") for mount in mounts if is_on(mount, "useAsCompilationCache")]
    caches += [text_at(cache, "mountPath") for cache in [table_at(component, "compilationCache")] if cache]
    if caches and "sglang" not in str([main.get("command"), main.get("args")]):  # it sets nothing for SGLang
        env.append({"name": "VLLM_CACHE_ROOT", "value": caches[0] or "/root/.cache/vllm"})
    yield Pod(place, {**pod, "containers": [main], "initContainers": []})


def _on_nodes(main: Table, nodes: int) -> Table:
    """A leader's `command` and `args`, with the flags for several nodes by which the engines choose kernels."""
    words = {key: [text_of(word, key) for word in list_at(main, key)] for key in ("command", "args")}
    text, gpus = " ".join(words["args"]), gpu_count(main)
    tensor, pipeline, data = (
        int(found[1]) if (found := re.search(rf"--{kind}-parallel-size\s+([1-9][0-9]{{0,8}})\b", text)) else 1
        for kind in ("tensor", "pipeline", "data")
    )
    added = {"sglang": f"--nnodes {nodes} --dist-init-addr leader:29500", "vllm": ""}
    if 0 < gpus < tensor * pipeline:
        added["vllm"] = f"--nnodes {nodes}"
    elif 0 < gpus < tensor * pipeline * data and "--enable-elastic-ep" not in text:
        added["vllm"] = f"--data-parallel-size-local {gpus // (tensor * pipeline)}"

    def extended(word: str) -> list[str]:
        if re.fullmatch(_DYNAMO_MODULE, word):
            return [word, *added["vllm" if "vllm" in word else "sglang"].split()]
        return [re.sub(rf"(?<=-m ){_DYNAMO_MODULE}(?!\S)", lambda found: " ".join(extended(found[0])), word)]

    return {key: [part for word in each for part in extended(word)] for key, each in words.items()}


def _llm_service(found: Object, objects: Objects) -> Iterator[Pod]:
    spec: Table = {}
    for reference in tables_at(found.spec, "baseRefs"):
        name = text_at(reference, "name")
        if not (base := objects.find("LLMInferenceServiceConfig", name, found)):
            yield Pod((), {}, unreadable=f"its LLMInferenceServiceConfig {name} is not in the input. {_GIVE_IT}")
            return
        spec = merged(spec, objects.used(base))
    spec = merged(spec, found.spec)
    yield from _llm_pods((), spec, spec)
    if spec.get("prefill") is not None:
        yield from _llm_pods(("prefill",), table_at(spec, "prefill"), spec)


def _llm_pods(place: tuple[str, ...], workload: Table, spec: Table) -> Iterator[Pod]:
    """The pods of a KServe LLM workload. A main container with no command gets that of KServe's own templates."""
    sizes, has_workers = table_at(workload, "parallelism"), workload.get("worker") is not None
    command = ["vllm", "serve", MODEL_MOUNT, "--tensor-parallel-size", text_at(sizes, "tensor") or "1"]
    data, local = _number(sizes, "data", 1), _number(sizes, "dataLocal", 1)
    if has_workers:
        command += ["--data-parallel-size", str(data), "--data-parallel-size-local", str(local)]
        command += ["--enable-expert-parallel"] * is_on(sizes, "expert")
    by_data = bool(sizes.get("data") or sizes.get("dataLocal"))
    size = max(1, data // max(1, local)) if by_data else _number(sizes, "pipeline", 1)
    for role in ("template", "worker")[: 1 + has_workers]:
        pod, where = table_at(workload, role), (*place, "worker") if role == "worker" else place
        containers = tables_at(pod, "containers")
        main = next((each for each in containers if each.get("name") == "main"), {"name": "main"})
        yield Pod(where, {**pod, "containers": [each for each in containers if each is not main]})
        preset = not main.get("command")
        if preset and has_workers and not by_data:
            yield Pod(where, {}, unreadable="KServe's templates start workers only by `data`. Write the command in.")
            continue
        main = _rendered({**main, "command": [*command, "$(VLLM_ADDITIONAL_ARGS)"]} if preset else main, spec)
        if re.search(r"\{\{[^{}]{0,200}\.Spec\b", str(main)):
            yield Pod(where, {}, unreadable="it has a Go template that is not read here. Write its values in.")
            continue
        main = {"resources": {"limits": {"gpu": 1}}} | main  # it is a server, whatever it asks for
        yield Pod(
            where,
            {**pod, "containers": [main], "initContainers": []},
            defaults={"HOME": "/home", "VLLM_ADDITIONAL_ARGS": ""},
            injected=_group_variables(str(size), role == "template") if has_workers else None,
            model_uri=text_at(table_at(spec, "model"), "uri"),
            evaluated=preset,
        )


def _rendered(node: Any, spec: Table) -> Any:
    """Fills in the simplest of Go's templates, such as `{{ .Spec.Parallelism.Tensor }}`."""

    def value(found: re.Match[str]) -> str:
        *tables, key = (part[0].lower() + part[1:] for part in found[1].split("."))
        text = text_at(table_at(spec, *tables), key)
        return text if 0 < len(text) <= 256 else found[0]

    if isinstance(node, dict):
        return {key: _rendered(item, spec) for key, item in node.items()}
    if isinstance(node, list):
        return [_rendered(item, spec) for item in node]
    return re.sub(r"\{\{ ?\.Spec\.(\w+(?:\.\w+){0,4}) ?\}\}", value, node) if isinstance(node, str) else node


def _runtime_of(service: Object, objects: Objects) -> tuple[str, Object | None]:
    """The runtime that an InferenceService names, or else the only one of the input that may serve it."""
    model = table_at(service.spec, "predictor", "model")
    if name := text_at(model, "runtime") or text_at(table_at(service.spec, "runtime"), "name"):
        return name, objects.find("ServingRuntime", name, service)
    runtimes = objects.of_kind("ServingRuntime", service.group)
    if wanted := text_at(table_at(model, "modelFormat"), "name"):
        formats = (tables_at(each.spec, "supportedModelFormats") for each in runtimes)
        runtimes = [each for each, its in zip(runtimes, formats, strict=True) if wanted in (f.get("name") for f in its)]
    return "", runtimes[0] if len(runtimes) == 1 and (model or service.group == _OME) else None


def _no_runtime(name: str) -> Pod:
    which = f"its ServingRuntime {name} is not in the input" if name else "it does not name its ServingRuntime"
    return Pod((), {}, unreadable=f"{which}, so its command is not known. Give that with another --deployments.")


def _runtime(found: Object, objects: Objects) -> Iterator[Pod]:
    """The pods of a ServingRuntime, unless a service of the input uses it: it is then planned with that service."""
    if any(_runtime_of(each, objects)[1] is found for each in objects.of_kind("InferenceService", found.group)):
        return
    if re.search(rf"\$[({{]?MODEL_PATH|{MODEL_MOUNT}", text := json.dumps(found.spec)) and '"MODEL_PATH"' not in text:
        yield Pod((), {}, skipped="it names no model, and no InferenceService of the input uses it")
    elif found.group == _OME:
        for role in ("engine", "decoder"):
            yield from _ome_pods(role, found.spec, table_at(found.spec, f"{role}Config"), Pod((), {}))
    else:
        yield Pod((), found.spec)


def _kserve_service(found: Object, objects: Objects) -> Iterator[Pod]:
    predictor = table_at(found.spec, "predictor")
    model = table_at(predictor, "model")
    env = (item for container in tables_at(predictor, "containers") for item in tables_at(container, "env"))
    uri = next((text_at(item, "value") for item in env if item.get("name") == "STORAGE_URI"), "")
    name, runtime = _runtime_of(found, objects)
    if not model:
        yield Pod((), predictor, model_uri=uri)
    elif runtime is None:
        serves = gpu_count(model) or re.search("vllm|sglang|huggingface", f"{name} {model.get('modelFormat')}".lower())
        yield _no_runtime(name) if serves else Pod((), {}, skipped="it asks for no GPUs, and its runtime is not here")
    else:
        spec = objects.used(runtime)
        containers = tables_at(spec, "containers")
        base = next((each for each in containers if each.get("name") == "kserve-container"), {})
        main = merged(base, model) | {"name": "", "args": [*list_at(base, "args"), *list_at(model, "args")]}
        pod = merged(spec, predictor) | {"containers": [main, *(each for each in containers if each is not base)]}
        yield Pod((), pod, model_uri=text_at(model, "storageUri"))


def _ome_service(found: Object, objects: Objects) -> Iterator[Pod]:
    name, runtime = _runtime_of(found, objects)
    if runtime is None:
        yield _no_runtime(name)
        return
    spec = objects.used(runtime)
    wanted = text_at(table_at(found.spec, "model"), "name")
    model = objects.find("BaseModel", wanted, found)
    storage = table_at(model.spec, "storage") if model else {}
    if not storage and '"MODEL_PATH"' not in (text := json.dumps([spec, found.spec])) and "MODEL_PATH" in text:
        yield Pod((), {}, unreadable=f"its BaseModel {wanted} is not in the input. {_GIVE_IT}")
        return
    base = Pod((), {}, {"MODEL_PATH": MODEL_MOUNT}, model_uri=text_at(storage, "storageUri"))
    if re.search('"accelerator(Selector|Override)"', json.dumps(found.spec)):
        base = base._replace(unknown_gpu="an AcceleratorClass")
    for role in ("engine", "decoder"):
        if role in found.spec or role == "engine":
            component = merged(table_at(spec, f"{role}Config"), table_at(found.spec, role))
            yield from _ome_pods(role, spec, component, base)


def _ome_pods(role: str, runtime: Table, component: Table, base: Pod) -> Iterator[Pod]:
    if any(each.get("acceleratorConfig") for each in tables_at(runtime, "supportedModelFormats")):
        sentence = "its runtime's `acceleratorConfig` changes its flags by GPU. Give the pods that OME made of it."
        base = base._replace(unknown=(sentence,))
    size = 1 + _number(table_at(component, "worker"), "size", 0)
    parts = [part for part in ("leader", "worker") if component.get(part)]
    for part in parts or [""]:
        pod = table_at(component, part) if part else component
        selectors = ({key: each.get(key) for key in ("nodeSelector", "affinity")} for each in (runtime, component))
        pod, injected = merged(merged(*selectors), pod), _group_variables(str(size), part == "leader") if part else {}
        runner, containers = table_at(pod, "runner"), tables_at(pod, "containers")
        if count := gpu_count(runner):
            injected["PARALLELISM_SIZE"] = str(count * size)
        pod["containers"] = merged(containers, [runner]) if runner else containers
        yield base._replace(place=(role, part), spec=pod, injected=injected)


def _nothing(found: Object, objects: Objects) -> Iterator[Pod]:
    return iter(())


_OPERATORS: dict[tuple[str, str], Callable[[Object, Objects], Iterator[Pod]]] = {
    ("nvidia.com", "DynamoGraphDeployment"): _dynamo_graph,
    ("nvidia.com", "DynamoComponentDeployment"): _dynamo_component,
    (_KSERVE, "LLMInferenceService"): _llm_service,
    (_KSERVE, "LLMInferenceServiceConfig"): _nothing,
    (_KSERVE, "InferenceService"): _kserve_service,
    (_KSERVE, "ServingRuntime"): _runtime,
    (_OME, "InferenceService"): _ome_service,
    (_OME, "ServingRuntime"): _runtime,
    ("apiextensions.k8s.io", "CustomResourceDefinition"): _nothing,
}


def operated_pods(found: Object, objects: Objects) -> Iterator[Pod] | None:
    """The pods that an operator makes of an object. None for a kind whose pods are written out in it."""
    operator = _OPERATORS.get((found.group, found.kind.removeprefix("Cluster")))
    return operator(found, objects) if operator else None
