"""A script gives its server just what the real bash gives it, or the reader says what it does not know."""

import os

import pytest

from dgprecompile import InputError
from dgprecompile.engines.command import read_command
from dgprecompile.engines.shell import UNKNOWN_VALUE
from tests.dgprecompile.scripts import GIVEN, NAMES, Writer, started_by_bash

pytestmark = pytest.mark.quick

# The last ones once found a fault.
SEEDS = [*range(int(os.environ.get("SCRIPT_SEEDS", 60))), 325, 1135, 1173]


def started_as_read(script):
    """None if the reader refuses, or does not know some value."""
    try:
        first = read_command(["bash", "-c", script], env={**dict.fromkeys(NAMES), **GIVEN, "HOME": "/home/me"})
    except InputError:
        return None
    starts = set()
    for server in (first, *first.others) if first.engine else ():
        values = ["unset" if server.variables.get(name) is None else server.variables[name] for name in NAMES]
        starts.add((*values, "serve", *server.flags))
    unknown = any(UNKNOWN_VALUE.search(word) for start in starts for word in start)
    return None if unknown or any(server.doubts for server in (first, *first.others)) else starts


def test_generated_scripts(tmp_path):
    exact = 0
    for seed in SEEDS:
        script = Writer(seed).script()
        if (ours := started_as_read(script)) is not None:
            theirs = started_by_bash(script, tmp_path)
            # A test of something unknown, such as a program's status, adds the branch that bash did not take.
            assert ours >= theirs, f"{seed}:\n{script}"
            exact += ours == theirs
    assert exact > 0.8 * len(SEEDS)
