"""Finds a function's source, and compiles the code that is traced in its place."""

import __future__

import ast
import copy
import functools
import linecache
import threading
import warnings
from types import CodeType
from typing import Any

from cutlass_fuse.frontend.bytecode import fingerprint, names_in
from cutlass_fuse.frontend.instrument import instrumented
from cutlass_fuse.frontend.locations import is_library
from cutlass_fuse.frontend.rewrite import rewrite

Definition = ast.FunctionDef | ast.Lambda

_COMPILING = threading.RLock()  # Python 3.11's `ast` fails in two threads at once.


def traceable(code: CodeType, namespace: dict[str, Any]) -> CodeType:
    """The code with hooks. Those for control flow on tensors need its source."""
    linecache.lazycache(code.co_filename, namespace)
    # Code objects compare equal across files.
    with _COMPILING:
        return _traceable(code, code.co_filename, is_library(namespace.get("__name__")))


@functools.lru_cache(maxsize=1024)
def _traceable(code: CodeType, filename: str, in_library: bool) -> CodeType:
    return instrumented(code if in_library else _rewritten(code, filename) or code)


def _rewritten(code: CodeType, filename: str) -> CodeType | None:
    linecache.checkcache(filename)
    candidates = _definitions("".join(linecache.getlines(filename))).get(code.co_firstlineno, [])
    # pytest compiles `assert` its own way, so such code cannot be compared with its source.
    from_pytest = "@pytest_ar" in names_in(code).read
    for node in candidates:
        if getattr(node, "name", "<lambda>") == code.co_name:
            node = copy.deepcopy(node)
            _mangle(node, code.co_qualname)
            if from_pytest or fingerprint(_compile(node, code)) == fingerprint(code):
                return _compile(rewrite(node), code)
    return None


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """The functions of a file, by their first line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except SyntaxError:
        return {}
    found: dict[int, list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", ()), node][0]
            found.setdefault(first.lineno, []).append(node)
    return found


def _mangle(function: Definition, qualified_name: str) -> None:
    """Spells a method's private attributes as its class does: `self.__x` is `self._Layer__x`."""
    owner = qualified_name.split(".")[-2:-1]
    for node in ast.walk(function) if owner not in ([], ["<locals>"]) else ():
        if isinstance(node, ast.Attribute) and node.attr[:2] == "__" != node.attr[-2:]:
            node.attr = f"_{owner[0].lstrip('_')}{node.attr}"


def _compile(node: Definition, original: CodeType) -> CodeType:
    """Compiles `node` within a function that binds its free variables. Nothing is run."""
    module = ast.parse(f"def enclosing({', '.join(original.co_freevars)}): pass")
    enclosing = module.body[0]
    assert isinstance(enclosing, ast.FunctionDef)
    if isinstance(node, ast.Lambda):
        enclosing.body = [ast.Expr(node)]
    else:
        is_global = node.name not in original.co_freevars
        enclosing.body = [ast.Global([node.name]), node] if is_global else [node]
    code: CodeType
    flags = original.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):  # Python has given them once already.
        code = compile(ast.fix_missing_locations(module), original.co_filename, "exec", flags, True)
    for _ in ("enclosing", "function"):  # Lambdas among the defaults come first.
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code.replace(co_qualname=original.co_qualname)
