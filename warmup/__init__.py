"""DeepGEMM's kernel kinds as data, and the executors that call them.

Importing this package imports neither torch nor DeepGEMM. Its modules import each other by relative
name only, so that it still loads when a user's own `warmup.py` has taken the name.
"""

from .adapter import DeepGemm, import_deep_gemm
from .calls import Dtype, Form, Operand, Target
from .executor import Executor
from .kinds import KINDS, REVISION, load_bytes, memory_bytes, recorded, shape_problem, under_its_kind
from .memory import MirrorUnavailableError, zeros
from .mset import MAX_M, MSet
from .reference import relative_error
from .shapes import Shape

# The rest is for dgprecompile alone.
__all__ = ["MSet", "Shape", "memory_bytes"]
