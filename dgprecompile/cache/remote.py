"""The connection to a store. It gives up on a store that is down, and never on one that is only slow."""

import logging
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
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
_MOST_OVERRUNS = 4  # answers that ran on past their limit
_SLOWEST_UPLOAD = 1 << 18  # bytes a second. An upload shows no progress until it ends
_LISTING_SECONDS = 600  # nor does a listing


class TooLargeError(ValueError):
    """An object runs on past the limit for its kind."""


class Remote:
    """A thread-safe connection to `url`, a folder's absolute path or a URL. A request that fails gives None.

    If it is `patient`, an upload or a listing may take longer than `timeout`.
    """

    def __init__(self, url: str, read_only: bool, timeout: float = SERVER_TIMEOUT, patient: bool = False) -> None:
        self.url, self._scheme = url, url.partition("://")[0] if "://" in url else ""
        self.timeout, self.patient = timeout, patient
        self.may_write = not read_only and not self._scheme.startswith("http")
        self.readable, self.writable = True, self.may_write
        self.failure: str | None = None  # that of the first request that failed
        self._lock, self._opening = threading.Lock(), threading.Lock()
        self._opened: Transport | None = None
        self._heard, self._open, self._extra_seconds = 0.0, 0, 0.0
        self._worked: dict[str, float] = {}  # when a read and a write last did
        self._has_warned = False
        self._overruns, self._failures = 0, {"read": 0, "write": 0}

    def __str__(self) -> str:
        return hide(self.url)

    def get(self, name: str, target: Path, limit: int) -> bool | None:
        """Download an object. False if it is absent. Raises TooLargeError."""
        size = 0

        def heard(count: int) -> None:
            nonlocal size
            size, self._heard = size + count, time.monotonic()
            if size > limit or not self.readable:
                raise TooLargeError(f"its answer for {name} runs on past {limit:,} bytes")

        def download(transport: Transport) -> bool:
            try:
                transport.get(name, target, heard)
            except FileNotFoundError:
                return False
            return True

        found = self._call("read", download)
        if size > limit:
            raise TooLargeError
        return found

    def exists(self, name: str) -> bool | None:
        return self._call("read", lambda transport: transport.exists(name))

    def put(self, name: str, source: Path) -> bool:
        return self._change(lambda transport: transport.put(name, source), source.stat().st_size / _SLOWEST_UPLOAD)

    def delete(self, name: str) -> bool:
        return self._change(lambda transport: transport.delete(name), 0)

    def _change(self, request: Callable[[Transport], object], extra_seconds: float) -> bool:
        return self._call("write", lambda transport: [request(transport)], extra_seconds) is not None

    def list(self, folder: str, long: bool = True) -> dict[str, Stored]:
        """The objects under a folder. Raises SetupError if the store cannot be listed."""
        if not self._worked:  # a download shows, within its limits, whether there is a store at all
            with tempfile.TemporaryDirectory(prefix="dgprecompile-") as scratch, suppress(TooLargeError):
                self.get(f"{folder}/absent", Path(scratch, "object"), 1 << 20)
        if (found := self._call("read", lambda transport: transport.list(folder), _LISTING_SECONDS * long)) is None:
            raise self.error()
        return found

    def names_in(self, folder: str) -> Collection[str]:
        """The objects under a folder, or none if it cannot be listed. Many a reader may only download."""

        def listed(transport: Transport) -> Collection[str]:
            try:
                return transport.list(folder)
            except Exception as error:  # each library has errors of its own
                log.debug("the store %s does not list %s: %s.", self, folder, self._describe(error))
                return ()

        return self._call("read", listed) or ()

    def error(self) -> SetupError:
        return SetupError(f"the store {self} {self.failure}. Check its name, and this user's access to it.")

    def _transport(self) -> Transport:
        with self._opening:
            # A library has the time to try once more on a connection that is stuck.
            self._opened = self._opened or TRANSPORTS[self._scheme][0](self.url, max(15, self.timeout / 2))
            return self._opened

    def _call(self, way: str, request: Callable[[Transport], _T], extra_seconds: float = 0) -> _T | None:
        """Make a request in a thread that can be abandoned, since neither a mount nor a library can be told to stop."""
        answer, extra_seconds = Future[_T](), extra_seconds * self.patient

        def make() -> None:
            try:
                answer.set_result(request(self._transport()))
            except Exception as error:
                answer.set_exception(error)

        if not (self.readable if way == "read" else self.writable):
            return None
        with self._lock:
            self._heard = self._heard if self._open else time.monotonic()
            self._open, self._extra_seconds = self._open + 1, self._extra_seconds + extra_seconds
        try:
            threading.Thread(target=make, name="dgprecompile-remote", daemon=True).start()
            while not wait([answer], 0.05).done:
                if time.monotonic() - self._heard > self.timeout + self._extra_seconds:
                    self._note_failure(way, TimeoutError(f"it has sent nothing for {self.timeout:g} seconds"), True)
                if not self.readable:
                    return None
            if error := answer.exception():
                self._note_failure(way, error)
                return None
            self._worked[way], self._failures[way] = time.monotonic(), 0
            return answer.result()
        finally:
            with self._lock:
                self._heard = time.monotonic()
                self._open, self._extra_seconds = self._open - 1, self._extra_seconds - extra_seconds

    def _note_failure(self, way: str, error: BaseException, is_final: bool = False) -> None:
        """Count a failed request, and give up on the store after too many.

        If it has never answered, one failed read is enough.
        """
        problem = f"{'cannot be read' if way == 'read' else 'takes no uploads'}: {self._describe(error)}"
        with self._lock:
            self.failure = self.failure or problem
            # A bucket that this user may not list refuses what it lacks, and may well give the rest.
            if not (way == "read" and isinstance(error, PermissionError)):
                self._failures[way] += 1
                self._overruns += isinstance(error, TooLargeError)
                is_final |= self._overruns >= _MOST_OVERRUNS or (way == "read" and not self._worked)
            self.readable &= not is_final and self._still_works("read")
            self.writable &= self.readable and self._still_works("write")
        self.warn(problem)

    def _still_works(self, way: str) -> bool:
        """Whether to go on reading, or writing. A busy store may turn away all the requests of one moment."""
        is_recent = way in self._worked and time.monotonic() - self._worked[way] < self.timeout
        return is_recent or self._failures[way] < _MOST_FAILURES

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, ImportError):
            return f"it needs pip install 'dgprecompile[{TRANSPORTS[self._scheme][1]}]'"
        return hide(" ".join(str(error).split()))[:300].rstrip(".") or type(error).__name__

    def warn(self, problem: str) -> None:
        """Log a problem with the store: the first as a warning, and the rest at debug level."""
        with self._lock:
            level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
        log.log(level, "the store %s %s.", self, problem)


def open_remote(url: str, read_only: bool, for_server: bool) -> Remote:
    """The store at `url`. Nothing is sent yet. The environment's variable fills in for `read_only`."""
    variables = Variables(os.environ)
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
    timeout = variables.number("DGPRECOMPILE_REMOTE_TIMEOUT", SERVER_TIMEOUT if for_server else BAKE_TIMEOUT)
    if not timeout:
        raise InputError("DGPRECOMPILE_REMOTE_TIMEOUT is 0; expected 1 or more seconds.")
    return Remote(url, read_only, timeout, patient=not for_server)
