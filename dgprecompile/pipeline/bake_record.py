"""Records in the cache how a bake ended. One that is killed has said beforehand that it did not finish."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dgprecompile.cache.files import list_folder
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS, key_for
from dgprecompile.cache.outcomes import OUTCOMES, Outcome, State
from dgprecompile.cache.writer import Writer
from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.core.secrets import hide
from dgprecompile.pipeline.options import Options
from dgprecompile.pipeline.targets import group


class BakeRecord:
    """Records a bake's outcome, as a context manager. A bake that changes nothing and ends as before writes nothing."""

    def __init__(self, cache: Cache, plans: Sequence[Plan], options: Options) -> None:
        self._cache, self._options = cache, options
        self._hoped = [self._if_all_goes_well(plan) for plan in plans]
        self._before = [kept for outcome in self._hoped for kept in cache.kept(OUTCOMES, outcome.key)]
        self._begun: list[Outcome] = []

    def __enter__(self) -> BakeRecord:
        self._begun = [outcome for outcome in self._hoped if not self._held(outcome)]
        self._fail("it did not finish")
        return self

    def begin(self) -> None:
        """Count every deployment as unfinished, even those whose kernels an earlier bake has listed."""
        self._begun = self._hoped
        self._fail("it did not finish")

    def finish(self, plans: Sequence[Plan], gaps: Sequence[Sequence[str]]) -> None:
        """Record how the bake ended. `gaps` has those of each plan."""
        ended: dict[str, Outcome] = {}
        for outcome, own in zip(map(self._if_all_goes_well, plans), gaps, strict=True):
            # Two servers may differ only in a variable or in a flag that the rules do not know.
            causes = [*(ended[outcome.key].causes if outcome.key in ended else ()), *map(hide, own)]
            state = outcome.state if not causes else "partial" if self._options.allow_partial else "failed"
            earlier = (each for each in (*self._before, *ended.values()) if each.key == outcome.key)
            alike = (each for each in (outcome, *earlier) if each.manifest == outcome.manifest)
            used = sorted({key for each in alike for key in each.rehearsals})
            ended[outcome.key] = replace(outcome, state=state, causes=list(dict.fromkeys(causes)), rehearsals=used)
        # Nobody has accepted the gaps of a bake beside a server, so it leaves an earlier failure on record.
        news = (outcome for outcome in ended.values() if not (self._options.beside and outcome.causes))
        self._write(list(filter(self._is_news, news)))

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError):  # a mistyped shape is no deployment, and no later bake would replace it
            with suppress(OSError):
                for outcome in self._begun:
                    (self._cache.folder_of(OUTCOMES) / OUTCOMES.file_name(outcome)).unlink(missing_ok=True)
            self._write(self._before if self._begun else [])
        elif isinstance(error, Exception):
            self._fail(hide(" ".join(str(error).split()))[:500])

    def _if_all_goes_well(self, plan: Plan) -> Outcome:
        manifest = next((key_for(target.stack.fingerprint, target.everything) for target in group([plan])), None)
        shard = self._options.shard
        state: State = "whole" if shard[1] == 1 else "shard"
        variables = [name for name, _ in plan.stack_variables if name.startswith(("DG_", "DJ_"))]
        rehearsals = [found.key for found in plan.rehearsals if not found.failure]
        return Outcome(plan.title, plan.engine, plan.gpu.spec, list(shard), state, [], manifest, variables, rehearsals)

    def _held(self, hoped: Outcome) -> bool:
        """Whether an earlier bake got as far as listing all that this one asks for."""
        shards = [earlier.shard for earlier in self._before if earlier.key == hoped.key]
        names = (name for root in (self._cache, *self._cache.others) for name in list_folder(root.folder_of(MANIFESTS)))
        listed = not hoped.manifest or any(name.startswith(hoped.manifest) for name in names)
        return listed and (not shards or hoped.shard in shards)

    def _is_news(self, outcome: Outcome) -> bool:
        """Whether an outcome differs from what is on record. A cache with no record is taken to be whole."""
        earlier = self._cache.files(OUTCOMES, outcome.key).values()
        return outcome not in earlier and bool(earlier or outcome.causes or outcome.rehearsals)

    def _fail(self, cause: str) -> None:
        # A server may be stopped at any time, which says nothing of the bakes that filled its cache.
        if not self._options.beside:
            self._write([replace(outcome, state="failed", causes=[cause]) for outcome in self._begun])

    def _write(self, changed: Sequence[Outcome]) -> None:
        if changed:
            with suppress(SetupError), Writer(self._cache) as writer:  # a cache that is read-only cannot be spoilt
                for outcome in changed:
                    writer.save(OUTCOMES, outcome)
