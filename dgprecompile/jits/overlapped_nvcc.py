"""`python -I overlapped_nvcc.py NVCC ARGUMENT...`: compiles an object file with nvcc's own steps, two at a time.

nvcc compiles a file's device code and then its host code, since that embeds the result. But the host's compiler needs
only the launch stubs, which cicc writes early, and the device code can wait for the assembler:

    preprocess, cudafe++                | the host's compiler                   | assemble
    preprocess, cicc up to the stubs    | the rest of cicc, ptxas, fatbinary    |

No step gets another flag that affects code, so the object is the one that nvcc would make. If nvcc lists other steps,
or one fails, nvcc itself is run. This file imports only the standard library.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_VARIABLE = re.compile(r"(\w+)=(.*)")
_STEPS = re.compile(
    r'(?P<device_text>.* -E .*\.cpp1\.ii") *\n'
    r'(?P<host_text>.* -E .*\.cpp4\.ii") *\n'
    r"(?:-- Filter Dependencies -- .*\n)?"
    r'(?P<cudafe>cudafe\+\+ .* --gen_module_id_file --module_id_file_name "(?P<id>(?P<stem>[^"]*)\.module_id)".*)\n'
    r'(?P<cicc>\S*cicc"? .* --module_id_file_name "(?P=id)".* --stub_file_name "(?P=stem)\.cudafe1\.stub\.c".*)\n'
    r"(?P<ptxas>ptxas .*)\n"
    r'(?P<fatbinary>fatbinary .* --embedded-fatbin="(?P=stem)\.fatbin\.c") *\n'
    r'(?P<host>(?P<compiler>\S+) .*-c -x c\+\+ .* "(?P=stem)\.cudafe1\.cpp") -o (?P<object>"[^"]*") *'
)
_WITH_DEPENDENCIES = "--generate-dependencies-with-compile"
_END_OF_STUBS = b"#pragma GCC diagnostic pop"
# In the C file that fatbinary writes: the device code, as lines for the assembler, and then its length.
_EMBEDDED = re.compile(r'(?s)(?P<before>.*\nasm\(\n)(?P<lines>"[^;]*")(?P<between>\);.*fatbinData\[)\d+(?P<after>\].*)')


class UnforeseenError(Exception):
    """nvcc's steps, or what they wrote, are not of the form that can be overlapped."""


class _Compile:
    def __init__(self, command: Sequence[str], folder: str) -> None:
        self._command = list(command)
        said = subprocess.run([*command, "--keep", "--keep-dir", folder, "--dryrun"], capture_output=True, text=True)
        lines = re.findall(r"(?m)^#\$ (.*)$", said.stderr)
        steps = _STEPS.fullmatch("\n".join(line for line in lines if not _VARIABLE.fullmatch(line)))
        if said.returncode or not steps:
            raise UnforeseenError
        self._steps, self._stem = steps, steps["stem"]
        self._variables = {found[1]: found[2] for line in lines if (found := _VARIABLE.fullmatch(line))}

    def _file(self, suffix: str) -> Path:
        return Path(f"{self._stem}.{suffix}")

    def _run(self, *commands: str) -> None:
        for command in commands:
            subprocess.run(command, shell=True, env={**os.environ, **self._variables}, check=True)

    def run(self) -> None:
        with ThreadPoolExecutor(1) as pool:
            device = pool.submit(self._device_code)
            stubs, frame = self._host_code(device.done)
            device.result()
        embedded = _embedded(self._file("device.fatbin.c"))
        if stubs != self._file("device.stub.c").read_bytes() or _frame(embedded) != frame:
            raise UnforeseenError
        self._file("device.s").write_text("".join(map(json.loads, embedded["lines"].splitlines())))
        self._run(f'{self._steps["compiler"]} -c "{self._file("host.s")}" -o {self._steps["object"]}')

    def _device_code(self) -> None:
        steps, stem = self._steps, self._stem
        # cicc would read the module's id from cudafe++, and can as well work it out.
        cicc = steps["cicc"].replace(f'"{steps["id"]}"', f'"{stem}.device.module_id" --gen_module_id_file')
        cicc = cicc.replace(f"{stem}.cudafe1.stub.c", f"{stem}.device.stub.c")
        fatbinary = steps["fatbinary"].replace(f"{stem}.fatbin.c", f"{stem}.device.fatbin.c")
        self._run(steps["device_text"], cicc, steps["ptxas"], fatbinary)
        if _WITH_DEPENDENCIES in self._command:
            words = ["--generate-dependencies" if word == _WITH_DEPENDENCIES else word for word in self._command]
            target = words[at := words.index("-o") + 1]
            words[at - 1 : at + 1] = ["-MT", target]
            subprocess.run([word for word in words if word != "-c"], check=True)

    def _host_code(self, device_has_ended: Callable[[], bool]) -> tuple[bytes, tuple[str, ...]]:
        """Compile to assembly, around device code that is still to come. Returns the stubs and the frame it assumed."""
        self._run(self._steps["host_text"], self._steps["cudafe"])
        while not device_has_ended() and not _read(self._file("device.stub.c")).rstrip().endswith(_END_OF_STUBS):
            time.sleep(0.05)
        if (module_id := self._file("device.module_id").read_bytes()) != self._file("module_id").read_bytes():
            # In a file with no strong symbol the id holds a process's id, so cudafe++ is given cicc's.
            self._file("module_id").write_bytes(module_id)
            self._run(self._steps["cudafe"].replace(" --gen_module_id_file", ""))
        if module_id not in self._file("cudafe1.cpp").read_bytes():
            raise UnforeseenError
        self._file("cudafe1.stub.c").write_bytes(stubs := self._file("device.stub.c").read_bytes())
        self._run(f'fatbinary -64 --embedded-fatbin="{self._file("fatbin.c")}"')
        before, between, after = frame = _frame(_embedded(self._file("fatbin.c")))
        self._file("fatbin.c").write_text(f'{before}".include \\"{self._file("device.s")}\\"\\n"{between}{after}')
        self._run(f'{self._steps["host"]} -S -o "{self._file("host.s")}"')
        return stubs, frame


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def _embedded(file: Path) -> re.Match[str]:
    if not (found := _EMBEDDED.fullmatch(file.read_text())):
        raise UnforeseenError
    return found


def _frame(embedded: re.Match[str]) -> tuple[str, ...]:
    return embedded["before"], embedded["between"], embedded["after"]


def compile_object(command: Sequence[str]) -> None:
    """Raises UnforeseenError, OSError or CalledProcessError where nvcc itself has to be run."""
    with tempfile.TemporaryDirectory() as folder:
        _Compile(command, folder).run()


def launcher() -> str:
    """The words to put before nvcc's in a ninja file."""
    return shlex.join([sys.executable, "-I", __file__]).replace("$", "$$")


if __name__ == "__main__":
    with suppress(UnforeseenError, OSError, subprocess.CalledProcessError):
        compile_object(sys.argv[1:])
        sys.exit()
    os.execvp(sys.argv[1], sys.argv[1:])
