"""Finds the GPUs that a pod may get, from its node selector and its node affinity."""

import re
from typing import NamedTuple

from dgprecompile.core import gpus
from dgprecompile.planning.fleet.entry import Placement, Table, list_at, table_at, tables_at, text_at, text_of

# Labels that choose a kind of GPU, and values of theirs that only say that there is one.
_CHOOSES = r"gpu|accelerator|(instance|machine)-(type|family)|sku-name"
_SAYS_NOTHING = r"|true|false|yes|no|on|off|present|enabled|nvidia|(nvidia-)?gpus?"
_ABOUT_OTHER_THINGS = r"count|driver|sharing|shared|replicas|deploy|clique|present|workload|pool|group|manufacturer"
_OTHER_MAKERS = r"amd\.com/gpu|google\.com/tpu|aws\.amazon\.com/neuron|habana\.ai/|gpu\.intel\.com/"
_SLICED = r"gpu-partition-size|mig\.config"
# A name that an operator gave, such as a node pool's, may still show that the default GPU is wrong.
_HINT = r"(?<![a-z0-9])(g?[hb][1-38]00|h20|rtx|a[18]00|a10g|l40s?)(?![a-z0-9])"


class _Requirement(NamedTuple):
    key: str
    operator: str
    values: list[str]

    def __str__(self) -> str:
        return f"{self.key} {self.operator} ({', '.join(self.values)})"[:200]


def gpu_count(node: Table) -> int:
    """The GPUs that a container or a Dynamo service asks for. A claim counts as one, as its devices are elsewhere."""
    counts = [value for name, value in _resources(node) if re.search(r"gpu$|/mig-|gpu\.shared$", name)]
    numbers = [int(value) if re.fullmatch(r"[0-9]{1,9}", value) else 1 for value in counts]
    return max(numbers, default=min(1, len(list_at(table_at(node, "resources"), "claims"))))


def _resources(node: Table) -> list[tuple[str, str]]:
    tables = (table_at(node, "resources", key) for key in ("limits", "requests"))
    pairs = (pair for table in tables for pair in table.items() if isinstance(pair[1], str | int | float))
    return [(str(name), str(value)) for name, value in pairs]


def other_accelerator(container: Table) -> str | None:
    asked = (name for name, value in _resources(container) if value != "0")
    return next((name for name in asked if re.match(_OTHER_MAKERS, name)), None)


def placement(pod: Table, container: Table) -> Placement:
    """The GPUs that a pod may get. A node has to match the selector, and any one of the required terms."""
    if slices := [name for name, value in _resources(container) if "/mig-" in name and value != "0"]:
        return Placement(unknown=f"the MIG slice {slices[0]}")
    labels = table_at(pod, "nodeSelector").items()
    selector = [_Requirement(str(key), "In", [text_of(value, "nodeSelector")]) for key, value in labels]
    affinity = table_at(pod, "affinity", "nodeAffinity")
    terms = tables_at(table_at(affinity, "requiredDuringSchedulingIgnoredDuringExecution"), "nodeSelectorTerms")
    terms = [term for term in terms if term.get("matchExpressions") or term.get("matchFields")]  # or it matches none
    selector = list(filter(_is_about_gpus, selector))[:64]
    choices = [_allowed([*selector, *_requirements(term)]) for term in terms or [{}]]
    if any(choice.others for choice in choices):
        preferred = tables_at(affinity, "preferredDuringSchedulingIgnoredDuringExecution")
        choices += [_allowed(_requirements(table_at(term, "preference"))) for term in preferred]
    return Placement(
        tuple(dict.fromkeys(gpu for choice in choices for gpu in choice.gpus)),
        any(choice.others for choice in choices),
        next((choice.unknown for choice in choices if choice.unknown), ""),
    )


def _requirements(term: Table) -> list[_Requirement]:
    every = (
        _Requirement(
            text_at(each, "key"), text_at(each, "operator"), [text_of(v, "values") for v in list_at(each, "values")]
        )
        for each in tables_at(term, "matchExpressions")
    )
    return list(filter(_is_about_gpus, every))


def _is_about_gpus(requirement: _Requirement) -> bool:
    key, values = requirement.key.lower(), [value.lower() for value in requirement.values]
    if requirement.operator == "Exists" and re.search(_HINT, key):
        return True
    if requirement.operator == "In" and re.search(_HINT, " ".join([key, *values])):
        return True
    chooses = re.search(f"{_CHOOSES}|{_SLICED}", key) and not re.search(_ABOUT_OTHER_THINGS, key)
    return bool(chooses) and not all(re.fullmatch(f"{_SAYS_NOTHING}|all-disabled", value) for value in values)


def _narrowed(requirements: list[_Requirement]) -> list[_Requirement]:
    """One `In` for each label that has any, with the values that all the requirements on that label allow."""
    excluded = {(each.key, value) for each in requirements if each.operator == "NotIn" for value in each.values}
    allowed: dict[str, list[str]] = {}
    for key, operator, values in requirements:
        if operator == "In":
            own = set(values)
            left = [value for value in allowed.get(key, values) if value in own and (key, value) not in excluded]
            allowed[key] = left or values
    return [_Requirement(key, "In", values) for key, values in allowed.items()]


def _allowed(requirements: list[_Requirement]) -> Placement:
    """The GPUs that meet all the requirements. One that names only known GPUs settles what the others leave open."""
    exact: list[list[gpus.Gpu]] = []
    partly: list[gpus.Gpu] = []
    for each in _narrowed(requirements):
        named = list(map(gpus.of_label, each.values))
        if re.search(_SLICED, each.key) or ("-mig-" in str(each.values).lower() and not any(named)):
            return Placement(unknown=f"a MIG slice, with {each}")
        if named and all(named) and re.search(_CHOOSES, each.key.lower()):
            exact.append(list(dict.fromkeys(filter(None, named))))
        elif re.search(_CHOOSES, each.key.lower()):
            partly += filter(None, named)
    if not exact:
        return Placement(tuple(partly), unknown=f"nodes with {requirements[0]}" if requirements else "")
    every = list(dict.fromkeys(gpu for each in exact for gpu in each))
    # One label may say `h100` of a node whose other label says which edition it is.
    shared = set.intersection(*({gpu.name.partition("-")[0] for gpu in each} for each in exact))
    common = [gpu for gpu in every if gpu.name.partition("-")[0] in shared]
    return Placement(tuple(common or every), others=False)
