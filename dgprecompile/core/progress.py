"""The type of the callback through which the library reports progress."""

from collections.abc import Callable

# Called with a stage ("discover" or "compile"), the work done and the work known so far, from any thread.
Progress = Callable[[str, int, int], None]
