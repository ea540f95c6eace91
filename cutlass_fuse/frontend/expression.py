"""Reads an expression such as "gelu(x @ w.T + b)" as a function of the epilogue language.

Python parses the text and never runs it. Each node becomes a closure here, and those can reach only
the given names, numbers, strings, dtypes and the language's ops.
"""

import ast
import difflib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import library as library
from cutlass_fuse.frontend.branches import choose
from cutlass_fuse.frontend.eager import in_torch_terms, is_torch_tensor
from cutlass_fuse.frontend.numbers import derive, example_of, is_number
from cutlass_fuse.frontend.registry import FUNCTIONS, METHODS
from cutlass_fuse.frontend.values import Traced

MAX_LENGTH = 10_000  # characters
MAX_DEPTH = 100  # levels of nesting

Term = Callable[[dict[str, Any]], Any]

_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Not: lambda x: x == 0,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi} | {
    name: dtype for dtype in DType for name in (dtype.name, dtype.long_name)
}
_MODULES = ("cf", "torch", "F")
_ATTRIBUTES = ("T", "mT", "shape", "ndim", "dtype", "values", "indices")


def parse_expression(text: str, names: Sequence[str]) -> Callable[..., Any]:
    """A function of the arguments `names`, for `cf.fuse` or for real tensors.

    Assignments may come before the expression: "g, u = (x @ w.T).chunk(2, -1); silu(g) * u".
    """
    if len(text) > MAX_LENGTH:
        raise FusionError(f"the expression is longer than {MAX_LENGTH} characters")
    try:
        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names
        ]
        signature = inspect.Signature(parameters)
    except ValueError as error:
        raise FusionError(f"cannot name the arguments: {error}") from None
    try:
        statements = ast.parse(text.strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FusionError(f"cannot read the expression: {getattr(error, 'msg', error)}") from None
    if not statements or not isinstance(last := statements.pop(), ast.Expr):
        raise FusionError("there is no expression to return", 'write one, as in "relu(x @ w.T)"')
    reader = _Reader(names)
    steps = [reader.assignment(statement) for statement in statements]
    result = reader.term(last.value)

    def expression(*args: Any, **kwargs: Any) -> Any:
        variables = signature.bind(*args, **kwargs).arguments
        for step in steps:
            step(variables)
        return result(variables)

    vars(expression)["__signature__"] = signature
    return expression


class _Reader:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = set(names)
        self._depth = 0

    def assignment(self, node: ast.stmt) -> Term:
        match node:
            case ast.Assign([ast.Name(name)], value):
                term = self.term(value)
                self._names.add(name)
                return lambda variables: variables.update({name: term(variables)})
            case ast.Assign([ast.Tuple(targets)], value) if all(
                type(t) is ast.Name for t in targets
            ):
                term, names = self.term(value), [ast.unparse(target) for target in targets]
                self._names.update(names)
                return lambda variables: variables.update(zip(names, term(variables), strict=True))
        raise _refused(node)

    def term(self, node: ast.expr | None) -> Term:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise FusionError(f"the expression is nested more than {MAX_DEPTH} levels deep")
        term = self._term(node) if node else lambda variables: None
        self._depth -= 1
        return term

    def _applied(self, function: Callable[..., Any], *nodes: ast.expr | None) -> Term:
        terms = [self.term(node) for node in nodes]
        return lambda variables: function(*(term(variables) for term in terms))

    def _term(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(value) if not isinstance(value, complex | bytes):
                return lambda variables: value
            case ast.Name(name) if name in self._names:
                return operator.itemgetter(name)
            case ast.Name() | ast.Attribute() if constant := self._global(node):
                _check_known(constant, _CONSTANTS, self._names)
                return lambda variables: _CONSTANTS[constant]
            case ast.Attribute(owner, name) if name in _ATTRIBUTES:
                return self._applied(operator.attrgetter(name), owner)
            case ast.Tuple(items) | ast.List(items):
                return self._applied(_sequence, *items)
            case ast.Subscript(owner, key):
                return self._applied(operator.getitem, owner, key)
            case ast.Slice(start, stop, step):
                return self._applied(slice, start, stop, step)
            case ast.UnaryOp(op, operand):
                return self._applied(_arithmetic(op), operand)
            case ast.BinOp(left, op, right):
                return self._applied(_arithmetic(op), left, right)
            case ast.Compare(left, ops, rest) if all(type(op) in _OPERATORS for op in ops):
                return self._applied(_comparison(ops), left, *rest)
            case ast.BoolOp(op, operands):
                combine = _both if isinstance(op, ast.And) else _either
                return self._applied(lambda *values: functools.reduce(combine, values), *operands)
            case ast.IfExp(test, body, orelse):
                return self._applied(_select, test, body, orelse)
            case ast.Call() if all(keyword.arg for keyword in node.keywords):
                return self._call(node)
        raise _refused(node)

    def _global(self, node: ast.expr) -> str | None:
        """The name in `gelu`, `cf.gelu`, `torch.gelu` or `F.gelu`."""
        match node:
            case ast.Name(name):
                return name
            case ast.Attribute(ast.Name(module), name) if module in {*_MODULES} - self._names:
                return name
        return None

    def _call(self, node: ast.Call) -> Term:
        arguments = [*node.args]
        if name := self._global(node.func):
            table = FUNCTIONS
        elif isinstance(node.func, ast.Attribute):
            name, table, arguments = node.func.attr, METHODS, [node.func.value, *arguments]
        else:
            raise _refused(node.func)
        _check_known(name, [known for known in table if "_" not in (known[0], known[-1])])
        function, count = table[name], len(arguments)
        keywords = [keyword.arg or "" for keyword in node.keywords]

        def call(*values: Any) -> Any:
            args, kwargs = values[:count], dict(zip(keywords, values[count:], strict=True))
            if table is METHODS and is_torch_tensor(args[0]):
                args, kwargs = in_torch_terms(args, kwargs)
                return getattr(args[0], name)(*args[1:], **kwargs)
            return function(*args, **kwargs)

        return self._applied(call, *arguments, *(keyword.value for keyword in node.keywords))


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "shape")


def _refused(node: ast.AST) -> FusionError:
    return FusionError(
        f"this {type(node).__name__} (column {getattr(node, 'col_offset', 0) + 1}) is not a part "
        "of the epilogue language",
        hint="an expression has names, numbers, operators, subscripts, and calls of `cf.*` ops",
    )


def _check_known(name: str, known: Any, variables: Any = ()) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, [*known, *variables], n=1)
        hint = f"did you mean `{close[0]}`?" if close else None
        raise FusionError(f"`{name}` is not an argument or a part of the epilogue language", hint)


def _sequence(*items: Any) -> tuple[Any, ...]:
    # Tuples of tuples could double in size with each assignment.
    if sum(len(item) for item in items if isinstance(item, tuple)) > 64 or any(
        isinstance(inner, tuple) for item in items if isinstance(item, tuple) for inner in item
    ):
        raise FusionError("the tuples of the expression are nested too deeply")
    return items


def _arithmetic(op: ast.AST) -> Callable[..., Any]:
    """The operator on tensors and numbers alone, so that nothing can be repeated or grow huge."""

    def apply(*operands: Any) -> Any:
        if not all(_is_tensor(operand) or is_number(operand) for operand in operands):
            raise FusionError("operators in an expression take only tensors and numbers")
        numbers = [abs(example_of(x)) for x in operands if isinstance(example_of(x), int)]
        grows = isinstance(op, ast.Pow | ast.LShift) and len(numbers) == 2 and numbers[1] > 64
        if grows or max(numbers, default=0) >= 2**64:
            raise FusionError("an integer in the expression is too large", hint="use a float")
        function = _OPERATORS[type(op)]
        return derive(function, *operands) if all(map(is_number, operands)) else function(*operands)

    return apply


def _comparison(ops: Sequence[ast.cmpop]) -> Callable[..., Any]:
    def compare(*values: Any) -> Any:
        return functools.reduce(
            _both, [_arithmetic(op)(*values[i : i + 2]) for i, op in enumerate(ops)]
        )

    return compare


def _select(condition: Any, first: Any, second: Any) -> Any:
    if _is_tensor(condition) and not isinstance(condition, Traced):
        return FUNCTIONS["where"](condition != 0, first, second)
    return choose(condition, lambda: first, lambda: second)


def _both(first: Any, second: Any) -> Any:
    return _select(first, second, first)


def _either(first: Any, second: Any) -> Any:
    return _select(first, first, second)
