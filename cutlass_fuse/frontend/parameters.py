"""What each parameter of an op takes. Its annotation says so, and `bind` holds the caller to it."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.numbers import example_of, is_number
from cutlass_fuse.frontend.promotion import describe_type
from cutlass_fuse.frontend.values import Traced


class _Kind(NamedTuple):
    noun: str
    includes: Callable[[Any], bool]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Traced)


def _is_scalar(value: Any) -> bool:
    return value.weak or value.ndim == 0 if isinstance(value, Traced) else is_number(value)


def _is_int(value: Any) -> bool:
    return isinstance(example_of(value), int) and not isinstance(value, bool)


def _is_ints(value: Any) -> bool:
    return _is_int(value) or _each(_is_int)(value)


def _is_a(name: str, *kinds: type) -> Callable[[Any], bool]:
    """Knows a class by a word in its name, as each tensor library has its own."""
    return lambda value: (
        isinstance(example_of(value), kinds) or name in type(value).__name__.lower()
    )


def _each(includes: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Sequence) and all(map(includes, value))


# A number whose value the op needs while it is traced.
Number = Annotated[Any, _Kind("a number", is_number)]
# A number that only the kernel needs. As in torch, a tensor without axes will do.
Scalar = Annotated[Any, _Kind("a number", _is_scalar)]
# An operand of a pointwise op.
Operand = Annotated[Any, _Kind("a tensor or a number", lambda x: _is_tensor(x) or is_number(x))]
Int = Annotated[Any, _Kind("an int", _is_int)]
Ints = Annotated[Any, _Kind("an int or ints", _is_ints)]
AxisPairs = Annotated[Any, _Kind("two lists of ints", lambda x: _each(_is_ints)(x) and len(x) == 2)]
Dtype = Annotated[Any, _Kind("a dtype", _is_a("dtype", str, type))]
Device = Annotated[Any, _Kind("a device", _is_a("device", str, int))]
MemoryFormat = Annotated[Any, _Kind("a memory format", _is_a("memory_format"))]

_KINDS: dict[Any, _Kind] = {
    Traced: _Kind("a tensor", _is_tensor),
    Sequence[Traced]: _Kind("a list or tuple of tensors", _each(_is_tensor)),
    bool: _Kind("a bool", lambda value: isinstance(example_of(value), bool)),
    str: _Kind("a string", lambda value: isinstance(value, str)),
    type(None): _Kind("None", lambda value: value is None),
    Any: _Kind("anything", lambda value: True),
}

# torch takes NumPy's keywords too.
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
# Keywords of torch that are taken only where they ask for nothing, with the values that do so.
_IDLE = {
    "out": ("None",),
    "layout": ("None", "torch.strided"),
    **dict.fromkeys(("implicit", "pin_memory", "requires_grad", "sparse_grad"), ("None", "False")),
}
_HINTS = {
    "keepdim": "give several dims as a tuple",
    "out": "return the value, and give `out=` to the fused function itself",
}


def bind(
    name: str, body: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """The arguments of a call of the op `name`. One that does not fit is refused, by its name."""
    signature, kinds = _parameters_of(body)
    keywords = {}
    for key, value in kwargs.items():
        if key not in _IDLE:
            keywords[key if _SYNONYMS.get(key) in kwargs else _SYNONYMS.get(key, key)] = value
        elif str(value) not in _IDLE[key]:
            raise FusionError(
                f"`{name}` takes no `{key}=` inside a fused function", _HINTS.get(key)
            )
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as error:
        raise FusionError(f"`{name}`: {error}", _usage(name, signature)) from None
    for key, given in bound.arguments.items():
        is_variadic = signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL
        for value in given if is_variadic else [given]:
            if not any(kind.includes(value) for kind in kinds[key]):
                expected = " or ".join(kind.noun for kind in kinds[key])
                raise FusionError(
                    f"`{name}` expected {expected} for `{key}`, but got {_describe(value)}",
                    hint=_HINTS.get(key) or _usage(name, signature),
                )
    return bound


@functools.cache
def _parameters_of(body: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, list[_Kind]]]:
    signature = inspect.signature(body, eval_str=True)
    return signature, {key: _kinds_of(p.annotation) for key, p in signature.parameters.items()}


def _kinds_of(annotation: Any) -> list[_Kind]:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [kind for part in parts for kind in _kinds_of(part)]
    return [parts[1] if origin is Annotated else _KINDS[annotation]]


def _describe(value: Any) -> str:
    if isinstance(value, Traced):
        return f"a tensor of shape {value.extents}"
    if isinstance(value, tuple | list):
        return f"{describe_type(value)} of {' and '.join(sorted({*map(_describe, value)}))}"
    return describe_type(example_of(value))


def _usage(name: str, signature: inspect.Signature) -> str:
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"it is `{name}{inspect.Signature(bare)}`"
