"""Which Ms are covered. `full` is every one; `fast` thins them out above 1024, as SGLang's fast warm-up does."""

from dgprecompile.core.warmup import MAX_M, MSet

MODES = ("full", "fast")


def _octaves(below: int) -> MSet:
    """1..1024, then each whole octave that starts below `below`, in steps of 2, 4, 8, ..."""
    ms, start = MSet.span(1, 1024), 1024
    while start < below:
        # Never coarser than the grouped kernels' row alignment.
        ms |= MSet.span(start, 2 * start - 1, min(start // 512, 128))
        start *= 2
    return ms


def up_to(mode: str, top: int) -> MSet:
    top = min(top, MAX_M)
    every = MSet.span(1, top)
    return every if mode == "full" or top < 1 else (_octaves(top) & every) | MSet.of([top])


def sweep(mode: str, chunk: int, overshoot: bool) -> MSet:
    """The Ms of SGLang's start-up sweep. With `overshoot`, the fast one runs on to the end of its last octave."""
    if mode == "full":
        return MSet.span(1, 65536 if chunk < 1 else min(131072, max(16384, 2 * chunk)))
    top = 16384 if chunk < 1 else min(chunk, 32768)
    return _octaves(top) | MSet.of([top]) if overshoot else up_to(mode, max(top, 1024))
