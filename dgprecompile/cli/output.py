"""Prints results on stdout; progress, logs and errors on stderr."""

import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import click

from dgprecompile.core.errors import BakeError, DgprecompileError, SetupError
from dgprecompile.core.progress import Progress
from dgprecompile.core.secrets import as_line, as_message, hide_in_values
from dgprecompile.core.switches import is_debugging

_UNITS = {"discover": "Ms", "compile": "kernels", "other JITs": "builds"}
_SECONDS_BETWEEN_LINES = 5


def open_closed_streams() -> None:
    """Reopen closed standard streams, or the next file to be opened would take one's number and its output."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _silence(number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))


def _silence(number: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null != number:
        os.dup2(null, number)
        os.close(null)
    os.set_inheritable(number, True)


def _echo(text: str, err: bool) -> None:
    """Print text. Failing to write a result to stdout is an error; losing a log line is not."""
    try:
        click.echo(text, err=err)
    except OSError as error:
        _silence(2 if err else 1)  # or Python fails again as it flushes at exit
        if not err:
            kind = BakeError if isinstance(error, BrokenPipeError) else SetupError
            raise kind(f"cannot write the result to stdout: {error.strerror}. Check where stdout leads.") from None


def say(text: str = "", err: bool = False) -> None:
    """One line of a result on stdout, or one message on stderr. Empty lines around it stay."""
    line = text.strip("\n")
    _echo(as_message(text) if err else text.replace(line, as_line(line), 1), err)


def print_json(data: dict[str, Any], err: bool = False) -> None:
    _echo(json.dumps(hide_in_values(data), indent=2, default=os.fspath), err)


def fail(error: DgprecompileError, as_json: bool) -> NoReturn:
    message = str(error)
    say(f"dgprecompile: error: {message}", err=True)
    if as_json:
        with suppress(DgprecompileError):
            print_json({"error": message, "exit_status": error.exit_status})
    sys.exit(error.exit_status)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if unit == "B" or count >= 100 else f"{count:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        say("  ".join(cells).rstrip())


def bullets(title: str, lines: Sequence[str], most: int = 20) -> None:
    if lines:
        say(f"{title}:")
        for line in lines[:most]:
            say(f"  - {line}")
        if len(lines) > most:
            say(f"  - and {len(lines) - most} more; --json lists all")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"dgprecompile: {'warning: ' * (record.levelno >= logging.WARNING)}{record.getMessage()}", err=True)


def start_logging() -> None:
    logger = logging.getLogger("dgprecompile")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.DEBUG if is_debugging() else logging.INFO)


@contextmanager
def progress() -> Iterator[Progress]:
    """A progress callback that draws bars on a terminal, and elsewhere prints a plain line now and then."""
    lock = threading.Lock()
    bars: dict[str, Any] = {}
    printed: dict[str, float] = {}

    def draw(stage: str, done: int, total: int) -> None:
        from tqdm import tqdm

        tqdm.monitor_interval = 0  # no thread of its own, which a process limit would refuse
        with lock:
            if stage not in bars:
                layout = "{desc:<10} {percentage:3.0f}%|{bar}| {n}/{total} {unit} [{elapsed}]"
                bars[stage] = tqdm(
                    desc=stage, total=total, unit=_UNITS[stage], bar_format=layout, position=len(bars), leave=False
                )
            bars[stage].total, bars[stage].n = total, done
            bars[stage].refresh()

    def write(stage: str, done: int, total: int) -> None:
        with lock:
            now = time.monotonic()
            if done == total or stage not in printed or now - printed[stage] >= _SECONDS_BETWEEN_LINES:
                printed[stage] = now
                say(f"dgprecompile: {stage}: {done}/{total} {_UNITS[stage]}", err=True)

    try:
        yield draw if sys.stderr.isatty() else write
    finally:
        for bar in reversed(bars.values()):
            bar.close()


def show_counts(jits: Mapping[str, Mapping[str, Any]], left_to_server: Sequence[str], folders: bool = True) -> None:
    """Print the counts of the other JITs' kernels."""
    for name, counts in jits.items():
        if name != "deep_gemm" and counts["kernels"]:
            states = ", ".join(f"{counts[s]} {s}" for s in ("compiled", "cached", "missing", "corrupt") if s in counts)
            say(f"{name}, {counted(counts['kernels'], 'kernel')}: {states}." + f" Cache: {counts['folder']}" * folders)
    bullets("Left to the server", left_to_server)
