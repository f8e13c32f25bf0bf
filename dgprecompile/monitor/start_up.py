"""Tells from the journal when a server is ready, where its start went, and what would have shortened it."""

import math
from collections import Counter, defaultdict
from itertools import pairwise

from dgprecompile.monitor.journal import Message

IMPORTS, WEIGHTS, TUNING, GRAPHS, REST = "imports", "weights", "tuning", "graph capture", "the rest"
BAKE, STORE = "the bake before it", "waiting for the store"

# Where parts overlap, as a compile does with graph capture, the first of these counts. Any other part is a JIT's.
_BELOW_THE_JITS = (STORE, TUNING, GRAPHS, WEIGHTS, BAKE, IMPORTS)
# A front end that warms the ranks up begins within this time. It never does on their other nodes.
_FRONT_END_SECONDS = 5
_WORTH_SAYING_SECONDS = 1


class StartUp:
    def __init__(self) -> None:
        self._began, self._ended = math.inf, math.inf
        self._loading, self._serving = dict[int, float](), dict[int, float]()
        self._front_end: dict[str, float] = {}
        self._spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._facts: Message = {}
        self._notes: dict[str, None] = {}

    def hear(self, message: Message) -> None:
        kind, at = message["kind"], message["time"]
        if kind in ("loading", "serving"):
            (self._loading if kind == "loading" else self._serving).setdefault(message["pid"], at)
        elif kind == "front end":
            self._front_end[message["state"]] = at
        elif kind in ("timed", "compiled") and self._ended == math.inf and "source" not in message:
            # One with a source was baked in the background, and only the wait for that is timed.
            self._spans[message.get("part") or message["jit"]].append((message["began"], at))
        elif kind == "facts":
            self._facts |= message
            self._began = min(self._began, message.get("began", math.inf))
        elif kind == "note":
            self._notes[message["text"]] = None

    def has_just_ended(self, now: float) -> bool:
        if self._ended < math.inf or not self._serving or self._loading.keys() - self._serving.keys():
            return False
        ranks = max(self._serving.values())
        if "warming up" in self._front_end:
            self._ended = self._front_end.get("ready", math.inf)
        elif not self._front_end or now > ranks + _FRONT_END_SECONDS:
            self._ended = ranks
        return self._ended < math.inf

    def is_over_for(self, pid: int) -> bool:
        """Whether a process is past its start. A rank may join a server that is ready."""
        return self._ended < math.inf and (pid in self._serving or pid not in self._loading)

    @property
    def seconds(self) -> float:
        return round(self._ended - min(self._began, self._ended), 3)

    def parts(self) -> dict[str, float]:
        """The seconds of each part. A moment counts once, however many ranks spent it, so they add up to the whole."""
        began, totals = min(self._began, self._ended), defaultdict[str, float](float)
        spans = {**self._spans, IMPORTS: [(began, max(self._loading.values(), default=began))]}
        jits = sorted(spans.keys() - set(_BELOW_THE_JITS))
        changes = defaultdict[float, Counter[str]](Counter, {began: Counter(), self._ended: Counter()})
        for part, own in spans.items():
            for span in own:
                for moment, step in zip(span, (1, -1), strict=True):
                    changes[min(max(moment, began), self._ended)][part] += step
        running = Counter[str]()
        for moment, following in pairwise(sorted(changes)):
            running.update(changes[moment])
            totals[next((part for part in (*jits, *_BELOW_THE_JITS) if running[part] > 0), REST)] += following - moment
        shown = (BAKE, IMPORTS, STORE, WEIGHTS, *jits, TUNING, GRAPHS, REST)
        return {part: round(totals[part], 3) for part in shown if totals[part] or part not in (BAKE, STORE)}

    def advice(self) -> list[str]:
        """What would have been saved, each with its command, and then the notes that the plugin has left."""
        parts, facts, lines = self.parts(), self._facts, []
        compiling = sum(seconds for part, seconds in parts.items() if part not in (*_BELOW_THE_JITS, REST))
        if compiling >= _WORTH_SAYING_SECONDS and not facts.get("is_baked"):
            graphs = " --multi-gpu-graphs" * (len(self._serving) > 1 and "torch_compile" in parts)
            command = f"--gpu {facts.get('gpu', 'GPU')} -- {facts.get('command', 'SERVER COMMAND')}"
            lines.append(f"this saves up to {compiling:.0f} s: dgprecompile bake --all-jits{graphs} {command}")
            compiling = 0
        if (learned := compiling + parts[TUNING]) >= _WORTH_SAYING_SECONDS and "command" in facts:
            where = "a store that it can write to, in DGPRECOMPILE_REMOTE=URL, saves that on other nodes too"
            where = "so do the nodes that read its store" if facts.get("uploads") else where
            lines.append(f"a next start on these caches saves up to {learned:.0f} s of what no bake did; {where}")
        if compileall := facts.get("compileall"):
            lines.append(
                f"Python had no bytecode. In the image, this saves about {parts[IMPORTS] / 2:.0f} s: {compileall}"
            )
        return [*lines, *self._notes]
