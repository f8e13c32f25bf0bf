"""The store that a fleet shares, as named objects of bytes. Whatever goes wrong there is a miss, and one warning.

An object is a line of JSON with its own name and checksum, and then its bytes. A large one lists parts in their place,
so that a slow transfer can be told from one that has stopped.
"""

import hashlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from dgprecompile.cache.files import make_folder, write_through
from dgprecompile.core.errors import InputError
from dgprecompile.core.secrets import hide, note_secrets
from dgprecompile.core.variables import Variables

log = logging.getLogger(__name__)

FORMAT = 1
PATIENCE_SECONDS = 10

_T = TypeVar("_T")
_R = TypeVar("_R")
_AT_ONCE = 16
_PART_BYTES = 4 << 20
_MOST_PARTS = 512
_USUAL_GAP_SECONDS = 1  # between two answers. Any longer wait counts against the patience
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}


def _sum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class _Patience:
    """Adds up the time in which requests were open and none was answered."""

    def __init__(self) -> None:
        self._lock, self._open, self._since, self._spent = threading.Lock(), 0, 0.0, 0.0

    def ask(self) -> None:
        with self._lock:
            self._since = self._since if self._open else time.monotonic()
            self._open += 1

    def answered(self) -> None:
        with self._lock:
            gap, self._since = time.monotonic() - self._since, time.monotonic()
            self._spent += gap if gap > _USUAL_GAP_SECONDS else 0
            self._open -= 1

    def is_over(self) -> bool:
        with self._lock:
            return self._spent + time.monotonic() - self._since >= PATIENCE_SECONDS


class Remote:
    """Thread-safe. `url` is a folder's whole path, or has a scheme."""

    def __init__(self, url: str, read_only: bool) -> None:
        self.url, self._scheme = url, url.partition("://")[0] if "://" in url else ""
        self.readable, self.writable = True, not read_only and not self._scheme.startswith("http")
        self._patience, self._warned = _Patience(), threading.Lock()
        self._opening = threading.Lock()
        self._opened: Any = None
        self._has: dict[str, bool] = {}  # of the names that have been asked for

    def get(self, name: str, parse: Callable[[bytes], _T]) -> _T | None:
        """`parse` raises ValueError for contents that are not what the name promises."""
        self._has[name] = False
        try:
            if (data := self._read(name)) is None:
                return None
            found = parse(data)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._warn(f"holds a damaged {name}, which is not used")
            return None
        self._has[name] = True
        return found

    def offer(self, name: str, make: Callable[[], bytes | None], ask: bool) -> bool:
        """Write an object if `get` has missed it or, with `ask`, if the store lacks it. True if it was written."""
        if self.writable and ask and name not in self._has:
            self._has[name] = self._call(lambda: self._files.exists(self._path(name))) is not False
        if not self.writable or self._has.get(name, True) or (data := make()) is None:
            return False
        self._has[name] = self._write(name, data)
        return self._has[name]

    def distrust(self, name: str) -> None:
        """Have the next offer replace it."""
        self._has[name] = False

    @staticmethod
    def each(function: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(pool.map(function, items))

    def _read(self, name: str) -> bytes | None:
        if (stored := self._take(name)) is None:
            return None
        line, _, data = stored.partition(b"\n")
        head = json.loads(line)
        if len(head["parts"]) > _MOST_PARTS or not all(re.fullmatch("[0-9a-f]{64}", part) for part in head["parts"]):
            raise ValueError
        data += b"".join(self._take(f"parts/{part}") or b"" for part in head["parts"])
        if (head["format"], head["name"], head["sha256"]) != (FORMAT, name, _sum(data)):
            raise ValueError
        return data

    def _take(self, name: str) -> bytes | None:
        return self._call(lambda: bytes(self._files.cat_file(self._path(name))))

    def _write(self, name: str, data: bytes) -> bool:
        """Each file appears whole or not at all, and the parts come first. So racing writers do no harm."""
        parts = [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)] * (len(data) > _PART_BYTES)
        head = {"format": FORMAT, "name": name, "sha256": _sum(data), "parts": list(map(_sum, parts))}
        whole = json.dumps(head).encode() + b"\n" + (b"" if parts else data)
        return all(self._put(f"parts/{_sum(part)}", part) for part in parts) and self._put(name, whole)

    def _put(self, name: str, data: bytes) -> bool:
        def put() -> bool:
            if self._scheme:
                self._files.pipe_file(self._path(name), data)
            else:
                make_folder(Path(self._path(name)).parent)
                write_through(Path(self._path(name)), data)
            return True

        return bool(self.writable and self._call(put, writes=True))

    def _path(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/v{FORMAT}/{name}"

    @property
    def _files(self) -> Any:
        with self._opening:
            self._opened = self._opened or self._open()
            return self._opened

    def _open(self) -> Any:
        import fsspec

        # Without trust_env, aiohttp ignores proxies and ~/.netrc.
        options = {"client_kwargs": {"trust_env": True}} if self._scheme.startswith("http") else {}
        return fsspec.filesystem(self._scheme or "file", use_listings_cache=False, **options)

    def _call(self, request: Callable[[], _T], writes: bool = False) -> _T | None:
        """In a thread that can be abandoned, since neither a mount nor a client library can be told to stop."""
        answer: Future[_T] = Future()

        def make() -> None:
            try:
                answer.set_result(request())
            except Exception as error:
                answer.set_exception(error)

        if not self.readable:
            return None
        self._patience.ask()
        try:
            threading.Thread(target=make, name="dgprecompile-remote", daemon=True).start()
            while not wait([answer], 0.05).done:
                if not self.readable or self._patience.is_over():
                    writes = False
                    raise TimeoutError(f"it has made no progress for {PATIENCE_SECONDS} seconds")
            return answer.result()
        except Exception as error:
            if writes or not isinstance(error, FileNotFoundError):
                self.readable, self.writable = self.readable and writes, False
                self._warn(f"{'takes no uploads' if writes else 'cannot be read'}: {self._describe(error)}")
            return None
        finally:
            self._patience.answered()

    def _describe(self, error: Exception) -> str:
        if isinstance(error, ImportError):
            return f"it needs pip install 'dgprecompile[{_EXTRAS[self._scheme]}]'"
        return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__

    def _warn(self, problem: str) -> None:
        level = logging.WARNING if self._warned.acquire(blocking=False) else logging.DEBUG
        log.log(level, "%s", hide(f"the store {self.url} {problem}. What is lacking is compiled here."))


def open_remote(url: str | os.PathLike[str] | None = None, read_only: bool = False) -> Remote | None:
    """The variables fill in for both. An empty `url` is no store. Nothing is sent yet."""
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
    elif scheme.lower() in _EXTRAS and re.fullmatch(r"[^/?#][^?#]*", rest):
        url = f"{scheme.lower()}://{rest}"
    else:
        raise InputError(
            f"the store is {hide(url.partition('?')[0])!r}; expected a folder, or a URL with no query that starts "
            "with s3://, gs:// or https://, such as s3://bucket/kernels."
        )
    return Remote(url, read_only or variables.switch("DGPRECOMPILE_REMOTE_READ_ONLY", False))
