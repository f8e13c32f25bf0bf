"""Writes small deployments files, and reads them."""

import yaml

from dgprecompile.planning.fleet import read_fleets

V3, QWEN = "deepseek-ai/DeepSeek-V3", "Qwen/Qwen3-32B-FP8"
SERVER = {"name": "c", "command": ["vllm", "serve", QWEN, "-tp", "2"]}
GPUS = {"resources": {"limits": {"nvidia.com/gpu": 2}}}


def thing(kind, name="p", api="v1", namespace=None, **body):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "namespace": namespace}, **body}


def pod(*containers, name="p", namespace=None, **spec):
    return thing("Pod", name, namespace=namespace, spec={"containers": list(containers), **spec})


def env(**values):
    return [
        {"name": name, "valueFrom" if isinstance(value, dict) else "value": value} for name, value in values.items()
    ]


def fleet(folder, *files, suffix=".yaml", only=(), **defaults):
    """Each file is bytes, text, or a list of YAML documents."""
    paths = [folder / f"{number}{suffix}" for number in range(len(files))]
    for path, content in zip(paths, files, strict=True):
        content = yaml.dump_all(content, sort_keys=False) if isinstance(content, list) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_fleets(paths, {"gpu": "h200", **defaults}, only)


def summary(read):
    """Each plan's deployment, and then whatever could not be known."""
    return [made.deployment for made in read.plans] + [line for made in read.plans for line in made.unknown]
