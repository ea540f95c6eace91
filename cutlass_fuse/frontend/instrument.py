"""Sends each instruction that can run code or read an object through `hooks`.

This works on bytecode, so it needs no source, and it misses no syntax: `with`, `match`, unpacking
and f-strings all come down to the instructions below. The rest only move references about.
"""

import dis
import functools
import operator
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import hooks
from cutlass_fuse.frontend.assembler import Op, assemble

_VERSION = sys.version_info[:2]
_NEWEST = (3, 15)
_EXTRA_STACK = 3

_ARITHMETIC = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow",
    "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
}  # fmt: skip
_OPERATORS = (
    _ARITHMETIC
    | {f"{symbol}=": f"i{name}" for symbol, name in _ARITHMETIC.items()}
    | {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge", "[]": "getitem"}
)
# These call special methods of the top of the stack, and are given its proxy.
_IMPLICIT = (
    "BEFORE_WITH", "DICT_MERGE", "DICT_UPDATE", "GET_YIELD_FROM_ITER", "LIST_EXTEND",
    "LOAD_SPECIAL", "UNARY_INVERT", "UNARY_NEGATIVE", "UNARY_POSITIVE", "UNPACK_EX",
    "UNPACK_SEQUENCE",
)  # fmt: skip
# These hash the item at this depth of the stack.
_INSERTS = {"SET_ADD": 1, "MAP_ADD": 2}
_BUILDS = ("BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP")


def instrumented(code: CodeType) -> CodeType:
    if _VERSION > _NEWEST:
        raise FusionError(
            "cannot trace the bytecode of Python {}.{}".format(*_VERSION),
            hint="use Python {}.{} or an earlier one".format(*_NEWEST),
        )
    return _Instrumenter(code).finish()


class _Instrumenter:
    """A call takes a callable and a NULL, or else a function and its first argument. Each NULL
    becomes `hooks.call`, so that `f(x)` runs as `hooks.call(f, x)`."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._constants = [
            instrumented(each) if isinstance(each, CodeType) else each for each in code.co_consts
        ]

    def finish(self) -> CodeType:
        old = list(dis.get_instructions(self._code))
        new = list(map(self._replace, old, [*old[1:], old[-1]]))
        return assemble(
            self._code,
            list(zip(old, new, strict=True)),
            co_consts=tuple(self._constants),
            co_stacksize=self._code.co_stacksize + _EXTRA_STACK,
        )

    def _load(self, value: object) -> Op:
        self._constants.append(value)
        return "LOAD_CONST", len(self._constants) - 1

    def _apply(self, hook: Callable[..., Any], count: int, *first: object) -> list[Op]:
        """Replaces the top `count` items of the stack with `hook(*first, *items)`."""
        load = self._load(functools.partial(hook, *first) if first else hook)
        sink = [("SWAP", depth) for depth in range(count + 1, 1, -1)]
        calls = ("PRECALL", "CALL") if _VERSION == (3, 11) else ("CALL",)
        return [load, *sink, *((name, count - 1) for name in calls)]

    def _wrap(self, hook: Callable[..., Any], depth: int = 1) -> list[Op]:
        """Replaces one item of the stack with `hook(item)`."""
        swap = [("SWAP", depth)] if depth > 1 else []
        return [*swap, *self._apply(hook, 1), *swap]

    def _as_callee(self, is_called: object = True) -> list[Op]:
        return [self._load(hooks.call), ("SWAP", 2)] if is_called else []

    def _replace(self, old: dis.Instruction, following: dis.Instruction) -> list[Op]:
        name, argument = old.opname, old.arg or 0
        same, drop = (name, argument), ("POP_TOP", 0)
        match name:
            case "EXTENDED_ARG":
                return []

            case "PUSH_NULL" if following.opname == "CALL_FUNCTION_EX":  # 3.14's "no keywords"
                return [("BUILD_MAP", 0)]
            case "PUSH_NULL":  # From 3.13 it comes after the callable.
                return self._as_callee() if _VERSION >= (3, 13) else [self._load(hooks.call)]
            case "LOAD_GLOBAL" if argument & 1 and following.opname == "CALL_FUNCTION_EX":
                return [(name, argument & ~1), ("BUILD_MAP", 0)]  # It has absorbed that NULL.
            case "LOAD_GLOBAL":
                return [(name, argument & ~1), *self._as_callee(argument & 1)]
            case "PRECALL" if argument == 0:
                return []
            case "CALL" if argument == 0:  # A decorator is called this way, with no NULL.
                return self._apply(hooks.call, 2)
            case "CALL_FUNCTION_EX":
                return self._apply(hooks.call_unpacked, 4 if argument or _VERSION >= (3, 14) else 3)
            case "LOAD_COMMON_CONSTANT" if following.opname == "IS_OP":
                # From 3.14, finding the builtin here runs `any(... for ...)` without a call.
                is_builtin = callable(vars(dis)["_common_constants"][argument])
                return [self._load(None) if is_builtin else same]

            case "LOAD_ATTR" | "LOAD_METHOD":
                is_called = name == "LOAD_METHOD" or (_VERSION >= (3, 12) and argument & 1)
                return self._apply(hooks.load_attribute, 1, old.argval) + self._as_callee(is_called)
            case "LOAD_SUPER_ATTR":
                load = self._apply(hooks.call, 3) + self._apply(hooks.load_attribute, 1, old.argval)
                return load + self._as_callee(argument & 1)
            case "STORE_ATTR":
                return [*self._apply(hooks.store_attribute, 2, old.argval), drop]
            case "DELETE_ATTR":
                return [*self._apply(hooks.delete_attribute, 1, old.argval), drop]
            case "IMPORT_NAME":
                return self._apply(hooks.import_module, 2, old.argval)
            case "IMPORT_FROM":
                return [("COPY", 1), *self._apply(hooks.import_from, 1, old.argval)]

            case "BINARY_OP" | "COMPARE_OP":
                symbol = old.argrepr.removeprefix("bool(").removesuffix(")")
                function = getattr(operator, f"__{_OPERATORS[symbol]}__")
                truth = self._wrap(hooks.truth) if symbol != old.argrepr else []
                return self._apply(hooks.operate, 2, function) + truth
            case "IS_OP" | "CONTAINS_OP":
                hook = hooks.identical if name == "IS_OP" else hooks.is_in
                return self._apply(hook, 2) + ([("UNARY_NOT", 0)] if argument else [])
            case "BINARY_SUBSCR" | "BINARY_SLICE":
                key = [("BUILD_SLICE", 2)] if name == "BINARY_SLICE" else []
                return key + self._apply(hooks.operate, 2, operator.getitem)
            case "STORE_SUBSCR" | "STORE_SLICE":
                key = [("BUILD_SLICE", 2)] if name == "STORE_SLICE" else []
                return [*key, *self._apply(hooks.store_item, 3), drop]
            case "DELETE_SUBSCR":
                return [*self._apply(hooks.operate, 2, operator.delitem), drop]

            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                jump = f"POP_JUMP_FORWARD_{name.removeprefix('JUMP_').removesuffix('_OR_POP')}"
                return [("COPY", 1), *self._wrap(hooks.truth), (jump, 0), drop]
            case _ if name in ("TO_BOOL", "UNARY_NOT") or name.endswith(("IF_TRUE", "IF_FALSE")):
                return [*self._wrap(hooks.truth), same]
            case _ if name in _IMPLICIT or old.argrepr == "INTRINSIC_UNARY_POSITIVE":
                return [*self._wrap(hooks.proxied), same]
            case "GET_ITER":  # From 3.15 an index lies on top of the iterator.
                depth = 2 if _VERSION >= (3, 15) else 1
                return [*self._wrap(hooks.proxied), same, *self._wrap(hooks.made, depth)]
            case "FORMAT_VALUE" | "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC" | "CONVERT_VALUE":
                has_spec = name == "FORMAT_WITH_SPEC" or (name == "FORMAT_VALUE" and argument & 4)
                return [*self._wrap(hooks.proxied_within, 2 if has_spec else 1), same]
            case "MATCH_CLASS":
                return [*self._wrap(hooks.match_instance, 3), same]
            case "MATCH_MAPPING" | "MATCH_SEQUENCE":
                return [*self._wrap(hooks.match_container), same]
            case "SET_UPDATE":
                return [*self._apply(hooks.call, 1, set), same]
            case _ if name in _INSERTS:
                return [*self._wrap(hooks.as_key, _INSERTS[name]), same]
            case _ if name in _BUILDS:
                return [same, *self._wrap(hooks.made)]
            case "RAISE_VARARGS" if argument:
                return [*self._wrap(hooks.raised, argument), same]
            case "PUSH_EXC_INFO":
                return [same, *self._wrap(hooks.caught)]
        return [same]
