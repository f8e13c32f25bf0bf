"""The releases of each engine that scripts/check_releases.py has run. It writes tested.txt, a JSON object a line."""

import json
import re
from pathlib import Path
from typing import NamedTuple

TESTED_FILE = Path(__file__).with_name("tested.txt")


class Release(NamedTuple):
    engine: str
    version: str
    torch: str
    deep_gemm: str
    replaced: dict[str, str | None]  # each of the engine's pins that did not install, and the version in its place
    failed: list[str]  # the steps


def numbers(version: str) -> tuple[int, ...]:
    """A version's numbers, without a suffix such as `.post1` or `+cu130`."""
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def is_newer(version: str, than: str) -> bool:
    return numbers(version) > numbers(than)


def read_results() -> list[Release]:
    return [Release(**json.loads(line)) for line in TESTED_FILE.read_text().splitlines()]


def newest_tested(engine: str) -> str | None:
    """The engine's newest release that passed every step."""
    passed = [release.version for release in read_results() if release.engine == engine and not release.failed]
    return max(passed, key=numbers, default=None)
