"""Asks the installed engine about the gaps that the rules leave in a plan."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dgprecompile.core.errors import InputError, SetupError
from dgprecompile.core.plan import Plan
from dgprecompile.host.library import package_folder


def _can_ask(plan: Plan) -> bool:
    return bool(plan.question and package_folder(plan.engine))


def settled(plans: Sequence[Plan], **options: Any) -> list[Plan]:
    """The plans, once the engine has closed what gaps it can. `options` are those of `ask_engine`."""
    return [_settle(plan, options) if _can_ask(plan) else plan for plan in plans]


def _settle(plan: Plan, options: dict[str, Any]) -> Plan:
    """The rules' plan stands by itself, so whatever goes wrong is only one more gap."""
    from dgprecompile.pipeline.rehearsing import ask_engine

    try:
        answers = ask_engine(plan.question, **options)
    except (InputError, SetupError) as error:
        return replace(plan, unchecked=(*plan.unchecked, f"the engine could not be asked: {error}"), question=None)
    answered: Plan = plan.question.answered(plan, answers) if answers else plan
    return answered


def keys_of_questions(plans: Sequence[Plan]) -> list[str]:
    """The keys of the rehearsals that a bake of these plans would use."""
    keys = []
    for plan in filter(_can_ask, plans):
        from dgprecompile.pipeline.rehearsing import request_for

        with suppress(InputError):  # the bake will say so
            keys.append(request_for(plan.question).key)
    return sorted(keys)
