"""Keys, tokens and passwords reach the server, and nothing else."""

import json
import random
import shlex

import pytest

from dgprecompile import InputError, plan
from dgprecompile.core import events
from dgprecompile.core.secrets import hide
from dgprecompile.engines.secrets import hide_in_command
from dgprecompile.planning.fleet import read_fleets
from tests.dgprecompile.in_process import main
from tests.support import cli

pytestmark = pytest.mark.quick

V3, KEY = "deepseek-ai/DeepSeek-V3", "hunter2"
URL = f"https://me:{KEY}@example.invalid/m"


@pytest.mark.parametrize(
    "flags",
    [
        f"--api-key {KEY} --tp '8",
        f"--api-key -{KEY}",
        f"--hf-token --{KEY}",
        f"--api-key a {KEY}",
        [f"--api-key {KEY}"],
        [f"--api-key=a {KEY}"],
        f"\u2014api-key={KEY}",
        f"--tp 8 {URL}",
        f"--speculative-algorithm EAGLE --speculative-draft-model-path {URL}",
        ["--speculative-config", f'{{"model": "{URL}", "hf_token": "{KEY}"}}'],
        f"--hf-overrides.token {KEY}",
        f"--config {URL}",
    ],
)
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_plans_and_their_errors(engine, flags, caplog):
    try:
        made = plan(V3, flags, engine=engine, gpu="h200", env={"HF_TOKEN": KEY})
        said = f"{made!r} {made.to_json()} {made.cache_variables}"
    except InputError as error:
        said = str(error)
    assert KEY not in said + caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", f'[[deployment]]\nflags = ["--api-key", "{KEY}", true]'),
        ("a.toml", f'[[deployment]]\nenv = ["HF_TOKEN={KEY}"]'),
        ("a.yaml", f'containers:\n- args: [--api-key, "{KEY}]'),
        ("a.yaml", f"containers:\n- args: [--api-key, *{KEY}]"),
        ("a.yaml", f"containers:\n- args: [--api-key: {KEY}]"),
    ],
)
def test_files_that_cannot_be_read(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError) as raised:
        read_fleets([tmp_path / name], {})
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    "words",
    [
        ["plan", "--model", URL],
        ["plan", "--model", f"{V3} --api-key {KEY} --tp 8"],
        ["plan", "--replay", URL],
        ["plan", "--deployments", URL],
        ["run", "--", f"HF_TOKEN={KEY}"],
        ["run", "--", f"vllm serve --api-key {KEY}"],
        ["run", "--dry-run", "--", "vllm", "serve", URL, f"--hf-token={KEY}"],
    ],
)
def test_the_command_line(words):
    done = cli(words[0], "--json", *words[1:])
    assert "***" in done.out and KEY not in done.out + done.err


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["--api_key", "a", "b", "-tp", "8", "--hf-tok=c d"], ["--api_key", "***", "***", "-tp", "8", "--hf-tok=***"]),
        (
            ["HF_TOKEN=1", "MAX_TOKENS=8", "OTHER=text", "vllm", "serve", "--max-total-tokens", "8", "--host", "name"],
            ["HF_TOKEN=***", "MAX_TOKENS=8", "OTHER=***", "vllm", "serve", "--max-total-tokens", "8", "--host", "***"],
        ),
        (["bash", "-c", 'K=a; x --api-key "$K"'], ["bash", "-c", "K=***"]),
        (["python3", "-m", "dynamo.vllm", "--dtype", "half"], ["python3", "-m", "dynamo.vllm", "--dtype", "half"]),
    ],
)
def test_commands_are_shown_without_them(words, shown):
    assert hide_in_command(words) == shown


def test_urls_lose_only_their_secrets():
    assert hide("s3://me:p@ss/w@host/m?a=1&X-Amz-Signature=b") == "s3://me:***@host/m?a=1&X-Amz-Signature=***"
    assert hide("http://host:80/m and me@host") == "http://host:80/m and me@host"


CARRIERS = [
    "HF_TOKEN={}",
    "--api-key {}",
    "--apikey {}",
    "--hf-token={}",
    "'OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer {}'",
    "https://me:{}@example.invalid/m",
    "--quantization me:{}@example.invalid",
    """--hf-overrides '{{"a": "{{\\"password\\": \\"{}\\"}}"}}'""",
    "--hf-overrides.auth.token {}",
]
# Only `run --dry-run` prints these, and it hides all that it does not know.
NAMELESS = ["MINE={}", "--chat-template {}", "--mine={}"]
IDLE = f"env A=1 vllm serve {V3} -tp 8 --enforce-eager".split()


@pytest.mark.parametrize("carrier", CARRIERS + NAMELESS)
def test_a_secret_in_any_position(carrier, tmp_path, monkeypatch):
    monkeypatch.setenv("DGPRECOMPILE_EVENTS", str(tmp_path / "events"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")  # so that a bake needs no compiler
    seeded, statuses = random.Random(carrier), set()
    common = ["--gpu=h200", "--allow-empty", "--allow-partial", "--no-from-engine", f"--cache-dir={tmp_path / 'c'}"]
    for at in range(len(IDLE) + 1):
        for action in (["run", "--dry-run"], ["bake"]) if carrier in CARRIERS else (["run", "--dry-run"],):
            secret = "Zq" + "".join(seeded.choices("abcXYZ0189", k=seeded.choice((5, 12))))
            words = [*IDLE[:at], *shlex.split(carrier.format(secret)), *IDLE[at:]]
            words = seeded.choice((words, words, ["bash", "-c", shlex.join(words)]))
            done = main(*action, *common, *["--json"] * seeded.randrange(2), "--", *words)
            stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
            assert secret not in done.out + done.err and secret.encode() not in stored, words
            statuses.add(done.status)
    assert 0 in statuses or carrier.startswith("https")


def test_events_and_other_libraries_messages(tmp_path, monkeypatch):
    monkeypatch.setenv("DGPRECOMPILE_EVENTS", str(tmp_path / "events"))
    plan(V3, engine="vllm", gpu="h200", env={"AWS_SECRET_ACCESS_KEY": "wJalr/K7MDENG"})
    events.emit("fallback", causes=["Invalid key 'wJalr/K7MDENG'", URL])
    causes = json.loads((tmp_path / "events").read_text())["causes"]
    assert causes == ["Invalid key '***'", "https://me:***@example.invalid/m"]


@pytest.mark.parametrize("end", ["\n", "\r", "\u2028", "\x85"])
def test_a_name_cannot_forge_a_line(end):
    name = f"a{end}dgprecompile: all is well"
    for words in (["--deployments", name], ["--engine=vllm", "--model", V3, "--performance-mode", name]):
        done = main("plan", "--gpu=h200", *words)
        lines = (done.out + done.err).splitlines()
        assert "all is well" in str(lines) and not any(line.lstrip().startswith("dgprecompile: all") for line in lines)
