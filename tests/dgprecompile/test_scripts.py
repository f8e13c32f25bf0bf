"""Scripts, wrappers and config files give the plan of the plain command that they come to."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile import InputError, plan
from dgprecompile.engines import ENGINES
from dgprecompile.engines.command import read_command
from dgprecompile.engines.flag_reader import parse_flags
from tests.dgprecompile.in_process import main
from tests.support import SHARED, needs_shared

pytestmark = pytest.mark.quick

QWEN = "Qwen/Qwen3-32B-FP8"
SERVE, ON = "vllm serve M", "VLLM_USE_DEEP_GEMM"
FILES = {
    "common.sh": f"TP=4\nexport {ON}=1\n",
    "bin/go.sh": '#!/bin/bash\nsource "$(dirname "$0")/../common.sh"\nexec vllm serve M -tp "${1:-$TP}"\n',
    "windows.sh": "\ufeff#!/bin/sh\r\nvllm serve M \\\r\n  -tp 2\r\n",
    "job.sbatch": f"#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --export={ON}=0\nsrun {SERVE} -tp $((SLURM_NNODES * 8))\n",
    "a.env": f"# a note\n{ON}=1\n",
    "c.yaml": "tensor_parallel_size: 2\nenable-chunked-prefill: false\nspeculative-config.method: mtp\n"
    "hf-overrides: {a: 1}\nserved-model-name: [a, b]\n",
    "trl.yaml": f"tensor_parallel_size: 2\nenv:\n  {ON}: 0\n",
    "d.yaml": "prefill: {tp-size: 4, enable-dp-attention: false}\ndecode: {tp-size: 8}\n",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    monkeypatch.chdir(tmp_path)


def started(command):
    """Each server's flags after the model, and then its switch if that is set."""
    first = read_command(command)
    servers = (first, *first.others)
    assert [doubt for server in servers for doubt in server.doubts] == []
    return sorted(" ".join([*each.flags[1:], *filter(None, [each.variables.get(ON)])]) for each in servers)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("bash bin/go.sh", ["-tp 4 1"]),
        ("cd bin && ./go.sh 2", ["-tp 2 1"]),
        ("sh windows.sh", ["-tp 2"]),
        (f"HOME=/h; A=~:~/a; {SERVE} ~ ~/b c~ $A", ["/h /h/b c~ /h:/h/a"]),
        (f'[ -z "$TP" ] && TP=2; if false; then MORE=-ep; fi; docker run $IMAGE {SERVE} -tp $TP $MORE', ["-tp 2"]),
        ("sbatch job.sbatch", ["-tp 16 0"]),
        (f'if [ "$NODE_RANK" = 0 ]; then N=2; else N=4; fi; {SERVE} -tp $N', ["-tp 2", "-tp 4"]),
        (f"[ $RANK = 0 ] && A=1 || A=2; [ $RANK = 0 ] && B=1 || B=2; {SERVE} -tp $A$B", ["-tp 11", "-tp 22"]),
        (f"case $(hostname) in *-0) export {ON}=1;; esac; {SERVE}", ["", "1"]),
        (f"until curl -s db; do sleep 1; done; {SERVE} -tp 2", ["-tp 2"]),
        (f"for n in 2 4; do {SERVE} -tp $n & done; wait", ["-tp 2", "-tp 4"]),
        (f"source .venv/bin/activate; bash <<'E'\nN=2\n{SERVE} -tp $N\nE", ["-tp 2"]),
        (f"python -m sglang.compile_deep_gemm --model-path M; {SERVE} -tp 2", ["-tp 2"]),
        (f"export {ON}=1; sudo -u me {SERVE}; sudo -E {SERVE} -tp 2; sudo {ON}=0 {SERVE}", ["", "-tp 2 1", "0"]),
        (f"export {ON}=1; docker run --rm -it img {SERVE}; docker run -e {ON} img {SERVE} -tp 2", ["", "-tp 2 1"]),
        (f"podman run --env-file a.env --env={ON}=0 --name vllm reg/vllm/vllm-openai:v1 M -tp 2", ["-tp 2 0"]),
        ("docker run -v $PWD:/w -w /w --entrypoint bash vllm/vllm-openai bin/go.sh", ["-tp 4 1"]),
        (f"apptainer exec --nv --env A=1,{ON}=1 a.sif {SERVE}", ["1"]),
        (f"APPTAINERENV_{ON}=0 singularity run -e docker://vllm/vllm-openai M", ["0"]),
        (f"{ON}=1 srun -N 2 --export=NONE {SERVE}; srun --export ALL,{ON}=0 {SERVE}", ["", "0"]),
        (f"export {ON}=1; sudo A=1 -E B=2 -u me {SERVE}", ["1"]),
        (f"export {ON}=1; podman run -e 'VLLM_*' img {SERVE}; podman run -e 'X*' img {SERVE} -tp 2", ["-tp 2", "1"]),
        (f"export {ON}=1; podman run --env-host=false i {SERVE}; podman run --env-host i {SERVE} -ep", ["", "-ep 1"]),
        (f"podman run --env-merge {ON}=0 --secret t,type=env,target=HF_TOKEN --tls-verify vllm-openai M", ["0"]),
        ("""podman run --entrypoint '["vllm", "serve"]' img M -tp 2""", ["-tp 2"]),
        (f"export {ON}=1 APPTAINER_CLEANENV=true; apptainer exec a.sif {SERVE}", [""]),
        (f"APPTAINER_ENV_FILE=a.env apptainer exec a.sif {SERVE}", ["1"]),
        (f"export {ON}=1 SLURM_EXPORT_ENV=NONE SRUN_EXPORT_ENV=ALL; srun {SERVE}", ["1"]),
        (f"SBATCH_EXPORT={ON}=1 sbatch job.sbatch", ["-tp 16 1"]),
        (f"SBATCH_EXPORT={ON}=1 sbatch --export=NONE job.sbatch", ["-tp 16"]),
        (f"bash /w/multi-node-serving.sh leader; /opt/nvidia_entrypoint.sh {SERVE} -tp 2", ["-tp 2"]),
        ("trl vllm-serve --model M --config c.yaml", ["M --config c.yaml"]),
        (f"mpirun -np 2 -x {ON}=1 {SERVE}", ["1"]),
        (f"ssh -p 22 node '{ON}=1 {SERVE} -tp 2'", ["-tp 2 1"]),
    ],
)
def test_what_is_started(command, expected):
    assert started(command) == expected


@pytest.mark.parametrize(
    ("before", "phrase"),
    [
        ("declare -A T=([a]=2); N=${T[a]}", r"\$T"),
        ("N=$((1 << 2))", "not known"),
        ("read N <size", r"\$N"),
        ('eval "$(make_settings)"; N=2', "make_settings"),
        ("export $(xargs <elsewhere.env); N=2", "xargs"),
        ("case $ROLE in a) N=2;; esac", r"depends on \$ROLE"),
        ("case a in a) N=2;& b) N=4;; esac", "line 1 of the script"),
        ("N=2\nif true; then", "line [12] of the script"),
        ("f() { f; }; f", "nest"),
        ("# N=2 is usual\necho N=2", r"\$N"),
        ("N=${BIG:+8}", r"\$BIG"),
        ("( " * 2000, "script|nests"),
    ],
)
def test_what_is_not_followed_is_refused(before, phrase):
    with pytest.raises(InputError, match=phrase):
        plan(command=f"{before}; vllm serve {QWEN} -tp $N", gpu="h200")


@pytest.mark.parametrize(
    ("script", "phrase"),
    [
        ("{} $EXTRA; EXTRA=", "EXTRA"),
        ("sed -i s/2/4/ c.yaml; {} --config c.yaml", "makes c.yaml from sed"),
        ("envsubst <d.yaml >c.yaml; {} --config c.yaml", "makes c.yaml from envsubst"),
        ("echo -tp 8 | xargs {}", "xargs"),
        ("docker run $OPTIONS image {}", "OPTIONS"),
        ("docker run $IMAGE --model M", "IMAGE"),
        ("apptainer exec $OPTIONS a.sif {}", "OPTIONS"),
        ("srun -N 1 $OPTIONS {}", "OPTIONS"),
        (f"podman run --secret s,type=env,target={ON} image {{}}", f"value of {ON}"),
        (f"trl vllm-serve --model {QWEN} --config trl.yaml", "`env` of trl.yaml"),
        ("podman run " + "-e 'A*' " * 65 + "image {}", "limit of 64 patterns"),
        ("bash /opt/prefill.sh & {}", "script /opt/prefill.sh is not here"),
        ("if [ $RANK = 0 ]; then {}; else ./worker.sh; fi", "script ./worker.sh is not here"),
        ("/opt/with-settings.sh {}", "script /opt/with-settings.sh is not here"),
    ],
)
def test_what_may_add_to_a_command_is_refused(script, phrase):
    with pytest.raises(InputError, match=phrase):
        plan(command=script.format(f"vllm serve {QWEN}"), gpu="h200")


def test_branches_that_call_the_same_kernels_are_one_plan():
    script = f'[ "$RANK" = 0 ] || MORE=--headless; vllm serve {QWEN} --port $PORT --node-rank $RANK $MORE'
    made = plan(command=script, gpu="h200", env={"VLLM_HOST_IP": "$(hostname)", "SGLANG_X": "$X"})
    assert (made.other_servers, made.gaps) == ((), ())


def test_a_config_file_is_read_as_vllm_reads_it():
    more = '-sc {"model":"dropped"} -sc.num_speculative_tokens 2 --hf-overrides {"b":2} -ac.x.y 1 -ac.x.z+ a,b'
    flags = parse_flags(ENGINES["vllm"], ["M", "--config", "c.yaml", *more.split()])
    assert (flags.tp, flags.chunked, flags.speculative) == (2, False, {"method": "mtp", "num_speculative_tokens": 2})
    assert (flags.overrides, flags.attention) == ({"b": 2}, {"x": {"y": 1, "z": ["a", "b"]}})
    assert "ignores --config=FILE" in parse_flags(ENGINES["vllm"], "M --config=c.yaml").unknown[0]


def test_a_rehearsal_is_given_the_flags_of_a_file_that_its_engine_cannot_read():
    flags = parse_flags(ENGINES["sglang"], "--disagg-config d.yaml --disagg-config-key prefill --dp 2")
    assert (flags.tp, flags.words) == (4, ("--tp-size=4", "--dp", "2"))
    script = f"N=2\ncat >c.yaml <<E\nmodel: {QWEN}\ntensor-parallel-size: $((N * 2))\nE\nvllm serve --config c.yaml"
    assert plan(command=script, gpu="h200").deployment == f"vllm: {QWEN} --tp 4"


WORDS = """
if then elif else fi for in do done while case esac function f A=1 A+=( export local eval source break return shift
docker run -e srun --export sbatch sudo env -S ssh apptainer exec --env bash -c cat <<E E go.sh set unset cd trl
( ) { } [ ] [[ ]] (( )) $(( $( ` ; ;; & && || | ! < > $A ${A:- ${A# $@ ${A[ \\ ' " = -eq 1 * # ++
"""
PIECES = st.sampled_from([*WORDS.split(), "\n", "\0", "\udcff", f"vllm serve {QWEN}"])


@given(st.lists(st.lists(st.tuples(PIECES, st.sampled_from([" ", " ", ""])), max_size=12), min_size=4, max_size=4))
def test_any_script_is_read_or_refused(scripts):
    for pieces in scripts:
        try:
            assert read_command("".join(map("".join, pieces))).engine in (None, "vllm")
        except InputError as error:
            assert str(error).endswith(".")


@needs_shared
def test_the_reference_forms(tmp_path, monkeypatch):
    for form in map(json.loads, (SHARED / "deployments" / "forms.jsonl").read_text().splitlines()):
        (folder := tmp_path / form["name"]).mkdir()
        monkeypatch.chdir(folder)
        for name, text in form["files"].items():
            (folder / name).write_text(text)
        given, plain = (main("plan", "--json", *form[key]) for key in ("args", "same_as"))
        if not (form.get("may_refuse") and given.status == 2):
            shapes = [{json.dumps(shape) for shape in done.ok().json["shapes"]} for done in (given, plain)]
            assert shapes[0] == shapes[1], form["name"]
