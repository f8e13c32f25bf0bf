"""Records in the cache how a bake ended. One that is killed has said beforehand that it did not finish."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dgprecompile.cache import outcomes
from dgprecompile.cache.manifests import key_for
from dgprecompile.cache.outcomes import Outcome
from dgprecompile.cache.store import Cache
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.core.secrets import hide
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.targets import group


class BakeRecord:
    """A context manager. A bake that changes nothing, and ends as the last one did, writes nothing."""

    def __init__(self, cache: Cache, plans: Sequence[Plan], options: Options) -> None:
        self._cache, self._allow_partial = cache, options.allow_partial
        self._hoped = [_if_all_goes_well(plan, options.shard) for plan in plans]
        self._before = [kept for outcome in self._hoped for kept in outcomes.kept(cache, outcome.key)]
        self._new = [outcome for outcome in self._hoped if not self._held(outcome)]

    def begin(self, even_if_held: bool = False) -> None:
        self._fail([o for o in self._hoped if o.manifest] if even_if_held else self._new, "it did not finish")

    def finish(self, gaps: Sequence[Sequence[str]]) -> None:
        """`gaps` has those of each plan."""
        ended: dict[str, Outcome] = {}
        for outcome, own in zip(self._hoped, gaps, strict=True):
            # Two servers may differ only in a variable or in a flag that the rules do not know.
            causes = [*(ended[outcome.key].causes if outcome.key in ended else ()), *map(hide, own)]
            state = outcome.state if not causes else "partial" if self._allow_partial else "failed"
            ended[outcome.key] = replace(outcome, state=state, causes=list(dict.fromkeys(causes)))
        self._write([outcome for outcome in ended.values() if self._is_news(outcome)])

    def __enter__(self) -> BakeRecord:
        self.begin()
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError):  # a mistyped shape is no deployment, and no later bake would replace it
            with suppress(OSError):
                for outcome in self._new:
                    (self._cache.outcomes_folder / outcome.file_name).unlink(missing_ok=True)
            self._write(self._before if self._new else [])
        elif isinstance(error, Exception):
            self._fail(self._new, hide(" ".join(str(error).split()))[:500])

    def _held(self, hoped: Outcome) -> bool:
        """Whether an earlier bake got as far as listing all that this one asks for."""
        shards = [earlier.shard for earlier in self._before if earlier.key == hoped.key]
        roots = self._cache, *self._cache.others
        return (
            (not shards or hoped.shard in shards)
            and (not hoped.manifest or any((root.manifests_folder / hoped.manifest).exists() for root in roots))
            and (not hoped.inventory or (self._cache.inventories_folder / f"{hoped.inventory}.json").exists())
        )

    def _is_news(self, outcome: Outcome) -> bool:
        """A cache with no record is taken to be whole."""
        earlier = outcomes.files(self._cache, outcome.key).values()
        return outcome not in earlier and bool(earlier or outcome.causes)

    def _fail(self, unfinished: Sequence[Outcome], cause: str) -> None:
        self._write([replace(outcome, state="failed", causes=[cause]) for outcome in unfinished])

    def _write(self, changed: Sequence[Outcome]) -> None:
        if changed:
            from dgprecompile.cache.writer import Writer

            with suppress(SetupError), Writer(self._cache) as writer:  # a cache that is read-only cannot be spoilt
                for outcome in changed:
                    writer.record(outcome)


def _if_all_goes_well(plan: Plan, shard: tuple[int, int]) -> Outcome:
    manifests = (key_for(target.stack.fingerprint, target.everything) + ".json" for target in group([plan]))
    keys = (rehearsal.others.key for rehearsal in plan.rehearsals if rehearsal.others and shard[0] == 1)
    state: outcomes.State = "whole" if shard[1] == 1 else "shard"
    variables = [name for name, _ in plan.stack_variables if name.startswith(("DG_", "DJ_"))]
    listed = next(manifests, None), next(keys, None)
    return Outcome(plan.deployment, plan.gpu.spec, list(shard), state, [], *listed, variables)
