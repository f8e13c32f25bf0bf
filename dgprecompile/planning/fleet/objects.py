"""The Kubernetes objects of all the files, by kind and name."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.text_files import count_values
from dgprecompile.planning.fleet.entry import Budget, Table, list_at, located, table_at, text_at


class Object(NamedTuple):
    path: Path
    place: str  # in its file
    group: str
    kind: str
    namespace: str
    name: str
    body: Table

    @property
    def title(self) -> str:
        """Its namespace, kind and name, or an empty string if it has no name."""
        return "/".join(filter(None, [self.namespace, self.kind, self.name])) if self.name else ""

    @property
    def spec(self) -> Table:
        return table_at(self.body, "spec")


class Pod(NamedTuple):
    """A pod as an operator would make it."""

    place: tuple[str, ...]  # within its object
    spec: Table
    defaults: dict[str, str] | None = None  # variables that its containers' own replace
    injected: dict[str, str] | None = None  # variables that replace its containers' own
    model_uri: str = ""  # of what is fetched to /mnt/models
    has_leader: bool = False  # it is a worker, in a group whose leader has a template of its own
    evaluated: bool = False  # its words are joined, and a shell reads them
    unknown: tuple[str, ...] = ()
    unknown_gpu: str = ""
    skipped: str = ""
    unreadable: str = ""


def objects_in(document: Any, path: Path, place: str) -> Iterator[Object]:
    """The objects in a document. `kubectl get` prints several as one List."""
    if isinstance(document, list):
        for item in document:
            yield from objects_in(item, path, place)
    elif isinstance(document, dict) and document:
        with located(path, place):
            kind, metadata = text_at(document, "kind"), table_at(document, "metadata")
            group = text_at(document, "apiVersion").rpartition("/")[0]
            items = list_at(document, "items") if kind.endswith("List") and "items" in document else None
            found = Object(
                path, place, group, kind, text_at(metadata, "namespace"), text_at(metadata, "name"), document
            )
        yield from [found] if items is None else objects_in(items, path, place)


class Objects:
    def __init__(self, every: list[Object]) -> None:
        self.budget = Budget()
        self._by_kind: dict[str, list[Object]] = {}
        self._by_name: dict[tuple[str, str], list[Object]] = {}
        for each in every:
            kind = each.kind.removeprefix("Cluster")
            self._by_kind.setdefault(kind, []).append(each)
            self._by_name.setdefault((kind, each.name), []).append(each)

    def of_kind(self, kind: str, group: str) -> list[Object]:
        self.budget.spend(len(self._by_kind.get(kind, ())))
        return [each for each in self._by_kind.get(kind, ()) if each.group == group]

    def used(self, found: Object) -> Table:
        """The `spec` of an object that is about to be merged into another."""
        self.spend_on(found.spec)
        return found.spec

    def spend_on(self, value: Any) -> None:
        self.budget.spend(count_values(value) or 0)

    def find(self, kind: str, name: str, user: Object) -> Object | None:
        """The object that `user` refers to. One with no namespace is in whichever it is applied to."""
        named = self._by_name.get((kind, name), [])
        self.budget.spend(len(named))
        fitting = [each for each in named if each.namespace == user.namespace]
        fitting = fitting or [each for each in named if not (each.namespace and user.namespace)]
        fitting = [each for each in fitting if each.path == user.path] or fitting
        # As with `kubectl apply`, the last one stands.
        return fitting[-1] if len({each.namespace for each in fitting}) == 1 else None
