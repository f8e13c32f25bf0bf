"""How the library tells a caller how far it is."""

from collections.abc import Callable

# Called with a stage ("discover" or "compile"), the work done and the work known so far, from any thread.
Progress = Callable[[str, int, int], None]
