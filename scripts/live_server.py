"""A real SGLang or vLLM server on loopback: starts it, sends it requests, and lists what it compiled."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import time
import timeit
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.engines import ENGINES

OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "FLASHINFER_NO_DOWNLOAD"), "1"),
    **dict.fromkeys(("SGLANG_HOST_IP", "VLLM_HOST_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "NCCL_RAS_ENABLE": "0",
}

# How many prompts, and of how many tokens. None of these is a size that a rehearsal aims for.
_TRAFFIC = [*((1, n) for n in (1, 7, 50, 333, 1000, 4100, 9000)), (2, 20), (7, 100), (37, 61), (120, 30), (300, 10)]

_LONG_ANSWER = 500

_SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 40}
# By vLLM's names.
_OPTIONS: list[dict[str, Any]] = [
    {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.2},
    {"logprobs": 4},
    {"stop_token_ids": [20, 21], "min_tokens": 2},
    {"n": 3},
    {"regex": "[a-f]{2,40}"},
]

# The first that matches a file's path names its JIT, and the kernel.
_PRODUCTS = {
    "torch_compile": r".*/(triton_(?:(?:poi|red|per|tem|for)_\w+)?)\.cubin",
    "deep_gemm": r".*(?:deep_gemm|copy-\w+)/cache/(?:kernel\.)?(\w+)\.\w+/kernel\.cubin",
    "flashinfer": r".*/(?:cached_ops|prebuilt)/.*/([^/]+)\.so",
    "sglang": r".*/(?:tvm-ffi|sglang/jit)/.*/([^/]+)\.so",
    "tilelang": r".*tilelang/.*/(\w+)/[^/]+\.so",
    "triton": r".*(?:triton|inductor).*/([^/.]+)[^/]*\.(?:cubin|so)",
    "other": r".*/([^/]+)\.(?:cubin|so)",
}


def products(home: Path) -> dict[Path, int]:
    """Every compiled file under `home`, with its time. A link into a read-only cache is none."""
    times: dict[Path, int] = {}
    for folder, _, names in os.walk(home):
        for path in (Path(folder, name) for name in names if name.endswith((".cubin", ".so"))):
            with suppress(FileNotFoundError):
                times |= {} if path.is_symlink() else {path: path.stat().st_mtime_ns}
    return times


def compiled_between(before: Mapping[Path, int], after: Mapping[Path, int]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for path in sorted(path for path in after if after[path] != before.get(path)):
        matches = ((jit, re.fullmatch(pattern, str(path))) for jit, pattern in _PRODUCTS.items())
        jit, name = next((jit, found[1]) for jit, found in matches if found)
        names.setdefault(jit, []).append(name)
    return names


class Server(NamedTuple):
    engine: str
    port: int
    seconds: float | None  # to ready; None if it was not ready in time

    def traffic(self) -> list[list[int]]:
        """Requests of many sizes, and with each of the options. Returns the greedy answers to the single ones."""
        numbers, answers = random.Random(0), []

        def prompts(count: int, length: int) -> list[list[int]]:
            return [[numbers.randrange(10, 9999) for _ in range(length)] for _ in range(count)]

        for count, length in _TRAFFIC:
            answers += self._ask(greedy := prompts(count, length), {"temperature": 0})[: count == 1]
            self._ask([[*prompt, 11, 12, 13] for prompt in greedy], _SAMPLED)
        for options in _OPTIONS:
            for count in (1, 5, 32):
                self._ask(prompts(count, 19), {**_SAMPLED, **options})
        return answers

    def decode_speed(self) -> float:
        """The tokens a second of one long greedy answer, at the best of three."""
        seconds = timeit.repeat(lambda: self._ask([[11, 12, 13]], {"temperature": 0}, _LONG_ANSWER), number=1, repeat=3)
        return round(_LONG_ANSWER / min(seconds), 1)

    def _ask(self, prompts: list[list[int]], sampling: dict[str, Any], tokens: int = 8) -> list[list[int]]:
        options = {**sampling, "ignore_eos": "regex" not in sampling}
        if self.engine == "sglang":
            top = options.pop("logprobs", 0)
            options |= {"max_new_tokens": tokens, "min_new_tokens": options.pop("min_tokens", 0)}
            body = {"input_ids": prompts, "sampling_params": options, "return_logprob": top > 0}
            return [own["output_ids"] for own in json.loads(self.fetch("generate", {**body, "top_logprobs_num": top}))]
        if regex := options.pop("regex", None):
            options["structured_outputs"] = {"regex": regex}
        body = {**options, "prompt": prompts, "max_tokens": tokens, "return_token_ids": True}
        return [choice["token_ids"] for choice in json.loads(self.fetch("v1/completions", body))["choices"]]

    def fetch(self, path: str, body: Any = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/{path}", data)
        request.add_header("Content-Type", "application/json")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as answer:
            return str(answer.read().decode())


@contextmanager
def serving(engine: str, command: Sequence[str], env: Mapping[str, str], log: Path, limit: float) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words, started = [*command, "--host", "127.0.0.1", "--port", str(port)], time.monotonic()
    line = ENGINES[engine].ready_line.encode()
    with log.open("wb") as output:
        process = subprocess.Popen(words, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        while not (ready := line in log.read_bytes()) and time.monotonic() - started < limit:
            if process.poll() is not None:
                raise SystemExit(f"the server ended before it was ready:\n{log.read_text(errors='replace')[-3000:]}")
            time.sleep(0.1)
        yield Server(engine, port, time.monotonic() - started if ready else None)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        time.sleep(2)  # the driver frees its memory after the processes have gone
