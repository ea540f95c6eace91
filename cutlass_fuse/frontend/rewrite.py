"""Rewrites the control flow in a function's AST to call `hooks`, which it knows as `__cf__`.

On Python values the result does what the original does. Statements stay inline, so variables keep
their scopes. `return`, `break` and `continue` become flags that guard what follows them, because
under a traced condition only some elements leave.
"""

import ast
import itertools
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from cutlass_fuse.frontend.merging import FLAG, RESULT, RETURNED

Definition = TypeVar("Definition", bound=ast.FunctionDef | ast.Lambda)
Node = TypeVar("Node", bound=ast.AST)

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def rewrite(function: Definition) -> Definition:
    _Expressions().visit(function)
    for node in list(ast.walk(function)):
        if isinstance(node, ast.FunctionDef) and getattr(node, "hooked", False):
            _Statements(node).rewrite()
    return function


def _placed(node: Node, at: ast.AST) -> Node:
    """Puts a generated tree where `at` is, so that errors point at the user's text."""
    for inner in ast.walk(node):
        ast.copy_location(inner, at)
        if isinstance(inner, ast.Attribute):  # Python moves a method call to its name's last line.
            inner.end_lineno, inner.end_col_offset = inner.lineno, inner.col_offset
    return node


def _parsed(text: str, at: ast.AST) -> list[Any]:
    return [_placed(statement, at) for statement in ast.parse(text).body]


def _hook(name: str, at: ast.AST, *args: ast.expr) -> ast.Call:
    call: ast.Call = _parsed(f"__cf__.{name}()", at)[0].value
    call.args = list(args)
    return call


def _lambda(body: ast.expr, parameters: str = "") -> ast.Lambda:
    function: ast.Lambda = _parsed(f"lambda {parameters}: 0", body)[0].value
    function.body = body
    return function


def _in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All nodes but those within nested functions, and the targets of comprehensions."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def _has(nodes: Iterable[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in _in_scope(nodes))


def _assigned(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in _in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.MatchAs) and node.name:
            names.add(node.name)
    return {name for name in names if not name.startswith("__cf_step")}


def _can_defer(nodes: Iterable[ast.AST]) -> bool:
    return not _has(nodes, ast.NamedExpr, ast.Yield, ast.YieldFrom)


class _Expressions(ast.NodeTransformer):
    def __init__(self) -> None:
        self._receiver: str | None = None  # what `super()` stands for
        self._numbers = itertools.count()

    def _leave(self, node: ast.AST) -> ast.AST:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = visit_arg = _leave

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        parameters = node.args.posonlyargs + node.args.args
        self._receiver = self._receiver or (parameters[0].arg if parameters else None)
        vars(node)["hooked"] = True
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_super = isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args
        if is_super and self._receiver:  # It may now be in a lambda.
            return _parsed(f"super(__class__, {self._receiver})", node)[0].value  # type: ignore[no-any-return]
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        if not _can_defer([node.body, node.orelse]):
            return node
        return _hook("choose", node, node.test, _lambda(node.body), _lambda(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        if not _can_defer(node.values[1:]):
            return node
        hook, result = "both" if isinstance(node.op, ast.And) else "either", node.values[-1]
        for value in reversed(node.values[:-1]):
            result = _hook(hook, node, value, _lambda(result))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _hook("negate", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1 or not _can_defer(node.comparators):
            return node
        return self._chain(node, node.left, node.ops, node.comparators)

    def _chain(
        self, at: ast.AST, first: ast.expr, ops: list[ast.cmpop], rest: list[ast.expr]
    ) -> ast.expr:
        """`a < b < c` is `(lambda x, y: x < y and y < c)(a, b)`."""
        if len(ops) == 1:
            return ast.copy_location(ast.Compare(first, ops, rest), at)
        names = [f"__cf_operand{next(self._numbers)}" for _ in range(2)]
        left, right = (_placed(ast.Name(name, ast.Load()), at) for name in names)
        others = _lambda(self._chain(at, right, ops[1:], rest[1:]))
        body = _hook("both", at, self._chain(at, left, ops[:1], [right]), others)
        return ast.copy_location(
            ast.Call(_lambda(body, ", ".join(names)), [first, rest[0]], []), at
        )

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = _hook("asserted", node.test, node.test)
        return node


Block = tuple[list[ast.stmt], set[str]]  # statements, and the flags that they may set


class _Statements:
    """Rewrites the statements of one function, but not those of the functions within it."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._function = function
        self._numbers = itertools.count()
        self._loops: list[int] = []
        # A nested function can assign these from within any branch.
        declared = (n.names for n in ast.walk(function) if isinstance(n, ast.Nonlocal | ast.Global))
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        self._shared = set().union(*declared) & (_assigned(function.body) | parameters)

    def rewrite(self) -> None:
        function = self._function
        if _has(function.body, ast.Yield, ast.YieldFrom):
            return
        # Declarations go first, since restoring variables may assign them before the user does.
        kinds = (ast.Global, ast.Nonlocal)
        declarations = [node for node in _in_scope(function.body) if isinstance(node, kinds)]
        body, _ = self._block(function.body)
        start = _parsed(f"{RETURNED} = False", function.body[0])
        end = _parsed("return __cf__.result()", function.body[-1])
        function.body = [*declarations, *start, *body, *end]

    def _block(self, statements: Sequence[ast.stmt]) -> Block:
        result: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            new, flags = self._statement(statement)
            result += new
            if flags:
                rest, later = self._block(statements[position + 1 :])
                return result + self._unless(flags, rest, statement), flags | later
        return result, set()

    def _statement(self, node: ast.stmt) -> Block:
        match node:
            case ast.Global() | ast.Nonlocal():
                return _parsed("pass", node), set()
            case ast.Return():
                new = _parsed(f"{RESULT} = None\n{RETURNED} = True", node)
                new[0].value = node.value or new[0].value
                return new, {RETURNED}
            case ast.Break() | ast.Continue():
                flag = f"{FLAG}{type(node).__name__}{self._loops[-1]}"
                return _parsed(f"{flag} = True", node), {flag}
            case ast.Assign(targets) if names := sorted(_assigned(targets)):
                pairs = ", ".join(f"{name}={name}" for name in names)
                return [node, *_parsed(f"__cf__.label({pairs})", node)], set()
            case ast.If(test, body, orelse):
                (first, flags), (second, more) = self._block(body), self._block(orelse)
                return self._branch(test, first, second), flags | more
            case ast.While() | ast.For():
                return self._loop(node)
            case ast.With() | ast.Try() | ast.TryStar() | ast.Match():
                return [node], self._compound(node)
        return [node], set()

    def _compound(self, node: Any) -> set[str]:
        flags: set[str] = set()
        for field in ("body", "orelse", "finalbody"):
            block, more = self._block(getattr(node, field, []))
            if block:
                setattr(
                    node, field, self._unless(flags, block, node) if field == "orelse" else block
                )
            flags |= more
        for clause in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            flags |= self._compound(clause)
        return flags

    def _unless(self, flags: set[str], block: list[ast.stmt], at: ast.AST) -> list[ast.stmt]:
        for flag in sorted(flags) if block else ():
            # Setting it again tells the merge that this side has left.
            test, left = _parsed(f"{flag}\n{flag} = True", at)
            block = self._branch(test.value, [left], block)
        return block

    def _variables(self, nodes: Iterable[ast.AST]) -> tuple[str, ...]:
        return tuple(sorted(_assigned(nodes) | self._shared))

    def _branch(self, test: ast.expr, first: list[ast.stmt], second: list[ast.stmt]) -> list[Any]:
        step, names = f"__cf_step{next(self._numbers)}", self._variables(first + second)
        new = _parsed(
            f"{step} = __cf__.Branch({names}, 0)\n"
            f"if {step}.first: pass\n{_restore(step, 'switch', names)}"
            f"if {step}.second: pass\n{_restore(step, 'join', names)}",
            test,
        )
        new[0].value.args[1] = test
        new[1].body, new[3].body = first, second or new[3].body
        return new

    def _loop(self, node: ast.While | ast.For) -> Block:
        number = next(self._numbers)
        step, broke, continued = (
            f"{x}{number}" for x in ("__cf_step", FLAG + "Break", FLAG + "Continue")
        )
        self._loops.append(number)
        body, flags = self._block(node.body)
        self._loops.pop()
        exits = flags - {continued}
        if continued in flags:
            body = _parsed(f"{continued} = False", node) + body
        if isinstance(node, ast.For):
            at, condition = node.iter, _parsed("True", node.iter)[0].value
            (assign,) = _parsed(f"_ = {step}.item", node.target)
            assign.targets = [node.target]
            body = self._unless(exits, [assign, *body], at)
        else:
            at = condition = node.test
        for flag in sorted(exits):
            (stays,) = _parsed(f"__cf__.negate({flag})", at)
            condition = _hook("both", at, stays.value, _lambda(condition))
        if exits and not _can_defer([at]) and isinstance(node, ast.While):
            # An assignment expression must stay in this scope.
            (stays,) = _parsed(f"not ({' or '.join(sorted(exits))})", at)
            condition = ast.copy_location(ast.BoolOp(ast.And(), [stays.value, at]), at)
        names = self._variables([*body, condition])
        new = _parsed(
            f"{broke} = False\n{step} = __cf__.Loop({names})\nwhile True:\n"
            + textwrap.indent(
                f"{step}.advance(0)\n{_restore(step, 'values', names)}if not {step}.running: break",
                " ",
            ),
            at,
        )
        if isinstance(node, ast.For):
            new[1].value.args.append(node.iter)
        new[2].body[0].value.args = [condition]
        new[2].body += body
        orelse, more = self._block(node.orelse)
        return new + self._unless(exits, orelse, at), (exits - {broke}) | more


def _restore(step: str, method: str, names: Sequence[str]) -> str:
    """Source that, after traced control flow, sets each variable or leaves it unset."""
    unset = "".join(f" if {name} is __cf__.UNSET: del {name}\n" for name in names)
    return f"if {step}.traced:\n [{', '.join(names)}] = {step}.{method}()\n{unset}"
