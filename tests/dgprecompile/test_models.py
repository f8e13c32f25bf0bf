import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile import InputError, plan
from dgprecompile.models.builtin import BUILT_IN
from tests.dgprecompile.configs import BLOCK_FP8, TOY, found, write
from tests.support import cli

pytestmark = pytest.mark.quick

WIDE = {**TOY, "intermediate_size": 1536}
QKV, OUT, UP, DOWN = "normal:1024x512", "normal:512x512", "normal:3072x512", "normal:512x1536"
TEXT = json.dumps(WIDE, indent=2)


def compressed(strategy="block", ignore=(), targets=("Linear",)):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": [128, 128]}
    groups = {"group_0": {"weights": weights, "targets": list(targets)}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_encoding_gives_the_same_plan(encoding, tmp_path):
    (tmp_path / "any name.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert found(plan(tmp_path / "any name.txt")) == {QKV, OUT, UP, DOWN}


def test_bare_carriage_returns_give_the_same_plan(tmp_path):
    (tmp_path / "config.json").write_bytes(TEXT.replace("\n", "\r").encode())
    assert found(plan(tmp_path)) == {QKV, OUT, UP, DOWN}


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (b"", "is empty"),
        (TEXT[:100].encode(), "cut off"),
        (TEXT.encode("utf-16")[:101], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"<html>", "not valid JSON"),
        (b"[1]", "expected an object"),
        (b"\x89PNG\r\n\x00\xff", "not valid UTF-8"),
        (TEXT.replace("qwen3", "mod\xe8le").encode("latin-1"), "another encoding.*Save it as UTF-8"),
        (("\ufeff" + TEXT).encode("utf-8-sig"), "a second byte-order mark"),
        (TEXT.encode("utf-16") + b"\n", "not valid UTF-16"),
        (b'{"a":' * 100 + b"1" + b"}" * 100, "limit of 64 levels"),
        (b"[" * 100000, "limit of 64 levels"),
        (b" " * (17 << 20), "limit of 16 MiB"),
    ],
    ids=range(13),
)
def test_bad_files(data, phrase, tmp_path):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(InputError, match=phrase):
        plan(tmp_path)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": 10**12}, "hidden_size is 1000000000000"),
        ({"intermediate_size": "512"}, 'intermediate_size is "512"'),
        ({"num_attention_heads": True}, "num_attention_heads is true"),
        ({"architectures": ["MambaForCausalLM"]}, "unknown.*--replay"),
        ({"quantization_config": None}, "no DeepGEMM calls: it is not quantized.*--allow-empty"),
        ({"quantization_config": {"quant_method": "fp8"}}, "per-tensor FP8"),
        ({"quantization_config": compressed("channel")}, "per-channel FP8"),
        ({"torch_dtype": "float16"}, "bfloat16"),
        ({"quantization_config": {**BLOCK_FP8, "ignored_layers": ["q_proj"]}}, "all of its parts"),
        ({"quantization_config": compressed(ignore=["re:("])}, "not a regular expression"),
    ],
)
def test_bad_configs(changes, phrase, tmp_path):
    with pytest.raises(InputError, match=phrase):
        plan(write(tmp_path, WIDE, **changes))


values = st.recursive(
    st.sampled_from([None, True, 0, -1, 1, 3, 128, 1 << 20, 10**30, 0.5, float("nan"), "", "fp8", "re:["]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*BLOCK_FP8, "config_groups", "ignore"]), inner, max_size=3)
    ),
    max_leaves=4,
)


@given(st.data(), st.sampled_from(list(BUILT_IN.values())), st.sampled_from(["sglang", "vllm"]))
def test_a_damaged_config_is_planned_or_refused_cleanly(tmp_path_factory, data, config, engine):
    changes = data.draw(st.dictionaries(st.sampled_from([*config, "text_config"]), values, min_size=1, max_size=2))
    try:
        made = plan(write(tmp_path_factory.getbasetemp(), config, **changes), "--tp 2", engine=engine)
    except InputError:
        return
    assert all(shape["memory_bytes"] > 0 for shape in made.to_json()["shapes"])


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ({**BLOCK_FP8, "modules_to_not_convert": ["gate", "mlp.gate", "proj", "lm_head"]}, {QKV, OUT, UP, DOWN}),
        ({**BLOCK_FP8, "modules_to_not_convert": ["down_proj"]}, {QKV, OUT, UP}),
        ({**BLOCK_FP8, "ignored_layers": ["self_attn"]}, {UP, DOWN}),
        ({**BLOCK_FP8, "ignored_layers": ["model.layers.0.mlp"]}, {QKV, OUT, UP, DOWN}),
        ({**BLOCK_FP8, "ignored_layers": ["model.layers.0.mlp", "layers.1.mlp.gate_up_proj"]}, {QKV, OUT, DOWN}),
        ({**BLOCK_FP8, "weight_block_size": [128.0, 128.0]}, {QKV, OUT, UP, DOWN}),
        (compressed(), {QKV, OUT, UP, DOWN}),
        (compressed(ignore=["re:.*o_proj$", "re:.*mlp.gate$"]), {QKV, UP, DOWN}),
        (compressed(targets=["re:.*mlp.*"]), {UP, DOWN}),
    ],
)
def test_ignore_lists_match_whole_parts(quantization, expected, tmp_path):
    assert found(plan(write(tmp_path, WIDE, quantization_config=quantization))) == expected


def test_text_config(tmp_path):
    model = write(tmp_path, {"architectures": TOY["architectures"], "hidden_size": 1, "text_config": WIDE})
    assert found(plan(model)) == {QKV, OUT, UP, DOWN}


@pytest.fixture
def hub():
    requests = []
    files = {
        "main/config.json": WIDE,
        "v2/config.json": TOY,
        "v3/config.json": {**WIDE, "quantization_config": None},
        "v3/hf_quant_config.json": {"quantization": {"quant_algo": "FP8_PB_WO", "exclude_modules": ["*.o_proj"]}},
    }

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            content = files.get(self.path.removeprefix("/org/toy/resolve/"))
            known = self.path.startswith("/org/toy/") and self.headers.get("Authorization") == "Bearer hf_test"
            allowed, body = known and content, json.dumps(content).encode()
            self.send_response(200 if allowed else 404)
            commit, tag = (sha1(data).hexdigest() for data in (self.path.rpartition("/")[0].encode(), body))
            missing = {"X-Error-Code": "EntryNotFound" if known else "RepoNotFound"}
            headers = {"X-Repo-Commit": commit, **({"ETag": f'"{tag}"'} if allowed else missing)}
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_a_hub_id(hub, tmp_path):
    endpoint, requests = hub
    env = {"HF_ENDPOINT": endpoint, "HF_HOME": tmp_path, "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def count(*options, **changes):
        return len(cli("plan", "--json", "--model=org/toy", *options, env={**env, **changes}).ok().json["shapes"])

    cli("plan", "--model=org/toy", env={**env, "HF_TOKEN": None}).failed(2, "HF_TOKEN")
    assert (count(), count("--revision=v2"), count("--revision=v3")) == (4, 2, 3)
    assert all(path.endswith(("/config.json", "/hf_quant_config.json")) for path in requests if "/org/" in path)
    requests.clear()
    assert (count(HF_HUB_OFFLINE="1"), count("--revision=v3", HF_HUB_OFFLINE="1")) == (4, 3)
    cli("plan", "--model=org/other", env={**env, "HF_HUB_OFFLINE": "1"}).failed(2, "offline")
    assert requests == []
