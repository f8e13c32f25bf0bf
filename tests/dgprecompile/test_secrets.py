"""Keys, tokens and passwords reach the server, and nothing else."""

import pytest

from dgprecompile import InputError, plan
from dgprecompile.engines.secrets import hide, hide_in_command
from dgprecompile.planning.fleet import read_fleets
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
            ["HF_TOKEN=a b", "MAX_TOKENS=8", "--max-total-tokens", "8"],
            ["HF_TOKEN=***", "MAX_TOKENS=8", "--max-total-tokens", "8"],
        ),
        (["x --api-key \\\n 'a b' c \\\n --tp 8; y"], ["x --api-key \\\n *** \\\n --tp 8; y"]),
        (['K=a; x --api-key "$K"'], ["K=***; x --api-key ***"]),
    ],
)
def test_commands_are_shown_without_them(words, shown):
    assert hide_in_command(words) == shown


def test_urls_lose_only_their_secrets():
    assert hide("s3://me:p@ss/w@host/m?a=1&X-Amz-Signature=b") == "s3://me:***@host/m?a=1&X-Amz-Signature=***"
    assert hide("http://host:80/m and me@host") == "http://host:80/m and me@host"
