"""The ways to start an engine besides its server, each turned into that server's flags."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from dgprecompile.engines import ENGINES
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.shell import split_flags
from dgprecompile.engines.vllm.flags import VllmFlags
from dgprecompile.host.library import package_folder

LLM_CLASS, BATCH_RUNNER = "vllm.LLM", "vllm run-batch"
PRECOMPILER = "sglang.compile_deep_gemm"

# Other projects' modules that hand their flags to an engine.
_LAUNCHERS = {"dynamo.sglang": "sglang", "dynamo.vllm": "vllm", "sglang_router.launch_server": "sglang"}
# Routers, clients and other engines' workers, some of which take a model too.
_NO_SERVERS = r"(dynamo|sglang_router)\.|.*(bench_serving|check_env|collect_env|_lb)$"

# The flags that each program keeps for itself.
_OF_RUN_BATCH = r"-[io]|--(input-file|output-file|output-tmp-dir|max-inflight|enable-metrics|url)"
_OF_BENCH = (
    r"--(n|batch-size|(input|output|prefix|custom-output)-len|use-beam-search|num-(iters.*|prompts|warmups)|profile"
    r"|profile-dir|output-json|disable-(detokenize|tqdm)|backend|dataset.*|no-oversample|enable-multimodal-chat"
    r"|hf-(max-batch-size|enable-torch-compile|subset|split|name)|async-engine|prequeue-requests|lora-(path|assignment)"
    r"|(random|prefix-repetition|asr|exclude)-.*|metric-percentiles|server-ready-timeout|shapes|kv-(len-jitter|init)"
    r"|routing|iters|samples)"
)
_OF_TRL = r"--(log-level|vllm-model-impl)"
_BENCHMARKS = ("latency", "throughput", "startup", "mm-processor", "forward")


class Start(NamedTuple):
    engine: str | None  # None for a program that is known to start none
    flags: list[str]
    entry_point: str | None = None
    indirect: bool = False
    doubts: tuple[str, ...] = ()
    config: str = ""  # a file that may set variables as well as flags


def server_at(words: list[str], index: int) -> Start | None:
    """The engine that the word at `index` starts, if it is an engine's program or module."""
    word = words[index]
    name = os.path.basename(word).removesuffix(".entrypoints.cli.main")
    module = word if index and words[index - 1] == "-m" else word[2:] if word.startswith("-m") else ""
    package = module.partition(".")[0]
    if module == "trl.scripts.vllm_serve" or (name == "trl" and words[index + 1 : index + 2] == ["vllm-serve"]):
        return _trl(words[index + 1 + (name == "trl") :])
    if module in _LAUNCHERS:
        return Start(_LAUNCHERS[module], words[index + 1 :], indirect=True)
    if re.match(_NO_SERVERS, module):
        return Start(None, [])
    if name in ENGINES and not re.match(r"(serve|run-batch|bench)( |$)", "".join(words[index + 1 : index + 2])):
        return None
    if not (name in ENGINES or ("." in module and package in ENGINES)):
        return None
    engine, rest = name if name in ENGINES else package, words[index + 1 :]
    if rest and re.match(r"(serve|run-batch|bench) ", rest[0]):
        rest[:1] = split_flags(rest[0])
    if engine == "vllm" and (rest[:1] == ["run-batch"] or module.endswith(".run_batch")):
        return Start(engine, _without(_OF_RUN_BATCH, rest[rest[:1] == ["run-batch"] :])[0], BATCH_RUNNER)
    if engine == "vllm" and rest[:1] == ["bench"]:
        return _bench(rest[1:])
    if rest[:1] == ["serve"]:
        return Start(engine, rest[1:])
    return None if name in ENGINES else Start(engine, rest, PRECOMPILER if module == PRECOMPILER else None)


def _without(pattern: str, words: list[str]) -> tuple[list[str], dict[str, str]]:
    """Take out the flags that match `pattern`. Returns the other words, and those flags with their values."""
    kept, taken, flag = [], dict[str, str](), None
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            name, _, value = word.partition("=")
            flag = name.replace("_", "-") if re.fullmatch(pattern, name.replace("_", "-")) else None
            taken |= {flag: value} if flag else {}
        elif flag:
            taken[flag] = word
        kept += [] if flag else [word]
    return kept, taken


def _bench(words: list[str]) -> Start | None:
    if any(word.replace("_", "-").startswith("--serve-cmd") for word in words):
        return None  # the server is in that flag's value
    flags, own = _without(_OF_BENCH, words[1:])
    if not words or words[0] not in _BENCHMARKS or not own.get("--backend", "vllm").startswith("vllm"):
        return Start(None, [])
    sizes = _without("--max-num-(seqs|batched-tokens)", flags)[1]
    doubt = "`vllm bench forward` sizes its batches by its cases. Give --max-num-batched-tokens and --max-num-seqs."
    doubts = (doubt,) * (words[0] == "forward" and len(sizes) < 2)
    return Start("vllm", flags, None if "--async-engine" in own else LLM_CLASS, doubts=doubts)


def _trl(words: list[str]) -> Start:
    """Translate `trl vllm-serve` to vLLM's flags.

    Later releases run `vllm serve`, and earlier ones `LLM`, whose larger batches cover both.
    """
    flags, own = _without(_OF_TRL + "|--(enforce-eager|trust-remote-code|enable-prefix-caching)", words)
    for name, value in own.items():
        if name == "--vllm-model-impl":
            flags += ["--model-impl", value] * (value != "vllm")
        elif name != "--log-level":
            flags.append(name if value.lower() in ("", "true", "t", "yes", "y", "1") else f"--no-{name[2:]}")
    source = ""
    with suppress(OSError):
        source = (folder / "scripts" / "vllm_serve.py").read_text() if (folder := package_folder("trl")) else ""
    entry_point = None if "vllm.entrypoints.cli.main" in source else LLM_CLASS
    return Start("vllm", flags, entry_point, indirect=True, config=_without("--config", flags)[1].get("--config", ""))


def engine_taking(keywords: Mapping[str, Any]) -> str | None:
    """The only engine whose Python class takes all of these keywords, if there is one."""
    flags = {"--" + str(name).replace("_", "-") for name in keywords}
    # SGLang's server takes these long spellings, and its class does not.
    not_sglangs = {flag for flag in flags if re.fullmatch(r"--(model|(tensor|data|pipeline)-parallel-size)", flag)}
    fitting = [
        name
        for name, engine in ENGINES.items()
        if flags <= engine.flags.known().values.keys() and not (name == "sglang" and not_sglangs)
    ]
    return fitting[0] if len(fitting) == 1 else None


def with_defaults(flags: Flags, entry_point: str | None) -> Flags:
    """Writes out the defaults in which the entry point differs from the server, for the rules and a rehearsal alike.

    `LLM` takes 8,192 tokens on a GPU under 70 GiB. The 16,384 of the others cover that.
    """
    flags = replace(flags, entry_point=entry_point)
    if entry_point is None or not isinstance(flags, VllmFlags):
        return flags
    scale = 2 if flags.performance_mode == "throughput" else 1
    requests = flags.requests or (128 if entry_point == BATCH_RUNNER else 1024) * scale
    tokens = (256 if flags.batched else 2048 if entry_point == BATCH_RUNNER else 16384) * scale
    if context := flags.context_length:
        tokens = min(tokens if flags.chunked else max(tokens, context), requests * context)
    elif not (flags.chunked or flags.tokens):
        doubt = f"without chunked prefill, {entry_point} sizes its batches by the model's length. Give max_model_len."
        return replace(flags, unknown=(*flags.unknown, doubt))
    if flags.tokens is None:
        words = (*flags.words, f"--max-num-batched-tokens={tokens}")
        flags = replace(flags, tokens=tokens, typed=(*flags.typed, "tokens"), words=words)
    if flags.requests is None and entry_point == BATCH_RUNNER:
        requests = min(requests, flags.tokens or tokens)
        words = (*flags.words, f"--max-num-seqs={requests}")
        flags = replace(flags, requests=requests, typed=(*flags.typed, "requests"), words=words)
    return flags
