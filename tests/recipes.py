"""Runs the steps of the Dockerfiles and the other recipes in scripts/, as the users that they would have."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, run

# It can read the environments, which may be in root's home, and write nothing of root's.
_READING = ["--securebits=+no_setuid_fixup", "--inh-caps=-all,+dac_read_search", "--ambient-caps=+dac_read_search"]


def other_user(read_only=None):
    """The words that run a command as a user who is not root, with the folder `read_only` mounted so."""
    mount = ["unshare", "-m", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', read_only] * bool(read_only)
    words = [*mount, "setpriv", "--reuid=50001", "--regid=50001", "--clear-groups", *_READING]
    # It could not write the coverage's file, and torch dies for a user with no name.
    words += ["env", "-u", "COVERAGE_PROCESS_CONFIG", "USER=other"]
    if not shutil.which(words[0]) or run(*words, "true").status:
        pytest.skip("needs root, for a mount and another user")
    return words


def open_to_all(folder):
    folder.mkdir()
    folder.chmod(0o777)
    return folder


def shell(script, folder, python=sys.executable, before=(), **env):
    path = f"{Path(python).parent}:{os.environ['PATH']}"
    return run(*before, "sh", "-ec", script, cwd=folder, env={"PATH": path, "PYTHONPATH": ROOT, **env}).ok()


def dockerfile_commands(name="Dockerfile"):
    text = (ROOT / "scripts" / name).read_text().replace("\\\n", "")
    return re.findall(r"^RUN (.*-m dgprecompile .*)", text, re.MULTILINE)


def build_image(name, folder, python, store, **arguments):
    """Bake from `store`, copy the caches as a later stage does, and verify there as another user. Gives its output."""
    text, (bake, verify) = (ROOT / "scripts" / name).read_text(), dockerfile_commands(name)
    env = dict(word.split("=") for line in re.findall("^ENV (.*)", text, re.MULTILINE) for word in line.split())
    assert "COPY --from=bake {0} {0}\n".format(env["DGPRECOMPILE_CACHE_ROOT"]) in text
    env |= {
        **arguments,
        "GPU": "h200",
        "HOME": open_to_all(folder / "user"),
        "DGPRECOMPILE_CACHE_ROOT": folder / "bake",
    }
    assert "rehearsing" not in shell(bake, folder, python, DGPRECOMPILE_REMOTE=store, **env).err
    env["DGPRECOMPILE_CACHE_ROOT"] = image = (folder / "bake").rename(folder / "image")
    return shell(verify, folder, python, other_user(image), **env).out
