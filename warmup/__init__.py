"""DeepGEMM's kernel kinds as data, and the executors that call them.

Importing this package imports neither torch nor DeepGEMM. Its modules import each other by relative
name only, so that it still loads when a user's own `warmup.py` has taken the name.
"""

from .adapter import DeepGemm as DeepGemm
from .adapter import import_deep_gemm as import_deep_gemm
from .calls import Dtype as Dtype
from .calls import Form as Form
from .calls import Operand as Operand
from .calls import Target as Target
from .executor import Executor as Executor
from .kinds import KINDS as KINDS
from .kinds import REVISION as REVISION
from .kinds import load_bytes as load_bytes
from .kinds import memory_bytes
from .kinds import recorded as recorded
from .kinds import shape_problem as shape_problem
from .memory import MirrorUnavailableError as MirrorUnavailableError
from .memory import zeros as zeros
from .mset import MAX_M as MAX_M
from .mset import MSet
from .reference import relative_error as relative_error
from .shapes import Shape

__all__ = ["MSet", "Shape", "memory_bytes"]
