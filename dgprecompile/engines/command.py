"""Finds the engine, its flags and its variables in a server's command."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dgprecompile.core.errors import InputError
from dgprecompile.core.secrets import note_secrets
from dgprecompile.engines import ENGINES
from dgprecompile.engines.entry_points import PRECOMPILER, Start, server_at
from dgprecompile.engines.shell import CONTINUATION, MAX_CHARACTERS, UNKNOWN_VALUE, check_length
from dgprecompile.engines.shell.context import UNKNOWN, Context, Reading, is_known
from dgprecompile.engines.wrappers import WRAPPERS, assigned

Changes = Mapping[str, str | None]  # to the environment; None removes a variable

_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_SHEBANG = rf"#![^\n]*[/ ]({'|'.join(_SHELLS)})\b([^\n]*)"
# These run the program that follows their own options.
_PREFIXES = "exec nohup numactl taskset nice ionice chrt stdbuf setsid timeout time tini dumb-init gosu uv conda nsys"
# These only mention programs.
_INERT = "apt apt-get cat chmod command cp curl git grep kill killall logger ls man pgrep pip pip3 pkill type which"
# These stock scripts set up Ray, wait for a port or print a banner, and then at most run their arguments.
_STOCK_SCRIPTS = ("multi-node-serving.sh", "ray_init.sh", "wait-for-it.sh", "nvidia_entrypoint.sh")
_HOLDS_A_SERVER = re.compile(r"(vllm|sglang) serve\s|\s-m +(sglang|vllm|dynamo)[\w.]*\s|\s\S+\.(sh|sbatch)(\s|$)")
_READ_BY_A_JIT = re.compile(r"(SGL|SGLANG|VLLM|TRITON|FLASHINFER|TILELANG|CUTE_DSL|TVM_FFI)_")
_CHANGES_NO_KERNEL = re.compile(
    r"_(KEY|TOKEN|SECRET|PASSWORD|PORT|IP|HOST|ADDR|ADDRESS|URL|ENDPOINT|IFNAME|NIC|DIR|ROOT|HOME|BASE|ID|RANK|TIMEOUT"
    r"|LOG|LOGGING|USAGE|ARGS)(_|$)"
)
_MAX_SHELLS, _MAX_SERVERS = 8, 256


@dataclass(frozen=True)
class ServerCommand:
    engine: str | None = None
    flags: list[str] = field(default_factory=list, repr=False)  # none for a program that is not a server we know
    variables: Changes = field(default_factory=dict, repr=False)
    indirect: bool = False  # it is inside a script, or behind another project's launcher
    doubts: tuple[str, ...] = ()  # what cannot be known and could change kernels, or hide a server
    others: tuple["ServerCommand", ...] = ()  # the further servers that the same command starts, on any branch
    entry_point: str | None = None  # whose defaults it has, if not the server's
    files: Mapping[str, str] = field(default_factory=dict, repr=False)  # those it names that its script wrote
    depends_on: tuple[str, ...] = ()  # the unknown values that decide whether it is started in this way


def is_command(words: Sequence[str]) -> bool:
    """Whether the words are a command rather than a server's flags, which may start with the model."""
    if not words or words[0].lstrip().startswith("-"):
        return False
    if len(words) == 1:
        return _is_text(words[0]) or words[0].endswith((".sh", ".sbatch")) or _script(words[0], _context()) is not None
    if re.match(r"[\w/.]|-[a-z]*[cm]$", words[1]) or words[0] in (*WRAPPERS, *_SHELLS) or words[0].endswith(".sh"):
        return True
    return read_command(words).engine is not None


def _is_text(word: str) -> bool:
    return len(word.split()) > 1 and not word.lstrip().startswith("-") and not os.path.exists(word)


def _context(variables: Changes | None = None, folder: str | os.PathLike[str] | None = None) -> Context:
    try:
        folders = (*([os.path.abspath(folder)] if folder else []), os.getcwd())
    except OSError:  # this process's folder has been removed
        folders = (os.fspath(folder or "."),)
    return Context(variables or {}, folders)


def read_command(
    command: str | Sequence[str],
    engine: str | None = None,
    env: Changes | None = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    files: Mapping[str, str] | None = None,
) -> ServerCommand:
    """Find the servers that a command or script starts, without running it.

    `env` is what the command starts with. The files that it names are looked for in `files`, then in `folder`.

    A launcher of the user's own is read as a server if it has a model flag that only one engine has, or if it has
    `--model` and `engine` is given.
    """
    words = [UNKNOWN.sub("\ufffd", str(word)) for word in ([command] if isinstance(command, str) else command)]
    note_secrets(words, env or {})
    finder = _Finder(engine)
    marked = {
        name: value and finder.reading.marked(UNKNOWN.sub("\ufffd", value)) for name, value in (env or {}).items()
    }
    context = replace(_context(marked, folder), files=files or {})
    try:
        if not (isinstance(command, str) or (len(words) == 1 and _is_text(words[0]))):
            finder.start(words, context)
        elif re.search(r"^#SBATCH\s", words[0], re.MULTILINE):
            finder.start(["sbatch"], replace(context, stdin=words[0].replace("\r\n", "\n")))
        else:
            check_length(len(words[0]))
            finder.follow(re.sub(CONTINUATION, "\\\\\n", words[0]).replace("\r\n", "\n"), context, None)
    except RecursionError:
        raise InputError("the command nests too deeply to be read. Give the server's own command.") from None
    return finder.result(context)


def unknown_variables(variables: Changes, engine: str | None) -> dict[str, str]:
    """The variables of unknown value that the engine or a JIT reads, each with a message that says so."""
    of_another = {"sglang": ("VLLM_",), "vllm": ("SGL_", "SGLANG_")}.get(engine or "", ())
    return {
        name: f"the value of {name} is not known, and may change kernels. Write it in, or set what it is made of."
        for name, value in variables.items()
        if _could_change_kernels(name) and not name.startswith(of_another) and UNKNOWN_VALUE.search(value or "")
    }


def _could_change_kernels(name: str) -> bool:
    return bool(_READ_BY_A_JIT.match(name)) and ("_PER_" in name or not _CHANGES_NO_KERNEL.search(name))


def _script(path: str, context: Context) -> str | None:
    """The text of a program, if it is a shell script."""
    if "/" not in path and path.endswith(".sh"):
        folders = [*(context.get("PATH") or "").split(":"), "."]
        path = next((place for each in folders if context.find(place := f"{each}/{path}")), path)
    head = context.read(path, 256) if "/" in path or path.endswith(".sbatch") else None
    if head is None or "\0" in head:
        return None
    is_one = re.match(_SHEBANG, head) if head.startswith("#!") else path.endswith((".sh", ".sbatch"))
    return context.read(path) if is_one else None


class _Finder:
    def __init__(self, engine: str | None) -> None:
        self.engine, self.reading = engine, Reading()
        self.servers: dict[object, ServerCommand] = {}
        self.found = 0
        self.last: Context | None = None  # of the last program that is no server
        self.doubts: list[str] = []  # for every server
        self.unread: list[str] = []  # where a server might be, if none is found

    def result(self, context: Context) -> ServerCommand:
        def finished(server: ServerCommand, more: Sequence[str]) -> ServerCommand:
            written = self.reading.written
            variables = {name: value and written(value) for name, value in server.variables.items()}
            doubts = (*map(written, (*server.doubts, *more)), *unknown_variables(variables, server.engine).values())
            note_secrets(flags := list(map(written, server.flags)), variables)
            return replace(server, flags=flags, variables=variables, doubts=tuple(dict.fromkeys(doubts)))

        if not self.servers:
            last = self.last or context
            program = ServerCommand(None, [], last.variables, last.depth > 0, last.doubts)
            return finished(program, [*self.doubts, *self.unread])
        serving = [server for server in self.servers.values() if server.entry_point != PRECOMPILER]
        first, *others = (finished(server, self.doubts) for server in serving or self.servers.values())
        return replace(first, others=tuple(others))

    def follow(
        self, text: str, context: Context, arguments: list[str] | None, name: str = "bash", options: str = ""
    ) -> None:
        from dgprecompile.engines.shell.evaluator import Shell

        if context.depth >= _MAX_SHELLS:
            raise InputError(f"the command nests more than {_MAX_SHELLS} shells. Give the server's own command.")
        inner = replace(context, depth=context.depth + (arguments is not None))
        Shell(self.reading, self.start, name).run(text, inner, arguments, options)

    def start(self, words: list[str], context: Context) -> None:
        """Follow one command to the server that it starts, passing over unknown prefixes (python, numactl, ...)."""
        self.reading.spend(16 + len(words) // 4 + len(context.variables) // 8)
        words, context = assigned(words, context)
        program, found = os.path.basename(words[0]) if words else "", self.found
        self.unread += () if words else context.doubts
        if program in _INERT.split() or not words:
            return
        if words[0].lstrip().startswith("--") and context.depth and self.found:
            self.doubts.append(
                "a line of the script starts with a flag, which the shell does not give to the server. "
                "End the line before it with a backslash."
            )
            return
        self.last, is_prefix = context, program in _PREFIXES.split()
        for index, word in enumerate(words):
            name = os.path.basename(word)
            if start := server_at(words, index):
                self.add(start, words[:index], context)
                return
            if name in WRAPPERS and (not index or words[index - 1] not in ("-n", "--name", "-m")):
                for each in WRAPPERS[name](words[index + 1 :], self.passing(words[:index], context)):
                    self.start(*each)
                return
            if name in _SHELLS:
                self.shell(words[index + 1 :], self.passing(words[:index], context))
                break
            if (is_prefix or not index) and (text := _script(word, context)) is not None:
                options = "".join(re.findall(r" -([a-z]+)", text.partition("\n")[0] * text.startswith("#!")))
                self.follow(text, self.passing(words[:index], context), words[index + 1 :], word, options)
                break
            if (is_prefix or not index) and word.endswith(".sh"):
                self.missing(word)
            if index and not program.startswith("python") and _HOLDS_A_SERVER.search(word):
                self.within(word, words, self.passing(words[:index], context))  # as in `su -c` or `tmux new`
        if self.found == found:
            self.launcher(words, context)

    def missing(self, script: str) -> None:
        """A script that cannot be read may start another server, or set the variables of the one that it is given."""
        doubts = self.unread if os.path.basename(script) in _STOCK_SCRIPTS else self.doubts
        doubts.append(f"the script {script} is not here. Copy it here, or give the server's own command.")

    def within(self, text: str, words: list[str], context: Context) -> None:
        if any(word.startswith("--serve-params") for word in words):
            context = context.doubting("--serve-params changes the server's flags. Give each server's own command.")
        try:
            self.follow(re.sub(r"^--[\w-]+=", "", text), context, [])
        except InputError:  # it may be any text, such as a message
            self.reading.spend(1)
            self.doubts.append(f"{words[0]} is given text that may start a server. Give the server's own command.")

    def launcher(self, words: list[str], context: Context) -> None:
        names = [word.partition("=")[0].partition(" ")[0] for word in words]
        telltale = next((name for name, known in ENGINES.items() if known.model_flag in names), None)
        if telltale or (self.engine and "--model" in names):
            first = next(index for index, name in enumerate(names) if name.startswith("--"))
            self.add(Start(self.engine or telltale, words[first:]), [], context)
        elif not is_known(words[0][-1:]) and not any(word.endswith(".py") or word == "-m" for word in words):
            self.doubts.append(f"the program {words[0]} is not known here, and may be a server. Write its name in.")

    def passing(self, words: list[str], context: Context) -> Context:
        """Note a doubt if the words before a program, those of an unknown wrapper, may set variables for it."""
        for at, word in enumerate(words):
            names = filter(_could_change_kernels, re.findall(r"\b([A-Z][A-Z0-9_]*)=", word))
            name = next(names, None) or next(iter(re.findall(r"\b(D[GJ]_\w+)=|^--env-file", word)), None)
            if name is not None:
                context = context.doubting(
                    f"{words[0]} is given {name or '--env-file'}, and what it does with that is not known here. "
                    "Set the variables with `env`, just before the server."
                )
            elif not at and len(word) == 1 and not is_known(word) and words[1:2] not in (["-m"], ["-u"]):
                context = context.doubting(f"{word} comes before the server, and is not known here. Write it in.")
        return context

    def shell(self, words: list[str], context: Context) -> None:
        letters, at = "", 0
        while at < len(words) and (word := words[at]).startswith(("-", "+")):
            at += 1 + bool(re.fullmatch(r"[-+]\w*[oO]\w*|--(rcfile|init-file)", word))
            letters += (
                word[1:] + {"errexit": "e", "allexport": "a"}.get(words[min(at, len(words)) - 1], "")
                if re.match(r"-\w", word)
                else ""
            )
            if word in ("-", "--"):
                break
        rest = words[at:]
        if startup := context.get("BASH_ENV"):
            context = (
                context
                if "BASH_ENV" not in context.variables
                else context.doubting(
                    f"BASH_ENV has the shell read {startup}, which is not followed. Use `source` in the script."
                )
            )
        if "c" in letters and rest:
            self.follow(rest[0], context, rest[2:], [*rest[1:2], "bash"][0], letters)
        elif rest and "s" not in letters:
            if (text := context.read(rest[0], MAX_CHARACTERS + 1)) is None:
                self.missing(rest[0])
            else:
                self.follow(text, context, rest[1:], context.find(rest[0]) or rest[0], letters)
        elif context.stdin is not None:
            self.follow(context.stdin, replace(context, stdin=None), rest, "bash", letters)

    def add(self, start: Start, before: list[str], context: Context) -> None:
        if start.engine is None:
            return
        self.found += 1
        context, flags = self.passing(before, context), start.flags
        if start.config and re.search(r"""(?m)(^|[{,]\s{0,80})["']?env["']? ?:""", context.read(start.config) or ""):
            context = context.doubting(f"the `env` of {start.config} is not read here. Set those in the command.")
        self.reading.spend(16 + 4 * len(flags))
        values = [word.partition("=")[2] if word.startswith("-") else word for word in flags]
        files = {
            self.reading.written(path): self.reading.written(context.files[context.full_path(path)])
            for path in (values if context.files else ())
            if context.full_path(path) in context.files
        }
        if context.moved:
            self.reading.spend(len(flags) * (4 + len(context.mounts)))
            flags = [
                word.removesuffix(path) + place if path not in files and (place := _moved(path, context)) else word
                for word, path in zip(flags, values, strict=True)
            ]
        key = (start.engine, start.entry_point, tuple(flags), frozenset(context.variables.items()), str(files))
        doubts = (*(self.servers[key].doubts if key in self.servers else ()), *context.doubts, *start.doubts)
        indirect = start.indirect or context.depth > 0
        deciding = tuple(dict.fromkeys(map(self.reading.written, context.depends_on)))
        self.servers[key] = ServerCommand(
            start.engine,
            flags,
            context.variables,
            indirect,
            tuple(dict.fromkeys(doubts)),
            (),
            start.entry_point,
            files,
            deciding,
        )
        if len(self.servers) > _MAX_SERVERS:
            raise InputError(f"the command starts over {_MAX_SERVERS} different servers. Give each one's own command.")


def _moved(path: str, context: Context) -> str | None:
    """Where a config or a model is on this machine, if the server knows it by another path."""
    place = context.find(path)
    fits = place and (place.endswith((".json", ".yaml", ".yml")) or os.path.isfile(os.path.join(place, "config.json")))
    return place if fits else None
