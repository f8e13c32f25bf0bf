"""Wraps a JIT's functions, so that a fault in a hook costs one line in the log and never the server's call."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from types import ModuleType
from typing import Any

from dgprecompile.core.stubs import replace
from dgprecompile.monitor import journal


@contextmanager
def forgiven(target: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:300]
        journal.send("say", text=f"what {target} compiles or tunes may not be seen or kept ({cause})")


def _replace_everywhere(target: str, make: Callable[[Any], Any]) -> None:
    """The engine may have imported the JIT before the plugin, and modules may have taken copies of a function."""
    home, _, name = target.partition(":")
    original = vars(importlib.import_module(home)).get(name)
    replace(target, make)
    for module in list(sys.modules.values()) if original else ():
        if type(module) is ModuleType and vars(module).get(name) is original:
            setattr(module, name, vars(sys.modules[home])[name])


def around(target: str, context_for: Callable[..., AbstractContextManager[Any]]) -> None:
    """Run `module:function` inside the context that `context_for` makes of its arguments."""

    def make(original: Any) -> Any:
        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            context: AbstractContextManager[Any] = nullcontext()
            with forgiven(target):
                context = context_for(*args, **kwargs)
            with context:
                return original(*args, **kwargs)

        return hooked

    _replace_everywhere(target, make)


def after(target: str, action: Callable[..., Any]) -> None:
    """Call `action` with the result and the arguments of `module:function`. What it returns replaces a None."""

    def make(original: Any) -> Any:
        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with forgiven(target):
                if (found := action(result, *args, **kwargs)) is not None and result is None:
                    return found
            return result

        return hooked

    _replace_everywhere(target, make)
