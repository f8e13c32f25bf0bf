"""Runs the command line inside the test's process, for tests that try hundreds of commands."""

import gc
import io
import logging
import signal
from contextlib import redirect_stderr, redirect_stdout

from dgprecompile.cli import commands
from tests.support import Done


def main(*words):
    logger, out, err = logging.getLogger("dgprecompile"), io.StringIO(), io.StringIO()
    before = logger.handlers, logger.propagate, logger.level
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with redirect_stdout(out), redirect_stderr(err):
            commands.main(list(map(str, words)))
    except SystemExit as end:
        return Done(end.code, out.getvalue(), err.getvalue())
    finally:
        gc.unfreeze()
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])
        for number, handler in handlers.items():
            signal.signal(number, handler)
