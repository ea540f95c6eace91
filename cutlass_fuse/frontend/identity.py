"""`is`, `id` and hashing. Guards do not fix which object an origin gives, until these ask."""

from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import proxies, questions, trees
from cutlass_fuse.frontend.constants import is_unique, is_value
from cutlass_fuse.frontend.numbers import HostNumber, concrete, example_of, is_number
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.specs import GraphSpec


def identical(first: Any, second: Any) -> bool:
    """`first is second`."""
    first, second = proxies.unwrapped(first), proxies.unwrapped(second)
    if first is second:
        return True
    if is_number(first) and is_number(second):
        return example_of(concrete(first)) is example_of(concrete(second))
    tracer = current()
    outside, pair = tracer.outside, (first, second)
    are_tensors = isinstance(first, Traced) and isinstance(second, Traced)
    if are_tensors and first.root is second.root and first.extents == second.extents:
        if not (first.exact and second.exact):
            raise FusionError(
                "whether these are one tensor depends on strides",
                hint="compare them outside the fused function",
            )
    elif (are_tensors or type(first) is type(second)) and _may_vary(pair):
        reals, (left, right) = [*map(outside.real, pair)], map(outside.code_of, pair)
        if all(isinstance(x, GraphSpec) for x in reals):
            answer: bool = reals[0].identity == reals[1].identity
            tracer.binder.require(f"({left}.identity == {right}.identity) is {answer}")
            return answer
        questions.check_known("the identity", *reals)
        answer = reals[0] is reals[1]
        tracer.binder.require(f"{left} {'is' if answer else 'is not'} {right}")
        return answer
    return False


def _may_vary(pair: tuple[Any, Any]) -> bool:
    """Neither was made by the function, and they are not both fixed."""
    origins = [current().outside.origin(each) for each in pair]
    return any(origins) and all(
        origin or is_unique(x) for origin, x in zip(origins, pair, strict=True)
    )


def identity_of(value: Any) -> Any:
    """`id(value)`. As a host number, it fixes only the outcome of a comparison."""
    origin = current().outside.origin(value)
    if origin is None:
        return id(value)
    questions.check_known("the identity", origin.real)
    return HostNumber(id(origin.real), f"id({origin.code})", {})


class Keys:
    """The objects that have been keys of dicts and sets. A guard keeps them distinct."""

    def __init__(self) -> None:
        self._keys: dict[int, Any] = {}  # by the id of the real object

    def add(self, key: Any) -> Any:
        """The key to use: two stand-ins for one tensor must be one key."""
        return trees.map_leaves(self._add, key) if isinstance(key, tuple) else self._add(key)

    def add_all(self, container: Any) -> None:
        if any(self.add(key) is not key for key in container):
            raise FusionError(
                "one tensor is a key under two names", "build this outside the fused function"
            )

    def _add(self, key: Any) -> Any:
        key, outside = proxies.unwrapped(key), current().outside
        if is_value(key):
            return key
        if not isinstance(key, Traced) and type(key).__hash__ is not vars(object)["__hash__"]:
            hash(proxies.proxied(key))  # This guards what it is compared by.
        elif outside.origin(key) or is_unique(key):
            first = self._keys.setdefault(id(outside.real(key)), key)
            identical(first, key)
            return first
        return key

    def require_distinct(self) -> None:
        outside, keys = current().outside, self._keys.values()
        if len(keys) > 1 and any(map(outside.origin, keys)):
            questions.check_known("the identity", *map(outside.real, keys))
            ids = ", ".join(f"id({outside.code_of(key)})" for key in keys)
            current().binder.require(f"len({{{ids}}}) == {len(keys)}")
