"""What this package raises."""


class SymmGuardError(RuntimeError):
    """The base of every expected failure."""


class CaptureError(SymmGuardError):
    """A CUDA graph is being captured, and would record the work rather than run it."""


class PeerError(SymmGuardError):
    """Another rank failed, died, or did not come in time."""
