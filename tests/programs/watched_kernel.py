"""Launches a kernel twice under the monitor's hooks. Usage: watched_kernel tilelang|cute_dsl JOURNAL

It prints the first value that the kernel stored, and what the hooks said.
"""

import json
import os
import sys
from pathlib import Path

import torch

from dgprecompile.monitor import hooks, journal
from tests.programs.tiny_kernels import cute_kernel, tilelang_filler

os.environ[journal.VARIABLE] = sys.argv[2]
Path(sys.argv[2]).write_text("\n")
hooks.install()
kernel = tilelang_filler()(4) if sys.argv[1] == "tilelang" else cute_kernel()
out = torch.zeros(4, device="cuda")
kernel(out)
kernel(out)
print(json.dumps({"stored": out[0].item(), "said": journal.Reader().new()}))
