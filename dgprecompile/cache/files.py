"""Writes files durably. Those of a cache can be read by every user, whatever the umask."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dgprecompile.core.errors import SetupError


def list_folder(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SetupError(f"cannot read {folder}: {error.strerror}. Give this user read access to it.") from None


def make_folder(path: Path, root: Path | None = None, mode: int = 0o755) -> Path:
    """Make a world-readable folder, and those up to `root`. Other users can only pass through new ones above that."""
    if not path.is_dir():
        inside = root is not None and path != root
        make_folder(path.parent, root if inside else None, mode if inside else 0o711)
        try:
            path.mkdir()
        except FileExistsError:
            if not path.is_dir():
                raise NotADirectoryError(errno.ENOTDIR, "a file is in the way", str(path)) from None
        else:
            _allow(path, mode)
    return path


def can_write(folder: Path) -> bool:
    """Whether this user can add files to the folder, or make it."""
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


@contextmanager
def new_file(path: Path, public: bool = True) -> Iterator[BinaryIO]:
    with path.open("xb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
    if public:
        _allow(path, 0o644)


@contextmanager
def replacing(path: Path, public: bool = True) -> Iterator[BinaryIO]:
    """Replace a plain file whole or not at all. A link, FIFO or device is written through, and stays what it is.

    A file that is not `public` keeps the permissions of the one that it replaces, or else follows the umask.
    """
    target = Path(os.path.realpath(path))
    # A descriptor's link, such as /dev/fd/3, may lead to a file that has no name.
    if os.path.lexists(target) != target.is_file() or (path.exists() and not target.exists()):
        with path.open("wb") as stream:
            yield stream
        return
    if not public:
        target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}")
    try:
        with new_file(partial, public) as stream:
            if not public and target.exists():
                partial.chmod(stat.S_IMODE(target.stat().st_mode))
            yield stream
        partial.replace(target)
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def write_whole(path: Path, data: bytes) -> None:
    with explained(path.parent), replacing(make_folder(path.parent) / path.name) as stream:
        stream.write(data)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # some network file systems cannot
        os.fsync(descriptor)
    os.close(descriptor)


def size_of(path: Path) -> int:
    size = 0
    for file in [Path(folder, name) for folder, _, names in os.walk(path) for name in names] or [path]:
        with suppress(FileNotFoundError):  # another process removed it
            size += file.lstat().st_size
    return size


def _allow(path: Path, mode: int) -> None:
    current = stat.S_IMODE(path.stat().st_mode)
    if current & mode != mode:
        with suppress(PermissionError):  # a mount with fixed permissions
            path.chmod(current | mode)


@contextmanager
def explained(place: Path | str) -> Iterator[None]:
    """Turn a failed write into a message that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE):
            raise  # the process's limits, and no fault of the place
        if error.errno == errno.EPIPE:
            remedy = "The program that was reading it has stopped; see its own error."
        elif error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some room and run again; finished kernels are kept."
        else:
            remedy = "Choose a folder that this user can write to, or run as the folder's owner."
        where = f" ({error.filename})" if error.filename and str(error.filename) != str(place) else ""
        raise SetupError(f"cannot write to {place}: {error.strerror}{where}. {remedy}") from None
