"""Prints a plan as text."""

from dgprecompile.cli import output
from dgprecompile.core.plan import Plan

ASSUMED = "For H100/H200, since no GPU was found or named"


def joined(plans: list[Plan], field: str) -> list[str]:
    return list(dict.fromkeys(line for plan in plans for line in getattr(plan, field)))


def harmless_flags(plans: list[Plan]) -> list[str]:
    """The ignored flags that change no kernel. A rehearsed plan has none, since its engine was given them."""
    unchecked, by_rules = joined(plans, "unchecked"), [plan for plan in plans if not (plan.rehearsals or plan.all_jits)]
    return [flag for flag in joined(by_rules, "ignored_flags") if flag not in unchecked]


def show(plan: Plan, budget: int | None) -> None:
    spec = "" if plan.gpu.name == plan.gpu.spec else f" ({plan.gpu.spec})"
    assumed = f". {ASSUMED}" * plan.gpu_assumed
    output.say(f"{plan.title}, on {plan.gpu.name}{spec}{assumed}\n")
    rows = [["layer", "kind", "N", "K", "groups", "M range", "warmup memory", "at launch", ""]]
    for planned, shape in zip(plan.shapes, plan.to_json(budget)["shapes"], strict=True):
        notes = [planned.shape.options]
        if shape["m_count"] != shape["max_m"]:
            notes.append(f"{shape['m_count']} Ms")
        if budget is not None and shape["loadable_max_m"] < shape["max_m"]:
            notes.append(f"over budget from M = {shape['loadable_max_m'] + 1}")
        weightless = shape["kind"] == "recorded" and shape["k"] == 1
        rows.append(
            [
                ", ".join(layer.removeprefix("self_attn.") for layer in planned.layers),
                shape["kind"],
                *("" if weightless else str(shape[key]) for key in ("n", "k", "groups")),
                "as seen" if weightless and shape["max_m"] == 1 else f"{shape['min_m']}..{shape['max_m']}",
                *(output.size(shape[key]) for key in ("memory_bytes", "load_bytes")),
                ", ".join(note for note in notes if note),
            ]
        )
    if plan.shapes:
        output.table(rows, right=range(2, 8))
    else:
        output.say("No DeepGEMM calls.")
    output.say()
    if plan.rehearsals:
        output.say(f"Source: {'the rules and ' if 'rules' in plan.source else ''}a rehearsal of the engine.")
        output.bullets("Also baked, for functions of no kind", plan.only_engine)
    if not plan.not_covered:
        output.say("Not covered: nothing known." if plan.unchecked else "Not covered: nothing.")
    output.bullets("Not covered", plan.not_covered)
    output.bullets("Not run by DeepGEMM", plan.not_deep_gemm)
    if plan.ignored_flags:
        title = "Flags that the rules ignore" if plan.rehearsals else "Ignored flags"
        output.say(f"{title}: {' '.join(plan.ignored_flags)}")
    output.bullets("Unchecked", plan.doubts)
    if plan.inputs and plan.inputs.wanted and not plan.rehearsals:
        output.say(f"`bake` will ask {plan.inputs.engine.title} about these gaps, where it is installed.")
    output.say()
