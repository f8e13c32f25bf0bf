"""Imports torch once the helpers have compiled it. Usage: bytecode FOLDER"""

import json
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

import psutil

from dgprecompile.discovery.bytecode import compiled_ahead


def main():
    usual, compiled = SourceFileLoader.source_to_code, []
    with compiled_ahead(Path(sys.argv[1]), 2):
        for helper in psutil.Process().children():
            os.waitid(os.P_PID, helper.pid, os.WEXITED | os.WNOWAIT)
        sys.addaudithook(lambda event, details: event == "compile" and compiled.append(str(details[1])))
        import torch

    seen = {
        "modules": sum(name.startswith("torch.") for name in sys.modules),
        "compiled_here": sum(file.startswith(torch.__path__[0]) for file in compiled),
        "sum": torch.arange(4).sum().item(),
        "file_is_right": torch.nn.Linear.forward.__code__.co_filename == torch.nn.modules.linear.__file__,
        "children": psutil.Process().children(),
        "loader_is_restored": SourceFileLoader.source_to_code is usual,
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
