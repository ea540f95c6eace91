"""The library functions that run without hooks, and why each may.

Any other function is traced if it is written in Python, and refused if it is not.
"""

import enum
import functools
import re
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from cutlass_fuse.frontend.locations import is_library


class Role(enum.Enum):
    OP = "a part of the language"
    PURE = "its result depends on its arguments alone"
    ITERATES = "pure, and passes on the items of its arguments without looking at them"
    HOLDS = "pure, and only stores its arguments"
    READS = "reads outside state, and is repeated on each call"
    REPORTS = "has an effect that no result depends on, and runs only while tracing"
    WRAPS = "a decorator that changes no result, so that `__wrapped__` is traced in its place"
    FACTORY = "makes a torch tensor from numbers"
    TORCH = "any other op of torch's"


# Regular expressions for `module.qualname`. The first that matches counts; None lists exceptions.
_ROLES: list[tuple[Role | None, str]] = [
    (Role.OP, r"cutlass_fuse\.frontend\.(operation|functional|values|questions|expression)\..*"),
    (Role.HOLDS, r"cutlass_fuse\..*"),
    (Role.ITERATES, r"builtins\.(dict|enumerate|filter|frozenset|iter|len|list|map|next)"),
    (Role.ITERATES, r"builtins\.(reversed|set|tuple|zip|dict\.fromkeys)|_functools\.reduce"),
    (Role.ITERATES, r"_functools\.cmp_to_key"),
    (Role.ITERATES, r"itertools\..*|collections\.(OrderedDict|defaultdict|deque)"),
    (Role.HOLDS, r"builtins\.(classmethod|issubclass|object|property)"),
    (Role.HOLDS, r"builtins\.(mappingproxy|method|staticmethod|type|\w+(Error|Warning))"),
    (Role.HOLDS, r"builtins\.(\w*Exception|StopIteration)|typing\..*"),
    (Role.HOLDS, r"types\.(GenericAlias|SimpleNamespace)"),
    (Role.HOLDS, r"functools\.(partial|cache|lru_cache.*)|collections\.namedtuple|sys\.exc_info"),
    (Role.HOLDS, r"dataclasses\.(dataclass.*|field)|sys\.exception"),
    (Role.HOLDS, r"torch\.(autograd\.grad_mode\..*|_C\._set_grad_enabled)"),
    (Role.PURE, r"builtins\.(abs|ascii|bin|bool|bytearray|bytes|chr|complex|divmod|float|format)"),
    (Role.PURE, r"builtins\.(hash|hex|int|max|min|oct|ord|pow|range|repr|round|slice|sorted|str)"),
    (Role.PURE, r"builtins\.(sum|(bytes|float|int|str)\.\w+)|sys\.intern"),
    (Role.PURE, r"(posix|nt)\.(fspath|_path_normpath|_path_splitroot\w*)"),
    (Role.PURE, r"(cmath|fractions|math|ml_dtypes|re|statistics|_struct|textwrap)\..*"),
    (Role.PURE, r"_?operator\.\w+|_bisect\.bisect\w*|heapq\.n\w+|json\.(dumps|loads)"),
    (Role.PURE, r"ast\.literal_eval|zlib\.(adler|crc)32"),
    (Role.PURE, r"datetime\.(date|datetime|timedelta)|pathlib(\._local)?\.\w*Path"),
    (None, r"(numpy|cupy|jax)\.(\w+\.)*(random|testing|ctypeslib)\..*"),
    (None, r"(numpy|cupy|jax)\.(\w+\.)*(load|save|genfrom|fromfile|fromregex|set_|seterr|get)\w*"),
    (None, r"numpy\.(datetime64|memmap)"),
    (Role.PURE, r"(numpy|cupy|jax\.numpy|jax\._src\.numpy)\..*"),
    (Role.PURE, r"scipy\.(fft|linalg|signal|special)\..*"),
    (Role.PURE, r"torch\.(Size|can_cast|device|promote_types|functional\.broadcast_shapes)"),
    (Role.PURE, r"torch\._(assert|check\w*)"),
    (
        Role.READS,
        r"os\.(getenv|_Environ\.__getitem__)|(posix|nt)\.(cpu_count|getcwd|getpid)|sys\.get\w*(limit|encoding)",
    ),
    (Role.READS, r"functools\.singledispatch\.<locals>\.dispatch|_abc\._abc_subclasscheck"),
    (Role.READS, r"logging\.(getLogger|Logger\.(getEffectiveLevel|isEnabledFor))"),
    (Role.READS, r"builtins\.(dir|__import__)|importlib\.(import_module|util\.find_spec)"),
    (Role.READS, r"inspect\.(getattr_static|signature)"),
    (Role.WRAPS, r"(dataclasses\._|reprlib\.)recursive_repr\.<locals>\..*"),
    (Role.WRAPS, r"torch\.(_dynamo\.eval_frame|_compile)\..*\.(_fn|compile_wrapper|inner)"),
    (None, r"torch\.(nn|optim|utils)\..*"),
    (Role.READS, r"torch(\.[a-z_]\w*|\._C)*\._?((is|are|get)_\w+|device_count|current_device)"),
    (Role.REPORTS, r"builtins\.print|pprint\.pp\w*|_?(py_)?warnings\.(warn|\w*filter\w*|catch_.*)"),
    (Role.REPORTS, r"logging\.(\w+\.)?(critical|debug|error|exception|info|log|warn|warning)"),
    (Role.REPORTS, r"_io\.\w+\.(flush|write)|_thread\.\w*[lL]ock\.(__e\w+|acquire|release)"),
    (Role.REPORTS, r"torch\.(_C\._log_api_usage_once|autograd\.profiler\.record_function.*)"),
    (Role.REPORTS, r"torch\.cuda\.nvtx\.(range_push|range_pop|mark)"),
    (Role.REPORTS, r"torch\._dynamo\.mutation_guard\.GenerationTracker\.tag"),  # on each new layer
    (Role.FACTORY, r"torch\.(\w+_window|\w+Tensor|Tensor|asarray|from_numpy|l\w\wspace|range)"),
    (Role.FACTORY, r"torch\.(tri[lu]_indices|_C\._fft\.fft_r?fftfreq|signal\.windows\..*)"),
    (Role.TORCH, r"torch\.((_C\._\w+\.)?[a-z_]\w*|_C\.TensorBase\.\w+)"),
]


def name_of(function: Any) -> str:
    """`module.qualname`, by where the code is: `functools.wraps` may have given it another."""
    if isinstance(function, FunctionType):
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    if isinstance(function, BuiltinFunctionType) and function.__module__:
        return f"{function.__module__}.{function.__name__}"
    kind = type(function)
    if not isinstance(function, type) and not is_library(kind.__module__):
        return f"{kind.__module__}.{kind.__qualname__}"
    holder = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if isinstance(holder, type):
        return f"{holder.__module__}.{holder.__qualname__}.{function.__name__}"
    named = function if hasattr(function, "__qualname__") else kind
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


def role_of(function: Any) -> Role | None:
    if isinstance(function, np.ufunc):  # One from `np.frompyfunc` takes only objects.
        return None if all("O" in types for types in function.types) else Role.PURE
    if isinstance(function, FunctionType):
        if not is_library(function.__globals__.get("__name__")):
            return None
        if "handle_torch_function" in function.__code__.co_names:
            return _role_named(name_of(function)) or Role.TORCH
        role = _role_named(name_of(function))
        return None if role is Role.TORCH else role
    name = name_of(function)
    return _role_named(name) if is_library(name.rpartition(".")[0]) else None


@functools.lru_cache(maxsize=4096)
def _role_named(name: str) -> Role | None:
    return next((role for role, pattern in _ROLES if re.fullmatch(pattern, name)), None)
