"""Rehearses deployments, and checks that the rules reach every kernel that the engine asks for.

python -m scripts.check_rules FILE --cache-dir DIR [--spread N]

Run it with an engine's own Python: it takes the lines of FILE that are for that engine. A line is a JSON object with
`engine`, `model`, `gpu` and `argv`, and may have `env`, and `kernels` that must be reached as well. DIR keeps the
rehearsals, so a second run over mended rules is quick.
"""

import json
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import dgprecompile
from dgprecompile.core import gpus
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.plan import Plan
from dgprecompile.discovery.driver import discover
from dgprecompile.engines import choose_engine, find_stack
from dgprecompile.host.processes import ChildProcesses
from warmup import MSet, Shape

Row = dict[str, Any]

_SAMPLE = MSet.span(1, 64) | MSet.span(64, 1024, 8) | MSet.span(1024, 1 << 15, 64)
_TELLING_FLAG = re.compile(r"a2a|all2all|runner|moe-backend|gemm-backend|quantization|overlap|dbo|-cp\b|dp-att|spec")


def _traits(row: Row) -> set[Any]:
    generation, words = gpus.parse(row["gpu"]).major, row["argv"]
    values = ["" if re.search(r"^-|\d|{", word) else word for word in [*words[1:], ""]]
    flags = {(flag, value) for flag, value in zip(words, values, strict=False) if _TELLING_FLAG.search(flag)}
    return {row["model"], (row["model"], generation), row["gpu"], *flags}


def spread(rows: list[Row], count: int, rehearsed: list[Row]) -> Iterator[Row]:
    """Each next row brings most that is new: a model first, then a GPU or a backend.

    It ends when the caller has put `count` of them in `rehearsed`. A model gets two tries.
    """
    left, tries = [(row, _traits(row)) for row in rows], Counter[str]()
    while left and len(rehearsed) < count:
        seen = set().union(*map(_traits, rehearsed))
        best = max(left, key=lambda pair: (pair[0]["model"] not in seen, len(pair[1] - seen)))
        yield (row := best[0])
        tries[row["model"]] += row not in rehearsed
        left = [pair for pair in left if pair is not best and tries[pair[0]["model"]] < 2]


def _entries(maps: Iterable[KernelMap]) -> set[str]:
    return {entry for kernels in maps for entry in kernels.sources}


def _unreached(both: Plan, rules: Plan | None, listed: set[str], sample: MSet | None) -> tuple[set[str], set[str]]:
    """What the plan lacks of the kernels `listed`, and the calls whose kernels the rules lack."""
    seen: dict[Shape, MSet] = {}
    for call in (call for rehearsal in both.rehearsals for call in rehearsal.calls):
        seen[call.shape] = seen.get(call.shape, MSet()) | (call.seen or MSet.of([1]))
    ruled = rules.requests if rules else {}
    suspect = {shape: ms for shape, ms in seen.items() if rules and ms - ruled.get(shape, MSet())}
    maps: dict[Shape, KernelMap] = {}
    if suspect or listed:
        calls = {s: ms & (sample | seen.get(s, MSet())) if sample else ms for s, ms in both.requests.items()}
        with ChildProcesses() as children:
            maps = discover(children, find_stack(both.engine, both.gpu), suspect | calls, jobs=1)
    whole = _entries([*maps.values(), *both.fixed.values()])
    if rules is None:
        return listed - whole, set()
    by_rules = _entries(maps[shape].within(ms) for shape, ms in ruled.items() if shape in maps)
    missed = {str(shape) for shape, ms in suspect.items() if _entries([maps[shape].within(ms)]) - by_rules}
    missed |= {json.loads(shape.template)["function"] for shape in both.fixed}
    return listed - whole, missed or {entry.split(".")[-2] for entry in listed - by_rules}


def _without(flags: set[str], words: list[str]) -> list[str]:
    kept, dropping = [], False
    for word in words:
        dropping = word.partition("=")[0] in flags if word.startswith("--") else dropping and word[:1] != "-"
        kept += [] if dropping else [word]
    return kept


def check(row: Row, folder: Path, cache_dir: Path) -> tuple[str, str]:
    model = next(path for home in (folder, folder / "models", folder.parent) if (path := home / row["model"]).exists())
    options = {"engine": row["engine"], "gpu": row["gpu"], "env": row.get("env"), "allow_empty": True}
    rules = None
    with suppress(dgprecompile.InputError):  # a family that they do not know
        rules = dgprecompile.plan(model, row["argv"], **options)
    try:
        both = dgprecompile.plan(model, row["argv"], **options, from_engine=True, cache_dir=cache_dir)
        for sample in (_SAMPLE, None):  # every M is called only if a sample of them leaves something unreached
            lacking, missed = _unreached(both, rules, set(row.get("kernels", ())), sample)
            if not lacking and (not missed or (rules and rules.not_covered)):
                break
    except dgprecompile.InputError as error:
        return "refused", str(error)
    if lacking:
        return "WRONG", f"the plan lacks {', '.join(sorted(lacking))}; {' '.join(both.failures)}"
    if rules and missed:
        verdict = "not covered" if rules.not_covered else "WRONG"
        return verdict, f"the rules lack {', '.join(sorted(missed))}; they list: {'; '.join(rules.not_covered)}"
    if both.failures:
        return "stopped", " ".join(both.failures)
    return "agreed" if rules else "engine only", f"{len(both.shapes)} shapes"


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--cache-dir", type=click.Path(path_type=Path), required=True)
@click.option("--spread", "count", type=int, help="Stop once this many, as unlike as can be, have been rehearsed.")
@click.option("--line", "lines", type=int, multiple=True, help="Take only this line; repeatable.")
def main(file: Path, cache_dir: Path, count: int | None, lines: tuple[int, ...]) -> None:
    engine = choose_engine(None).name
    rows = [{**json.loads(text), "line": number} for number, text in enumerate(file.read_text().splitlines(), 1)]
    rows = [row for row in rows if row["engine"] == engine and not row.get("refuse")]
    rows = [row for row in rows if row["line"] in lines] if lines else rows
    verdicts: Counter[str] = Counter()
    gone: set[str] = set()
    rehearsed: list[Row] = []
    for row in spread(rows, count, rehearsed) if count else rows:
        started = time.monotonic()
        while True:  # many commands were written for older releases, whose flags are gone
            verdict, detail = check({**row, "argv": _without(gone, row["argv"])}, file.resolve().parent, cache_dir)
            named = re.search(r"(?:ambiguous option: (\S+)|unrecognized arguments:(.*))", detail)
            if not (new := set(re.findall(r"--[\w.-]+", named[1] or named[2]) if named else ()) - gone):
                break
            gone |= new
        verdicts[verdict] += 1
        rehearsed += [] if verdict in ("refused", "stopped") else [row]
        where = f"line {row['line']}, {Path(row['model']).name} on {row['gpu']}"
        click.echo(f"{verdict}: {where}, in {time.monotonic() - started:.0f} s: {' '.join(detail.split())}")
    click.echo(f"Left out, since this release lacks them: {' '.join(sorted(gone)) or 'no flags'}")
    click.echo(", ".join(f"{number} {verdict}" for verdict, number in verdicts.most_common()))
    if verdicts["WRONG"] or not verdicts:
        raise click.ClickException("a kernel is not reached, or no line is for this engine")


if __name__ == "__main__":
    main()
