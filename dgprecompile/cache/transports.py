"""Moves files to and from a folder, a bucket or a web server. Retries are left to each client library."""

import ipaddress
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from dgprecompile.cache.files import make_folder, replacing

Heard = Callable[[int], None]  # is told the size of each piece that arrives, and may raise to end the transfer

_PIECE_BYTES = 1 << 16


class Stored(NamedTuple):
    size: int
    time: float


class Transport(Protocol):
    """Reaches one kind of store, given a URL and the seconds after which to retry.

    An absent file raises FileNotFoundError.
    """

    def get(self, name: str, target: Path, heard: Heard) -> None: ...

    def put(self, name: str, source: Path) -> None:
        """Add a file, which appears whole or not at all."""
        raise PermissionError("it can only be read")

    def exists(self, name: str) -> bool: ...

    def list(self, folder: str) -> dict[str, Stored]: ...

    def delete(self, name: str) -> None:
        raise PermissionError("it can only be read")


class Folder:
    def __init__(self, url: str, timeout: float) -> None:
        self._root = Path(url)

    def get(self, name: str, target: Path, heard: Heard) -> None:
        with (self._root / name).open("rb") as source, target.open("wb") as stream:
            while piece := source.read1(_PIECE_BYTES):
                heard(stream.write(piece))

    def put(self, name: str, source: Path) -> None:
        make_folder((self._root / name).parent, self._root)
        with source.open("rb") as original, replacing(self._root / name) as stream:
            shutil.copyfileobj(original, stream)

    def exists(self, name: str) -> bool:
        return (self._root / name).exists()

    def list(self, folder: str) -> dict[str, Stored]:
        def refuse(error: OSError) -> None:
            # A folder of records that cannot be read must not pass for an empty one.
            if not isinstance(error, FileNotFoundError):
                raise error

        self._root.stat()
        found, walk = {}, os.walk(self._root / folder, onerror=refuse)
        for path in (Path(parent, name) for parent, _, names in walk for name in names):
            with suppress(FileNotFoundError):
                found[str(path.relative_to(self._root))] = Stored((stat := path.stat()).st_size, stat.st_mtime)
        return found

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)


class Bucket:
    """A bucket on S3 or Google Cloud Storage. Without credentials, it is taken to be public."""

    def __init__(self, url: str, timeout: float) -> None:
        scheme, _, path = url.partition("://")
        self._root, self._files = path.rstrip("/"), _s3(timeout) if scheme == "s3" else _gcs()
        # Given headers, gcsfs reads an object as one stream. Otherwise it is silent for 16 MiB at a time.
        self._as_stream: dict[str, Any] = {} if scheme == "s3" else {"headers": {}}

    def get(self, name: str, target: Path, heard: Heard) -> None:
        from fsspec.callbacks import Callback

        callback = Callback()
        callback.relative_update = heard
        self._files.get_file(f"{self._root}/{name}", str(target), callback=callback, **self._as_stream)

    def put(self, name: str, source: Path) -> None:
        self._files.put_file(str(source), f"{self._root}/{name}")

    def exists(self, name: str) -> bool:
        return bool(self._files.exists(f"{self._root}/{name}"))

    def list(self, folder: str) -> dict[str, Stored]:
        files = self._files.find(f"{self._root}/{folder}", detail=True)
        if not files:
            with suppress(PermissionError):  # this user may list only its own prefix
                self._files.ls(self._root.partition("/")[0])  # a bucket that does not exist looks empty otherwise
        return {
            path.removeprefix(f"{self._root}/"): Stored(
                info["size"], (info.get("LastModified") or info["mtime"]).timestamp()
            )
            for path, info in files.items()
            if info["type"] == "file"  # some servers keep folders, even empty ones
        }

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{name}")


def _s3(timeout: float) -> Any:
    import botocore.session
    import s3fs

    anonymous = botocore.session.get_session().get_credentials() is None
    files = s3fs.S3FileSystem(anon=anonymous, use_listings_cache=False, skip_instance_cache=True, max_concurrency=1)
    files.read_timeout, files.retries = timeout, 10  # the usual 5 are spent on a busy server within seconds
    return files


def _gcs() -> Any:
    from gcsfs.core import GCSFileSystem  # the package's own class of that name asks for a bucket's kind by gRPC

    logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # it would print a traceback for each refusal
    # Elsewhere than on Google's cloud, the search for credentials waits for a metadata server that is not there.
    board = Path("/sys/class/dmi/id/product_name")
    config = Path(os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud"))
    has_credentials = (
        any(map(os.environ.get, ("GOOGLE_APPLICATION_CREDENTIALS", "GCE_METADATA_HOST")))
        or (config / "application_default_credentials.json").exists()
        or (board.exists() and board.read_text().startswith("Google"))
    )
    token = None if has_credentials else "anon"
    options = {"use_listings_cache": False, "skip_instance_cache": True, "session_kwargs": {"trust_env": True}}
    return GCSFileSystem(token=token, **options)


class WebServer(Transport):
    """A read-only store on a web server."""

    def __init__(self, url: str, timeout: float) -> None:
        import requests.adapters
        from urllib3 import Retry

        class Adapter(requests.adapters.HTTPAdapter):
            def send(self, request: Any, *args: Any, **options: Any) -> Any:
                """Drop credentials that would go in clear, also after a redirect or when they come from ~/.netrc."""
                if is_in_clear(request.url, requests.utils.select_proxy(request.url, options.get("proxies"))):
                    request.headers.pop("Authorization", None)
                    parts = urlsplit(request.url)
                    request.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
                return super().send(request, *args, **options)

        self._url, self._timeout, self._session = url.rstrip("/"), timeout, requests.Session()
        busy = (429, 500, 502, 503, 504)
        retries = Retry(5, connect=2, backoff_factor=0.3, status_forcelist=busy, respect_retry_after_header=False)
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, Adapter(pool_maxsize=32, max_retries=retries))

    def _open(self, name: str) -> Any:
        answer = self._session.get(f"{self._url}/{name}", stream=True, timeout=self._timeout)
        if not answer.ok:
            answer.close()
            status = answer.status_code
            kind = {403: PermissionError, 404: FileNotFoundError, 410: FileNotFoundError}.get(status, OSError)
            unsent = status == 401 and answer.url.startswith("http:") and "Authorization" not in answer.request.headers
            raise kind(f"it answers {status}" + ", and no password is sent over plain HTTP" * unsent)
        return answer

    def get(self, name: str, target: Path, heard: Heard) -> None:
        with self._open(name) as answer, target.open("wb") as stream:
            for piece in answer.iter_content(_PIECE_BYTES):
                heard(stream.write(piece))

    def exists(self, name: str) -> bool:
        with suppress(FileNotFoundError), self._open(name):
            return True
        return False

    def list(self, folder: str) -> dict[str, Stored]:
        raise PermissionError("a web server cannot be listed; name the folder or bucket behind it")


def is_in_clear(url: str, proxy: str | None) -> bool:
    """Whether a request would leave this machine unencrypted."""
    parts = urlsplit(url)
    with suppress(ValueError):
        if not proxy and (parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback):
            return False
    return parts.scheme == "http"


# By a URL's scheme, each with the extra that installs its library.
TRANSPORTS: dict[str, tuple[Callable[[str, float], Transport], str]] = {
    "": (Folder, ""),
    "s3": (Bucket, "s3"),
    **dict.fromkeys(("gs", "gcs"), (Bucket, "gcs")),
    **dict.fromkeys(("http", "https"), (WebServer, "")),
}
