"""Gives a server cache folders that its JITs and its engine can use, whatever the real ones are like.

DeepGEMM pastes the path into a shell command. SGLang writes locks, and FlashInfer a log, even when nothing is missing.
"""

import os
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from dgprecompile.cache.artifacts import OURS, Artifact, scan
from dgprecompile.cache.files import can_write, explained, list_folder, make_folder
from dgprecompile.cache.local import RECORDS, Cache
from dgprecompile.cache.placing import mend, mirror
from dgprecompile.cache.roots import settings_for, under_one_root
from dgprecompile.core.errors import SetupError
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.switches import ROOT_VARIABLE
from dgprecompile.engines import ENGINES
from dgprecompile.host.processes import make_scratch_folder, scratch_parents, shell_safe
from dgprecompile.host.toolchain import find_toolchain
from dgprecompile.jits import OTHER_JITS
from dgprecompile.jits.protocol import SEAL, TORCH_COMPILE
from dgprecompile.jits.sources import checksum
from dgprecompile.pipeline.folders import open_cache

OLD_SGLANG_VARIABLE = "SGL_DG_CACHE_DIR"  # SGLang 0.5 copies it over the newer name
CACHE_VARIABLES = tuple(
    dict.fromkeys([OLD_SGLANG_VARIABLE, *(engine.cache_variable for engine in ENGINES.values()), "DG_JIT_CACHE_DIR"])
)


def _can_fill(root: Path) -> bool:
    return all(can_write(root / name) for name in ("cache", "tmp", "locks"))


def with_safe_name(cache: Cache) -> Cache:
    """The same cache, through a link if a shell would not take its path whole."""
    roots = [root if shell_safe(root) else _link_to(root) for root in (each.root for each in (cache, *cache.others))]
    # SGLang takes several roots for one path, and so makes its locks beside the first.
    if cache.others and not _can_fill(Path(":".join(map(str, roots)))):
        roots[0] = _link_to(cache.root)
    return Cache(roots[0], roots[1:])


def writable(cache: Cache) -> Cache:
    """The cache itself if it can be written to, or else a temporary one with a link to each of its files."""
    if _can_fill(cache.root):
        return cache
    copy = Cache(private_folder() / f"copy-{_name(cache.root)}", [other.root for other in cache.others])
    records = (cache.folder_of(kind) for kind in RECORDS if not kind.home)
    with explained(copy.root):
        for folder in (cache.entries_folder, cache.index_folder, *records):
            _link_each(folder, make_folder(copy.root / folder.relative_to(cache.root), copy.root))
    return copy


def is_writable(root: Path, artifacts: Sequence[Artifact]) -> bool:
    """Whether another JIT can work in its cache. Another user may have baked into a folder that is open to all."""
    return all(map(can_write, (root, *(artifact.folder for artifact in artifacts))))


def _baked_in(name: str, setting: str, thorough: bool) -> list[Artifact]:
    """The baked artifacts in a JIT's cache.

    Unless `thorough`, a cache with no folder of ours is not searched: Triton's may hold many thousands.
    """
    jit, root = OTHER_JITS[name], Path(setting, OTHER_JITS[name].below)
    return list(scan(name, root)) if thorough or jit.always_writes or (root / OURS).is_dir() else []


def place_other_jits(
    engine: str, variables: Mapping[str, str], thorough: bool = True, expecting: bool = False
) -> tuple[dict[str, str], list[Artifact]]:
    """Make the other JITs' baked caches work where they are. Returns the variables for that, and the artifacts.

    A cache that this user cannot write to is replaced by a temporary one, with a link to each compiled file.
    With `expecting`, artifacts may still arrive in any of them.
    """
    rooted, every = under_one_root(ENGINES[engine], variables), []
    added, settings = dict(rooted), settings_for(ENGINES[engine], variables)
    baked = {name: _baked_in(name, setting, thorough) for name, setting in settings.items()}
    for name, setting in settings.items():
        jit, artifacts = OTHER_JITS[name], baked[name]
        # One that has nothing baked still compiles, and its folder is often on the same mount as the rest.
        if not jit.variable or not (expecting or any(baked.values()) or jit.variable in rooted):
            continue
        if not is_writable(Path(setting, jit.writes_below), artifacts):
            # An earlier start's folder is not used again once another cache is mounted there.
            seals = sorted(checksum(found.folder / SEAL) or "" for found in artifacts)
            copy = private_folder() / f"copy-{digest([setting, seals])[:16]}"
            mirror(Path(setting, jit.writes_below), make_folder(copy / jit.writes_below, copy))
            artifacts = [artifact._replace(root=copy / jit.below) for artifact in artifacts]
            added[jit.variable] = str(copy)
        elif (artifacts or expecting) and jit.must_be_named and variables.get(jit.variable) != setting:
            added[jit.variable] = setting
        for artifact in artifacts:
            with suppress(OSError, ValueError):  # it is then compiled again
                mend(artifact)
        every += artifacts
    return added, every


@cache  # engines load their plugins more than once
def lead_to_other_jits(engine: str, thorough: bool, expecting: bool) -> None:
    """In a server: make the other JITs find what was or will be baked. Where nothing is, this changes nothing."""
    added, artifacts = place_other_jits(engine, os.environ, thorough, expecting)
    os.environ.update(added)
    for jit in OTHER_JITS.values():  # an engine may import one before it loads its plugins
        if jit.variable in added:
            jit.follow(added[jit.variable])
    needy = {found.jit for found in artifacts if OTHER_JITS[found.jit].needs_plugin(found.folder)}
    for name in OTHER_JITS if expecting else needy:
        OTHER_JITS[name].patch_server()
        if name == TORCH_COMPILE:
            ENGINES[engine].load_baked_graphs(OTHER_JITS[name].root_here())


def is_a_copy(setting: str) -> bool:
    """Whether a cache variable names our stand-in for a folder that is read-only."""
    return f"/{_private_name()}/copy-" in os.path.realpath(setting.partition(":")[0])


def real_root(cache: Cache) -> Path:
    """The folder as the user named it."""
    is_our_link = cache.root.parent.name == _private_name() and cache.root.is_symlink()
    return cache.root.readlink() if is_our_link else cache.root


def nvcc_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that make DeepGEMM find the nvcc that a bake uses. It does not look in PyPI's folder by itself."""
    with suppress(SetupError):  # a bake says that there is none
        if (toolchain := find_toolchain(variables)).needs_cuda_home:
            return {"CUDA_HOME": toolchain.home}
    return {}


def mend_environment(engine: str) -> None:
    """In a server: make it find our nvcc, and replace each cache folder that it could not use."""
    os.environ.update(nvcc_variables(os.environ))
    extensions: Any = sys.modules.get("torch.utils.cpp_extension")  # it looks only once, as it is imported
    if getattr(extensions, "CUDA_HOME", "") is None:
        extensions.CUDA_HOME = os.environ.get("CUDA_HOME")
    given = {name: value for name in CACHE_VARIABLES if (value := os.environ.get(name))}
    if (own := ENGINES[engine].cache_variable) not in given:
        given[own] = open_cache(None, engine, (("DG_JIT_CACHE_DIR", None),)).setting
        if os.environ.get(ROOT_VARIABLE):  # SGLang may have copied its default there already
            given["DG_JIT_CACHE_DIR"] = given[own]
            os.environ.update(given)
    for name, value in given.items():
        if (usable := with_safe_name(writable(open_cache(value, engine))).setting) != value:
            os.environ[name] = usable


def _name(root: Path) -> str:
    """A name for `root` that is the same in every process, so that ranks share one place and restarts add nothing."""
    return digest(str(root))[:16]


def _link_to(root: Path) -> Path:
    link = private_folder() / f"link-{_name(root)}"
    with suppress(OSError):  # DeepGEMM cannot make a folder through a link; a bake says why we could not
        make_folder(root)
    with explained(link.parent), suppress(FileExistsError):
        link.symlink_to(root)
    return link


def _link_each(source: Path, target: Path) -> None:
    for link in (target / name for name in list_folder(target)):
        if not os.path.exists(link):  # the read-only cache has been replaced since
            link.unlink(missing_ok=True)
    with suppress(SetupError):  # what cannot be read is compiled again
        for name in set(list_folder(source)) - set(list_folder(target)):
            with suppress(FileExistsError):
                (target / name).symlink_to(source / name)


def _private_name() -> str:
    return f"dgprecompile-user-{os.geteuid()}"


def private_folder() -> Path:
    """A temporary folder that only this user can change. Others may pass through, as a server may change user."""
    for folder in (Path(parent, _private_name()) for parent in scratch_parents()):
        with suppress(OSError):
            with suppress(FileExistsError):
                folder.mkdir(0o700)
                folder.chmod(0o711)
            found = folder.lstat()
            ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022
            if ours and os.access(folder, os.W_OK):
                return folder
    return make_scratch_folder()
