"""Servers' commands and flags, as people write them."""

import json
import os
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile import InputError, plan
from dgprecompile.engines import ENGINES
from dgprecompile.engines.command import read_command
from dgprecompile.engines.flag_reader import parse_flags
from dgprecompile.engines.shell import split_flags
from tests.dgprecompile.configs import DEEPEP, found
from tests.support import cli

pytestmark = pytest.mark.quick

V3 = "deepseek-ai/DeepSeek-V3"
SERVE = f"sglang serve --model-path {V3}"


@pytest.mark.parametrize(
    "command",
    [
        f"{SERVE} --tp 8",
        [f"{SERVE} --tp 8"],
        f"A=B env -u C D='e f' numactl -N 0 python3 -m dynamo.sglang --model-path {V3} --tp 8 --dyn-x y",
        f"python -m sglang_router.launch_server --model-path {V3} --router-policy random --tp 8",
        ["/bin/bash", "-o", "pipefail", "-lc", f"cd /x && exec {SERVE} --tp 8 2>&1 | tee log"],
        ["sh", "-c", f'exec {SERVE} "$@"', "sh", "--tp", "8"],
        ["bash", "-c", f"sh -c '{SERVE} 2>log --tp 8' &\nwait"],
        f'N=8; MORE="--tp $N"; {SERVE} $MORE',
        f'{SERVE} --tp "${{NOT_SET:-8}}" --host $(hostname -i | cut -d" " -f1)',
        f"echo {SERVE} --tp 2\ncat <<EOF >notes\nit's {SERVE} --tp 4\nEOF\n{SERVE} --tp 8",
        f"# {SERVE} --tp 2\n{SERVE} \\ \r\n  --trust-remote-code \\\n  --tp 8 # --tp 4",
        f"{SERVE} \\\n  # --tp 4 \\\n  --tp 8",
    ],
)
def test_commands(command):
    made = plan(command=command, gpu="h200")
    assert (made.deployment, made.unchecked) == (f"sglang: {V3} --tp 8", ())


@pytest.mark.parametrize(
    "flags",
    [
        ["--trust-remote-code", "--tp 8"],
        ["--port 1 --tp 8"],
        ["--host=a --tp=8"],
        ["--trust-remote-code \\", " --tp", "8"],
        ["--tp", "8", "--chat-template", "--tp 4"],
        ["--trust-remote-code", "true", '--deepep-config {"a": "b c"}', "--tp 8 # --tp 4"],
        "--trust-remote-code \\\n--tp 8",
        "--trust-remote-code \\ --tp 8",
        "--tp 8 # --tp 4\n--served-model-name a#b;c$d",
    ],
)
def test_no_flag_swallows_its_neighbour(flags):
    assert parse_flags(ENGINES["sglang"], flags, needs_model=False).tp == 8


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("M -tp 8", "-tp 8"),
        ("--trust-remote-code M -tp 8", "--trust-remote-code -tp 8"),
        ("--no-enable-prefix-caching M", "--no-enable-prefix-caching"),
        ("--port 80 M --api-key a b", "--port 80 --api-key a b"),
        ("--served-model-name M --model=M", "--served-model-name M"),
        ("--enforce-eager true --model M", "--enforce-eager true"),
    ],
)
def test_the_model_is_found_and_left_out_of_the_words(flags, words):
    parsed = parse_flags(ENGINES["vllm"], flags)
    assert (parsed.model, parsed.words) == ("M", tuple(words.split()))


@pytest.mark.parametrize("flag", ["--no-enable-chunked-prefill", "--disable-chunked-prefill"])
def test_both_ways_to_turn_a_switch_off(flag):
    assert parse_flags(ENGINES["vllm"], flag).chunked is False


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("python train.py", "starts no server"),
        (f"python -m dynamo.frontend --model-path {V3}", "starts no server"),
        ([*SERVE.split(), "--trust-remote-code", "#", "--tp", "4"], "no comments"),
        (f"{SERVE} --tp '8", "on line 1 .* never closed"),
        (f"{SERVE} --tp $NOT_SET", r"\$NOT_SET', whose value is not known"),
        ("vllm serve ${NOT_SET}", "whose value is not known"),
        (f"{SERVE} {DEEPEP} --enable-two-batch-overlap --deepep-config /none.json", "no such file"),
        ("A=aaaaaaaaaa;" + "A=$A$A$A$A;" * 30 + SERVE, "past the limit"),
    ],
)
def test_bad_commands(command, phrase):
    with pytest.raises(InputError, match=phrase):
        plan(command=command, gpu="h200")


def test_a_file_that_changes_no_kernel_may_be_absent():
    made = plan(V3, f"{DEEPEP} --deepep-config /none.json", engine="sglang", gpu="h200")
    assert made.shapes == plan(V3, DEEPEP, engine="sglang", gpu="h200").shapes


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        (f"{SERVE} --trust-remote-code $NOT_SET", "NOT_SET is not known, nor any flags in it"),
        (f"{SERVE} --tp $NOT_SET", "--tp is '$NOT_SET', whose value is not known"),
        (f"{SERVE} --enable-$WHAT", "WHAT is not known"),
        (f"python -m sglang.launch_server $ARGS --model-path {V3}", "ARGS is not known"),
        (f"vllm serve {V3} --api-key $KEY $MORE", "MORE is not known"),
        (f'vllm serve {V3} -sc "{{\\"method\\": \\"$HOW\\"}}"', "$HOW"),
        (f"SGLANG_USE_DEEPGEMM_BMM=$(cat /etc/bmm) {SERVE}", "SGLANG_USE_DEEPGEMM_BMM is not known"),
        (f"source /nowhere/env.sh; {SERVE}", "/nowhere/env.sh"),
        (f"docker run --env-file /nowhere/e.env image {SERVE}", "/nowhere/e.env"),
        (["sh", "-c", f"{SERVE}\n--tp 8"], "starts with a flag"),
        (f"DG_JIT_WITH_LINEINFO=$NOT_SET {SERVE}", "the value of DG_JIT_WITH_LINEINFO is not known"),
    ],
)
def test_what_cannot_be_known_is_refused(command, phrase):
    with pytest.raises(InputError, match="--allow-partial") as raised:
        plan(command=command, gpu="h200")
    made = plan(command=command, gpu="h200", allow_partial=True)
    [line] = made.to_json()["unchecked"]
    assert phrase in line and line in str(raised.value) and made.gaps == (f"unchecked: {line}",)


def test_nothing_in_a_command_is_run(tmp_path):
    plan(command=f'touch {tmp_path}/a; {SERVE} --host "$(touch {tmp_path}/b)" >{tmp_path}/c', gpu="h200")
    assert list(tmp_path.iterdir()) == []


def test_variables_reach_the_rules_and_not_this_process(monkeypatch):
    def has_bmm(command, **options):
        return bool(found(plan(command=f"{command} --tp 8", gpu="h200", **options), "mla_bmm"))

    name, before = "SGLANG_USE_DEEPGEMM_BMM", dict(os.environ)
    assert has_bmm(f"{name}=1 {SERVE}") and has_bmm(f"export {name}=1\n{SERVE}") and has_bmm(SERVE, env={name: "1"})
    assert not has_bmm(f"{name}=1; {SERVE}") and not has_bmm(f"env {name}=0 {SERVE}", env={name: "1"})
    assert os.environ == before
    monkeypatch.setenv(name, "1")
    assert has_bmm(SERVE) and not has_bmm(f"env -u {name} {SERVE}") and not has_bmm(f"env -i {SERVE}")


@pytest.mark.parametrize(
    "words",
    [
        ["--", "vllm", "serve", V3, "-tp", "8"],
        ["vllm", "serve", V3, "-tp", "8"],
        ["-tp", "8", "--model", V3, "--", "vllm", "serve", "/models/elsewhere"],
        ["--engine=vllm", "--model", V3, "--", "-tp", "8"],
        ["--engine=vllm", "--", V3, "-tp", "8"],
    ],
)
def test_the_command_line_takes_a_command_or_flags(words):
    assert cli("plan", "--json", *words).ok().json["deployment"] == f"vllm: {V3} --tp 8"


@pytest.mark.parametrize(
    ("variables", "folder"),
    [("VLLM_CACHE_ROOT=/a", "/a/deep_gemm"), ("DG_JIT_CACHE_DIR=/b", "/b"), ("HOME=/c", "/c/.cache/vllm/deep_gemm")],
)
def test_a_commands_variables_choose_the_cache(variables, folder):
    words = ["--json", "--allow-empty", "--", variables, "VLLM_USE_DEEP_GEMM=0", "vllm", "serve", V3]
    assert cli("bake", *words).ok().json["cache_dir"] == folder


PIECES = st.sampled_from(
    [
        *shlex.split("vllm serve sglang python -m dynamo.vllm bash -c env -u -i export unset if then fi A=b --tp 8"),
        *shlex.split("--model --model-path --trust-remote-code --api-key --no-enable-dbo --hf-overrides.a --port -"),
        *("$A", "${A:-", "$(", "$@", "<<E", "E", "2>&1", "--", "\xa0", "\0", "1_", "_", "\u00b2", " ", " ", " ", " "),
        *"'\"\\#\n;&|(){}[]=~`$",
    ]
)


@given(st.lists(st.text()))
def test_quoted_words_come_back_as_they_were(words):
    text = shlex.join(["x", *words])
    assert split_flags(text) == ["x", *words]


@given(st.lists(st.text(min_size=1), min_size=1), st.integers(0, 3))
def test_shells_around_a_command_change_nothing(values, depth):
    command = ["env", f"A={values[0]}", "vllm", "serve", *values]
    for _ in range(depth):
        command = ["bash", "-c", shlex.join(command)]
    server = read_command(command)
    assert (server.engine, server.flags, server.variables) == ("vllm", values, {"A": values[0]})


@given(st.sampled_from(["", f"vllm serve {V3} ", f"{SERVE} "]), st.lists(PIECES | st.text(max_size=2)), st.booleans())
def test_any_command_is_planned_or_refused(start, pieces, as_list):
    command = [*start.split(), *pieces] if as_list else start + "".join(pieces)
    try:
        assert V3 in json.dumps(plan(V3, command=command, gpu="h200").to_json())
    except InputError as error:
        assert str(error).endswith((".", "?"))
