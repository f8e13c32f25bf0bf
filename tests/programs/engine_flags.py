"""Prints each flag of an installed engine's own parser, with its `nargs`, choices and default.

Usage: engine_flags ENGINE
"""

import argparse
import json
import sys
from unittest.mock import MagicMock

from dgprecompile.host.library import engine_version


def sglang():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


def vllm():
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    # The parser asks for a platform, and vLLM finds none without a driver.
    vllm.platforms._current_platform = CpuPlatform()
    # The test environment lacks the packages of the HTTP server, which have no say in the flags.
    sys.modules["openai_harmony"] = MagicMock(Message=dict)
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


if __name__ == "__main__":
    actions = {"sglang": sglang, "vllm": vllm}[sys.argv[1]]()._actions
    flags = {spelling: action.nargs for action in actions for spelling in action.option_strings}
    choices = {name: list(map(str, action.choices or ())) for action in actions for name in action.option_strings}
    stored = {name: [action.dest, action.default] for action in actions for name in action.option_strings}
    found = {"version": engine_version(sys.argv[1]), "flags": flags, "choices": choices, "stored": stored}
    print(json.dumps(found, default=lambda value: getattr(value, "value", None)))
