"""Programs that start another one with other variables: env, sudo, docker, apptainer, srun and the like.

Each function is given the words after the program's name, and yields the commands that it starts.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from dgprecompile.core.errors import InputError
from dgprecompile.engines import ENGINES
from dgprecompile.engines.shell import ASSIGNMENT, split_flags
from dgprecompile.engines.shell.context import Context, is_known

Started = Iterator[tuple[list[str], Context]]
Options = list[tuple[str, str]]

# What an engine or DeepGEMM reads, but for the places of caches and tools, which describe this machine.
_OF_THE_SERVER = re.compile(r"(SGL|SGLANG|VLLM|DG|DJ|NVCC)_(?!\w*(CACHE_DIR|CACHE_ROOT|COMPILER|CCBIN)$)")
_PROGRAM = r"python[0-9.]*|vllm|sglang|trl|(ba)?sh|env|uv|torchrun|.*\.(sh|py)"
_MAX_PATTERNS = 64  # each is matched against every variable
_DOCKER_SWITCHES = (
    "detach interactive tty init privileged publish-all quiet read-only rm no-healthcheck oom-kill-disable sig-proxy "
    "disable-content-trust use-api-socket env-host replace rmi no-hosts http-proxy tls tlsverify debug "
    "no-hostname passwd read-only-tmpfs remote rootfs tls-verify unsetenv-all insecure-registry"
)
_APPTAINER_VALUES = (
    "add-caps app apply-cgroups authfile bind blkio-weight cdi-dirs config cpu-shares cpus cpuset-cpus cpuset-mems cwd "
    "device dns docker-host drop-caps env env-file fusemount home hostname memory memory-reservation memory-swap mount "
    "netns-path network network-args no-mount overlay pem-path pids-limit pwd scratch security workdir"
)
_SLURM_SWITCHES = (
    "contiguous exact exclusive overlap overcommit oversubscribe label unbuffered pty verbose quiet kill-on-bad-exit "
    "no-kill preserve-env hold requeue no-requeue parsable spread-job test-only use-min-nodes get-user-env nice "
    "propagate immediate multi-prog disable-status quit-on-interrupt reboot container-mount-home container-remap-root "
    "container-writable container-readonly container-entrypoint"
)
_SUDO_VALUES = (
    "user group host prompt chdir chroot role type close-from command-timeout other-user auth-type login-class"
)


def _options(
    words: list[str], letters: str, has_value: Callable[[str], bool], mixed: bool = False
) -> tuple[Options, list[str]]:
    """Parse options as getopt does, up to the first word that is none. `letters` are those that take a value.

    If `mixed`, NAME=VALUE words may be among them, and count as values of the option `=`.
    """
    options: Options = []
    at = 0
    while at < len(words) and ((word := words[at]).startswith("-") or (mixed and ASSIGNMENT.match(word))):
        at += 1
        if word == "--":
            break
        if not word.startswith("-"):
            name, value, waits = "=", word, False
        elif word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            waits = not equals and has_value(name) and not "".join(words[at : at + 1]).startswith("--")
        else:
            switches = "".join(takewhile(lambda letter: letter not in letters, word[1:]))
            options += [(letter, "") for letter in switches]
            name, value = word[1 + len(switches) : 2 + len(switches)], word[2 + len(switches) :]
            waits, value = bool(name and not value), value.removeprefix("=")
        options.append((name, "".join(words[at : at + 1]) if waits else value))
        at += waits
    return options, words[at:]


def _values(options: Options, *names: str) -> list[str]:
    return [value for name, value in options if name in names]


def _is_on(values: list[str]) -> bool:
    """Whether a switch of a Go program is on. It may have a value, as in `--env-host=false`."""
    return bool(values) and values[-1].lower() in ("", "1", "t", "true")


def assigned(words: list[str], context: Context) -> tuple[list[str], Context]:
    """Move the leading NAME=VALUE words into the context."""
    found = list(takewhile(ASSIGNMENT.match, words))
    return words[len(found) :], context.setting(dict(word.split("=", 1) for word in found))


def _cleared(context: Context) -> Context:
    """The context of a program that inherits no variables. It still has this machine's tools and folders."""
    return replace(context, variables=dict.fromkeys(filter(_OF_THE_SERVER.match, os.environ)), functions={})


def _given(items: list[str], outer: Context, inner: Context, program: str) -> Context:
    """Set variables in `inner`. Each item is NAME=VALUE, or a name that is passed on from `outer`."""
    variables: dict[str, str | None] = {}
    for name, equals, value in (item.partition("=") for item in items):
        if not is_known(name):
            inner = inner.doubting(f"{program} is given variables by {name}, which is not known here. Write them out.")
        elif equals or outer.get(name) is not None:
            variables[name] = value if equals else outer.get(name)
        elif name:  # the shell that the command is typed into may have it
            variables[name] = f"${name}" if _OF_THE_SERVER.match(name) else None
    return inner.setting(variables)


def _missing(path: str, context: Context) -> Context:
    return context.doubting(
        f"the server's variables are in {path}, which is not here. Copy it here, or write them out."
    )


def _in_folder(folders: list[str], context: Context) -> Context:
    return replace(context, folders=(context.full_path(folders[-1]),), moved=True) if folders else context


def _mounted(specifications: list[str], outer: Context, inner: Context) -> Context:
    mounts = []
    for each in specifications:
        keys = dict(pair.partition("=")[::2] for pair in each.split(","))
        named = (
            keys.get("source") or keys.get("src"),
            keys.get("target") or keys.get("dst") or keys.get("destination"),
        )
        for source, target in [named] if all(named) else [(pair.split(":") * 2)[:2] for pair in each.split(",")]:
            mounts.append((os.path.normpath(str(target)), outer.find(str(source)) or outer.full_path(str(source))))
    return replace(inner, mounts=tuple(mounts), moved=True)


def _entry_point(image: str, words: list[str]) -> list[str]:
    entries = (engine.image_command(image.removesuffix(".sif")) for engine in ENGINES.values())
    return [*next(filter(None, entries), []), *words]


def _may_be_options(words: list[str]) -> bool:
    """Whether an unknown word in the image's place may be something else, since no program follows it."""
    unknown = bool(words[1:]) and len(words[0]) == 1 and not is_known(words[0])
    return unknown and not re.fullmatch(_PROGRAM, os.path.basename(words[1]))


def _env(words: list[str], context: Context) -> Started:
    options, rest = _options(words, "uCSa", lambda name: name in ("unset", "chdir", "split-string", "argv0"))
    if _values(options, "i", "ignore-environment") or words[:1] == ["-"]:
        context = replace(context, variables=dict.fromkeys([*os.environ, *context.variables]), functions={})
    context = _in_folder(_values(options, "C", "chdir"), context).setting(dict.fromkeys(_values(options, "u", "unset")))
    yield [*(word for text in _values(options, "S", "split-string") for word in split_flags(text)), *rest], context


def _sudo(words: list[str], context: Context) -> Started:
    """The command that sudo starts, under the usual policy, `env_reset`."""
    options, rest = _options(words, "acughpDRrtCTU", lambda name: name in _SUDO_VALUES.split(), mixed=True)
    rest = [*_values(options, "="), *rest]
    kept = _values(options, "E", "preserve-env")
    names = [name for value in kept for name in value.split(",")]
    yield rest, context if "" in kept else _given(names, context, _cleared(context), "sudo")


def _ssh(words: list[str], context: Context) -> Started:
    letters = "BbcDEeFIiJLlmOoPpQRSWw"
    rest = _options(_options(words, letters, bool)[1][1:], letters, bool)[1]
    yield ["sh", "-c", " ".join(rest)] if rest else ["sh"], _cleared(context)


def _matching(item: str, context: Context) -> list[str]:
    """The variables that an item of `-e` stands for. Podman passes on all those that match `PREFIX*`."""
    if "=" in item or not item.endswith("*"):
        return [item]
    names = dict.fromkeys([*os.environ, *context.variables])
    return [name for name in names if name.startswith(item[:-1]) and context.get(name) is not None]


def _words_of(entry_point: str) -> list[str]:
    """The words of `--entrypoint`. Podman takes several as a JSON list."""
    with suppress(ValueError):
        if isinstance(words := json.loads(entry_point), list):
            return [str(word) for word in words if word]
    return [entry_point] if entry_point else []


def _docker(words: list[str], context: Context) -> Started:
    def has_value(name: str) -> bool:
        return name not in _DOCKER_SWITCHES.split()

    rest = _options(words, "cHl", has_value)[1]
    action, *rest = rest[rest[:1] == ["container"] :] or [""]
    if action not in ("run", "create", "exec"):
        return
    options, rest = _options(rest, "acehlmpuvw", has_value)
    inner = context if _is_on(_values(options, "env-host")) else _cleared(context)
    while _may_be_options(rest):
        inner = inner.doubting(f"docker is given {rest[0]}, which is not known here. Write its value in.")
        more, rest = _options(rest[1:], "acehlmpuvw", has_value)
        options += more
    lines: list[str] = []
    for path in _values(options, "env-file"):  # its values are taken as they are, quotes and all
        text = context.read(path)
        inner = _missing(path, inner) if text is None else inner
        lines += [line.lstrip() for line in (text or "").split("\n") if not line.lstrip().startswith("#")]
    given = [*_values(options, "env-merge"), *lines, *_values(options, "e", "env")]
    if sum(item.endswith("*") and "=" not in item for item in given) > _MAX_PATTERNS:
        raise InputError(f"podman is given more than the limit of {_MAX_PATTERNS} patterns of variables. Name them.")
    items = [each for item in given for each in _matching(item, context)]
    for keys in (dict(pair.partition("=")[::2] for pair in each.split(",")) for each in _values(options, "secret")):
        if keys.get("type") == "env":
            name = keys.get("target") or keys.get("source") or next(iter(keys))
            items += [f"{name}=${name}"] if _OF_THE_SERVER.match(name) else []
    inner = _given(items, context, inner, "docker")
    inner = _in_folder(
        _values(options, "w", "workdir"), _mounted(_values(options, "v", "volume", "mount"), context, inner)
    )
    image, *rest = rest or [""]
    if entry := _values(options, "entrypoint"):
        yield [*_words_of(entry[-1]), *rest], inner
    else:
        yield rest if action == "exec" else _entry_point(image, rest), inner


def _apptainer(words: list[str], context: Context) -> Started:
    action, *rest = _options(words, "c", lambda name: name == "config")[1] or [""]
    action, *rest = rest if action == "instance" and rest else [action, *rest]
    if action not in ("exec", "run"):
        return
    options, rest = _options(rest, "BHoSW", lambda name: name in _APPTAINER_VALUES.split())
    for name in ("cleanenv", "containall", "compat", "env-file"):  # a variable may stand for each of these
        spelled = name.upper().replace("-", "_")
        preset = context.get(f"APPTAINER_{spelled}") or context.get(f"SINGULARITY_{spelled}")
        options += [(name, preset)] if preset and not _values(options, name) else []
    is_clean = any(_is_on(_values(options, name)) for name in ("e", "cleanenv", "C", "containall", "compat"))
    inner = _cleared(context) if is_clean else context
    if _may_be_options(rest):
        inner = inner.doubting(f"apptainer is given {rest[0]}, which is not known here. Write its value in.")
    for prefix in ("SINGULARITYENV_", "APPTAINERENV_"):
        names = [name for name in (*os.environ, *context.variables) if name.startswith(prefix)]
        inner = inner.setting({n.removeprefix(prefix): value for n in names if (value := context.get(n)) is not None})
    for path in _values(options, "env-file"):  # a shell reads it, so only plain lines are certain
        text = context.read(path)
        items = [word for word in split_flags(text or "") if word != "export"]
        plain = text is not None and all(map(ASSIGNMENT.match, items))
        inner = _given(items, context, inner, "apptainer") if plain else _missing(path, inner)
    items = [item for value in _values(options, "env") for item in re.split(r",(?=[A-Za-z_]\w*=)", value)]
    inner = _mounted(_values(options, "B", "bind", "mount"), context, _given(items, context, inner, "apptainer"))
    image, *rest = rest or [""]
    yield _entry_point(image, rest) if action == "run" else rest, _in_folder(_values(options, "pwd", "cwd"), inner)


def _slurm_options(words: list[str], letters: str) -> tuple[Options, list[str]]:
    return _options(words, letters, lambda name: name not in _SLURM_SWITCHES.split() and not name.startswith("no-"))


def _exported(setting: str, context: Context) -> Iterator[Context]:
    """The environments that Slurm's `--export` may give.

    Slurm's manual and its source differ on whether ALL or a given value wins, so both are planned.
    """
    items = re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*")+""", setting)
    items = [re.sub(r"""=(['"])(.*)\1$""", r"=\2", item) for item in items]
    named = [item for item in items if item.upper() not in ("ALL", "NONE", "NIL")]
    if "ALL" not in map(str.upper, items):
        own = {name: value for name, value in context.variables.items() if name.startswith("SLURM_")}
        yield _given(named, context, _cleared(context).setting(own), "Slurm")
        return
    yield _given(named, context, context, "Slurm")
    unset = [item for item in named if context.get(item.partition("=")[0]) is None]
    if unset != named:
        yield _given(unset, context, context, "Slurm")


def _srun(words: list[str], context: Context) -> Started:
    options, rest = _slurm_options(words, "ABbCcDdeFGiJLMmNnopqrSTtWwx")
    context = _in_folder(_values(options, "D", "chdir"), context)
    if mounts := _values(options, "container-mounts"):
        context = _mounted(mounts, context, context)
    preset = context.get("SRUN_EXPORT_ENV") or context.get("SLURM_EXPORT_ENV") or "ALL"
    for each in _exported([preset, *_values(options, "export")][-1], context):
        yield rest, each


def _sbatch(words: list[str], context: Context) -> Started:
    letters = "AaBbCcDdeFGiJLMmNnopqStwx"
    options, rest = _slurm_options([word for word in words if word != "--wait"], letters)
    text = [context.read(rest[0]) if rest else context.stdin, *_values(options, "wrap")][-1]
    if text is None:
        yield ["bash", *rest], context
        return
    head = takewhile(lambda line: not line.strip() or line.lstrip().startswith("#"), text.split("\n"))
    lines = (split_flags(line[7:]) for line in head if line.startswith("#SBATCH") and "--comment" not in line)
    preset = [("export", value)] if (value := context.get("SBATCH_EXPORT")) else []
    options = [*(option for line in lines for option in _slurm_options(line, letters)[0]), *preset, *options]
    known = {"SLURM_SUBMIT_DIR": context.folders[0]}
    for variables, names in (
        (("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), ("N", "nodes")),
        (("SLURM_NTASKS",), ("n", "ntasks")),
        (("SLURM_GPUS_PER_NODE",), ("gpus-per-node",)),
        (("SLURM_NTASKS_PER_NODE",), ("ntasks-per-node",)),
    ):
        if (given := _values(options, *names)) and given[-1].isdigit():
            known |= dict.fromkeys(variables, given[-1])
    if exports := _values(options, "export"):
        known["SLURM_EXPORT_ENV"] = exports[-1]
    for path in _values(options, "export-file"):
        context = context.doubting(f"sbatch takes variables from {path}, which is not read here. Use --export.")
    for each in _exported(["ALL", *exports][-1], _in_folder(_values(options, "D", "chdir"), context)):
        yield ["bash", "-c", text, "slurm_script", *rest[1:]], each.setting(known)


def _mpirun(words: list[str], context: Context) -> Started:
    places = [at + 1 for at, word in enumerate(words[:-1]) if word == "-x"]
    items = [words[at] for at in places]
    yield ["nohup", *words[max(places, default=-1) + 1 :]], _given(items, context, context, "mpirun")


def _xargs(words: list[str], context: Context) -> Started:
    doubt = "xargs or parallel adds to the server's flags, which is not followed. Write each server's command out."
    yield ["nohup", *words], context.doubting(doubt)


WRAPPERS: dict[str, Callable[[list[str], Context], Started]] = {
    "env": _env,
    "sudo": _sudo,
    **dict.fromkeys(("xargs", "parallel"), _xargs),
    "ssh": _ssh,
    "srun": _srun,
    "sbatch": _sbatch,
    **dict.fromkeys(("docker", "podman", "nerdctl"), _docker),
    **dict.fromkeys(("apptainer", "singularity"), _apptainer),
    **dict.fromkeys(("mpirun", "mpiexec"), _mpirun),
}
