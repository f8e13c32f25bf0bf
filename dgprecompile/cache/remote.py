"""The connection to a store. It gives up on a store that is down, and never on one that is only slow."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from dgprecompile.cache.transports import TRANSPORTS, Stored, Transport
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.secrets import hide, note_secrets
from dgprecompile.core.variables import Variables

log = logging.getLogger(__name__)

# The seconds for which a store may send nothing. A bake leaves its client library the time to try again.
SERVER_TIMEOUT, BAKE_TIMEOUT = 10, 60

_T = TypeVar("_T")
_MOST_FAILURES = 16  # in a row, each after its library's own retries
_SLOWEST_UPLOAD = 1 << 18  # bytes a second. An upload shows no progress until it ends


class TooLargeError(ValueError):
    """An object runs on past the limit for its kind."""


class Remote:
    """Thread-safe. `url` is a folder's whole path, or has a scheme. A request that fails gives None."""

    def __init__(self, url: str, read_only: bool, timeout: float = SERVER_TIMEOUT) -> None:
        self.url, self._scheme, self.timeout = url, url.partition("://")[0] if "://" in url else "", timeout
        self.may_write = not read_only and not self._scheme.startswith("http")
        self.readable, self.writable = True, self.may_write
        self.problem: str | None = None  # the first
        self._lock, self._opening = threading.Lock(), threading.Lock()
        self._opened: Transport | None = None
        self._heard, self._open, self._uploading = 0.0, 0, 0
        self._failures = dict.fromkeys(("read", "write"), _MOST_FAILURES - 1)  # until one works, the first is final

    def __str__(self) -> str:
        return hide(self.url)

    def get(self, name: str, target: Path, limit: int) -> bool | None:
        """Download an object. False if it is absent. Raises TooLargeError."""
        size = 0

        def heard(count: int) -> None:
            nonlocal size
            size, self._heard = size + count, time.monotonic()
            if size > limit or not self.readable:
                raise TooLargeError

        def download(transport: Transport) -> bool:
            try:
                transport.get(name, target, heard)
            except (FileNotFoundError, TooLargeError):
                return False
            return True

        found = self._call(download)
        if size > limit:
            raise TooLargeError
        return found

    def exists(self, name: str) -> bool | None:
        return self._call(lambda transport: transport.exists(name))

    def put(self, name: str, source: Path) -> bool:
        return self._change(lambda transport: transport.put(name, source), source.stat().st_size)

    def delete(self, name: str) -> bool:
        return self._change(lambda transport: transport.delete(name), 0)

    def _change(self, request: Callable[[Transport], object], size: int) -> bool:
        return self._call(lambda transport: [request(transport)], size) is not None

    def list(self, folder: str) -> dict[str, Stored]:
        """Raises SetupError if the store cannot be listed."""
        if (found := self._call(lambda transport: transport.list(folder))) is None:
            raise self.error()
        return found

    def error(self) -> SetupError:
        return SetupError(f"the store {self} {self.problem}. Check its name, and this user's access to it.")

    def _transport(self) -> Transport:
        with self._opening:
            self._opened = self._opened or TRANSPORTS[self._scheme][0](self.url)
            return self._opened

    def _call(self, request: Callable[[Transport], _T], sent: int | None = None) -> _T | None:
        """Make a request in a thread that can be abandoned, since neither a mount nor a library can be told to stop."""
        way, answer = "read" if sent is None else "write", Future[_T]()

        def make() -> None:
            try:
                answer.set_result(request(self._transport()))
            except Exception as error:
                answer.set_exception(error)

        if not (self.readable if sent is None else self.writable):
            return None
        with self._lock:
            self._heard = self._heard if self._open else time.monotonic()
            self._open, self._uploading = self._open + 1, self._uploading + (sent or 0)
        try:
            threading.Thread(target=make, name="dgprecompile-remote", daemon=True).start()
            while not wait([answer], 0.05).done:
                if (
                    not self.readable
                    or time.monotonic() - self._heard > self.timeout + self._uploading / _SLOWEST_UPLOAD
                ):
                    self.readable = False
                    raise TimeoutError(f"it has sent nothing for {self.timeout:g} seconds")
            result, self._failures[way] = answer.result(), 0
            return result
        except Exception as error:
            self._failures[way] += 1
            self.readable &= self._failures["read"] < _MOST_FAILURES
            self.writable &= self.readable and self._failures["write"] < _MOST_FAILURES
            self.warn(f"{'cannot be read' if sent is None else 'takes no uploads'}: {self._describe(error)}")
            return None
        finally:
            with self._lock:
                self._heard = time.monotonic()
                self._open, self._uploading = self._open - 1, self._uploading - (sent or 0)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, ImportError):
            return f"it needs pip install 'dgprecompile[{TRANSPORTS[self._scheme][1]}]'"
        return hide(" ".join(str(error).split()))[:300].rstrip(".") or type(error).__name__

    def warn(self, problem: str) -> None:
        """Only the first problem is a warning."""
        with self._lock:
            level, self.problem = logging.DEBUG if self.problem else logging.WARNING, self.problem or problem
        log.log(level, "the store %s %s.", self, problem)


def open_remote(url: str | os.PathLike[str] | None, read_only: bool, timeout: int) -> Remote | None:
    """The variables fill in for all three. An empty `url` is no store. Nothing is sent yet."""
    variables = Variables(os.environ)
    url = (variables.get("DGPRECOMPILE_REMOTE", "") if url is None else os.fspath(url)).strip()
    if not url:
        return None
    scheme, has_scheme, rest = url.partition("://")
    note_secrets([url])
    if not has_scheme and re.match(r"[^/:@]+:[^@]*@", url):
        raise InputError(
            "the store starts with a user and a password, and has no scheme. Put https:// first, or ./ for a folder."
        )
    if scheme.lower() in ("s3", "gs", "gcs") and re.match(r"[^/]*:.*@|[^/]*@", rest):
        raise InputError(
            f"the store's URL holds credentials, which {scheme}:// does not take. Give only the bucket and a path, and "
            "the credentials as that cloud's own tools take them."
        )
    if not has_scheme or scheme.lower() == "file":
        url = os.path.abspath(os.path.expanduser(rest or url))
    elif scheme and scheme.lower() in TRANSPORTS and re.fullmatch(r"[^/?#][^?#]*", rest):
        url = f"{scheme.lower()}://{rest}"
    else:
        shown = url.rpartition("@")[2].partition("?")[0]
        raise InputError(
            f"the store is {'...@' * ('@' in url) + shown!r}; expected a folder, or a URL with no query that starts "
            "with s3://, gs:// or https://, such as s3://bucket/kernels."
        )
    read_only = read_only or variables.switch("DGPRECOMPILE_REMOTE_READ_ONLY", False)
    return Remote(url, read_only, variables.number("DGPRECOMPILE_REMOTE_TIMEOUT", timeout))
