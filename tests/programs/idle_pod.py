"""A server with SGLang's flags that only loads the plugin. Usage: idle_pod --model-path MODEL FLAG...

/sys/fs/cgroup must be a folder of the test's. The pod gives its container POD_GIB of memory. If a rehearsal starts, it
leaves that almost none. It prints what it saw of the processes beside it.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dgprecompile.launch.plugins import register_sglang


def set_limit(gib):
    Path("/sys/fs/cgroup/memory.max").write_text(str(gib << 30))


def beside(module):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if module in " ".join(process.cmdline()) and os.environ["TMPDIR"] in process.environ().get("TMPDIR", ""):
                return process
    return None


def until(find):
    while not (found := find()):
        time.sleep(0.05)
    return found


def has_said(text):
    return text in Path(os.environ["DGPRECOMPILE_MONITOR"]).read_text()


set_limit(int(os.environ["POD_GIB"]))
os.set_inheritable(held := os.open(__file__, os.O_RDONLY), True)  # as a library's socket may be
register_sglang()
until(lambda: has_said(" beside "))  # the name of the test's folder has that word too
seen = {}
if has_said("is being built"):
    rehearsal = until(lambda: beside("rehearsal.stage"))
    seen = {
        "nice": rehearsal.nice(),
        "variables": sorted(rehearsal.environ().keys() & {"RANK", "CUDA_VISIBLE_DEVICES"}),
    }
    set_limit(2)
    until(lambda: has_said("memory is short") and not beside("rehearsal.stage"))
sidecar = until(lambda: beside("pipeline.sidecar"))
has_our_file = any(file.path == __file__ for file in sidecar.open_files())
print(json.dumps({**seen, "children": len(psutil.Process().children()), "has_our_file": has_our_file}))
