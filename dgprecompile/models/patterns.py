"""A config's `re:` patterns, matched within a limit on time.

Nothing can interrupt a match in a thread of ours, so a pattern that might take long runs in a child process.
"""

import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from dgprecompile.core.errors import InputError, SetupError

MAX_SECONDS = 3  # of CPU time, for all the patterns of one list
MAX_LENGTH = 1 << 16

# The timer's signal ends the child, even if we are gone by then.
_CHILD = """
import json, re, signal, sys, time
seconds, patterns, texts = json.load(sys.stdin)
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
signal.setitimer(signal.ITIMER_PROF, seconds)
start, compiled = time.process_time(), list(map(re.compile, patterns))
hits = {text for pattern in compiled for text in filter(pattern.match, texts)}
print(json.dumps([list(hits), time.process_time() - start]))
"""


def _plain(pattern: str) -> bool:
    """Whether one match is sure to be quick: it has few repeats and choices, and repeats no group."""
    repeats = len(re.findall(r"[*+?{]", pattern))
    return (
        repeats <= 3 and pattern.count("(") <= 2 and pattern.count("|") <= 12 and not re.search(r"\)[*+{]|\{", pattern)
    )


class Patterns:
    def __init__(self, patterns: Sequence[str], origin: str) -> None:
        self._origin = origin
        self._left = float(MAX_SECONDS)
        self._plain: list[re.Pattern[str]] = []
        self._risky: list[str] = []
        self._known: dict[str, bool] = {}
        for pattern in dict.fromkeys(patterns):
            start, compiled = time.thread_time(), self._compile(pattern)
            self._spend(time.thread_time() - start, [pattern])
            if _plain(pattern):
                self._plain.append(compiled)
            else:
                self._risky.append(pattern)

    def _compile(self, pattern: str) -> re.Pattern[str]:
        try:
            if len(pattern) > MAX_LENGTH:
                raise re.error(f"it is over the limit of {MAX_LENGTH} characters")
            return re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            shown = f"re:{pattern}"[:80]
            raise InputError(f"{self._origin}: {shown!r} is not a regular expression ({error}). Correct it.") from None

    def _spend(self, seconds: float, suspects: Sequence[str]) -> None:
        self._left -= seconds
        if self._left <= 0:
            shown = ", ".join(repr(f"re:{pattern}"[:80]) for pattern in suspects[:3])
            raise InputError(
                f"{self._origin}: the quantization config's patterns take over the limit of {MAX_SECONDS} seconds "
                f"to match, and the engine would be slow on them too. Simplify {shown}, or name the modules."
            )

    def matching(self, texts: Sequence[str]) -> set[str]:
        if new := [text for text in texts if text not in self._known]:
            hits: set[str] = set()
            for pattern in self._plain:
                for first in range(0, len(new), 64):
                    start = time.thread_time()
                    hits.update(filter(pattern.match, new[first : first + 64]))
                    self._spend(time.thread_time() - start, [pattern.pattern])
            if self._risky:
                hits.update(self._in_a_child(new))
            self._known.update((text, text in hits) for text in new)
        return {text for text in texts if self._known[text]}

    def _in_a_child(self, texts: Sequence[str]) -> list[str]:
        job = json.dumps([max(self._left, 0.001), self._risky, texts])
        try:
            done = subprocess.run([sys.executable, "-I", "-S", "-c", _CHILD], input=job, capture_output=True, text=True)
        except OSError as error:
            raise SetupError(f"cannot start Python to match the config's patterns: {error}. Try again.") from None
        if done.returncode not in (0, -signal.SIGPROF):
            said = done.stderr.strip()[-200:] or f"status {done.returncode}"
            raise SetupError(f"the Python that matched the config's patterns failed ({said}). Try again.")
        hits, seconds = json.loads(done.stdout) if done.returncode == 0 else ([], MAX_SECONDS)
        self._spend(seconds, self._risky)
        return list(hits)
