"""The library's exceptions. Each message says what was found, what was expected and what to do."""

from typing import Any

from dgprecompile.core.secrets import hide


class DgprecompileError(Exception):
    """The base of every expected failure."""

    exit_status = 1

    def __init__(self, *args: Any) -> None:
        # Hide secrets: a message may quote a URL with a password, or flags that were not split.
        super().__init__(*(hide(each) if isinstance(each, str) else each for each in args))


class BakeError(DgprecompileError):
    """The work failed, or the cache is incomplete."""


class IncompleteError(BakeError):
    """The bake did all that it could, and the cache is still incomplete. `result` is its BakeResult."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class InputError(DgprecompileError):
    """A model, flag, shape or file is wrong."""

    exit_status = 2


class SetupError(DgprecompileError):
    """This machine cannot do the work."""

    exit_status = 3
