"""A real S3 server on loopback."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

SECRET = "dummy-secret-for-loopback"


def _free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def s3_server(folder):
    """It has the bucket `kernels`, a user who may write there, and one who may only read."""
    weed = Path(os.environ.get("DGPRECOMPILE_ENVS", "/nonexistent"), "seaweedfs", "bin", "weed")
    if not weed.exists():
        stop = pytest.fail if os.environ.get("REQUIRE_S3") else pytest.skip
        stop("needs SeaweedFS, which scripts/test.sh installs where it finds micromamba")
    import s3fs

    users = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": actions}
        for name, actions in users.items()
    ]
    (folder / "users.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = _free_ports(len(names))
    command = [weed, "server", "-s3", "-s3.config=users.json", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
    command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock", "-master.peers=none"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    endpoint = f"http://127.0.0.1:{ports[0]}"
    env = {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "writer", "AWS_SECRET_ACCESS_KEY": SECRET}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}
    with (folder / "log").open("wb") as log, pytest.MonkeyPatch.context() as patch:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            for name, value in env.items():
                patch.setenv(name, value)
            files, deadline = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False), time.time() + 90
            while True:
                assert process.poll() is None and time.time() < deadline, (folder / "log").read_text()[-3000:]
                with suppress(OSError), socket.create_connection(("127.0.0.1", ports[0])):
                    files.makedirs("kernels", exist_ok=True)
                    files.pipe_file("kernels/ready", b"1")
                    break
                time.sleep(0.2)
            yield SimpleNamespace(files=files, process=process)
        finally:
            process.kill()
            process.wait()
