"""Installs one release of an engine, with its own pins or with the nearest that pip can install."""

import json
import re
import subprocess
import sys
import zipfile
from email.parser import BytesParser
from pathlib import Path
from typing import NamedTuple

import click

ROOT = Path(__file__).resolve().parent.parent

# How pip names a requirement that is not to be had, that conflicts, or that needs one which is not to be had.
_UNMET = re.compile(
    r"(?:No matching distribution found for |The user requested (?:\(constraint\) )?"
    r"|satisfies the requirement .*\(from (?!versions:)(?:\S+->)?)([\w.-]+)"
)
_PIN = re.compile(r"^([^;]*?)==")


class Installed(NamedTuple):
    version: str
    python: Path
    replaced: dict[str, str | None]  # each pin that did not install, and the version in its place


def _name(requirement: str) -> str:
    return re.sub(r"[_.]", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _pip(python: str | Path, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [python, "-m", "pip", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


def _must(done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode:
        raise click.ClickException(f"pip {done.args[3]} failed. It ended with:\n{done.stdout[-3000:]}")
    return done.stdout


def loosened(requirements: list[str], pip_said: str) -> list[str]:
    """Where pip names a requirement, a pin becomes an upper bound. If none is a pin, the first named is left out."""
    named = set(map(_name, _UNMET.findall(pip_said)))
    unmet = [requirement for requirement in requirements if _name(requirement) in named]
    bounds = {pin: _PIN.sub(r"\1<=", pin) for pin in unmet}
    changed = [bounds.get(requirement, requirement) for requirement in requirements]
    return changed if changed != requirements else [other for other in requirements if other not in unmet[:1]]


def _wheel(wanted: str, folder: Path) -> Path:
    said = _must(_pip(sys.executable, "download", "--no-deps", "--only-binary=:all:", "--dest", folder, wanted))
    return Path(folder, re.findall(r"(?:Saved|already downloaded) .*/(\S+\.whl)", said)[-1])


def install(wanted: str, folder: Path) -> Installed:
    """`wanted` is an engine's name, or NAME==VERSION. Its environment is kept in `folder`, and used again."""
    wheel = _wheel(wanted, folder / "wheels")
    name, version = wheel.name.split("-")[:2]
    home = folder / f"{name}-{version}"
    python, note = home / "bin" / "python", home / "replaced.json"
    if not note.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        # An old pip backtracks without end where torch pins a package that the engine asks for with other extras.
        _must(_pip(python, "install", "--upgrade", "pip"))
        note.write_text(json.dumps(_install_requirements(python, wheel)))
    _must(_pip(python, "install", "--editable", ROOT))
    return Installed(version, python, json.loads(note.read_text()))


def _nearest(python: Path, requirements: list[str], *options: str) -> list[str]:
    """Loosens the requirements until `pip install` takes them."""
    while requirements and (done := _pip(python, "install", *options, *requirements)).returncode:
        if (nearer := loosened(requirements, done.stdout)) == requirements:
            _must(done)
        click.echo(f"  does not install: {', '.join(pin for pin in requirements if pin not in nearer)}")
        requirements = nearer
    return requirements


def _install_requirements(python: Path, wheel: Path) -> dict[str, str | None]:
    with zipfile.ZipFile(wheel) as archive:
        [metadata] = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        listed = BytesParser().parsebytes(archive.read(metadata)).get_all("Requires-Dist", [])
    own = [requirement for requirement in listed if not re.search(r"\bextra *==", requirement)]
    # pip stops at the first pin that is not to be had, and takes a minute to get there. So each is first tried alone.
    requirements = [
        nearest
        for wanted in own
        for nearest in (_nearest(python, [wanted], "--dry-run", "--no-deps") if _PIN.match(wanted) else [wanted])
    ]
    # Most of these packages are never imported, so compiling them all would be wasted.
    requirements = _nearest(python, requirements, "--no-compile")
    _must(_pip(python, "install", "--no-compile", "--no-deps", wheel))
    frozen = _must(_pip(python, "list", "--format=freeze")).split()
    found = {_name(line): line.partition("==")[2] for line in frozen}
    given_up = {pin.partition(";")[0].strip(): found.get(_name(pin)) for pin in own if pin not in requirements}
    return {pin: version for pin, version in given_up.items() if not pin.endswith(f"=={version}")}
