"""Classes of axes that are the same axis, closed under splits and merges."""

from collections.abc import Iterable, Iterator

from cutlass_fuse.ir.nodes import IterDomain, Merge, Split

Transform = Split | Merge


def axes_of(transform: Transform) -> tuple[IterDomain, IterDomain, IterDomain]:
    """(whole, outer, inner). A split and a merge both say `whole = outer * extent + inner`."""
    whole = transform.source if isinstance(transform, Split) else transform.result
    return whole, transform.outer, transform.inner


class DisjointSets:
    """A partition of axes. An axis that was never added is alone in its class."""

    def __init__(self) -> None:
        self._members: dict[IterDomain, list[IterDomain]] = {}

    def members(self, axis: IterDomain) -> list[IterDomain]:
        """The class of `axis`, which is added if it is new."""
        found = self._members.get(axis)
        if found is None:
            found = self._members[axis] = [axis]
        return found

    def join(self, first: IterDomain, second: IterDomain) -> None:
        """The larger class keeps its first member; on a tie, `first`'s does."""
        kept, moved = self.members(first), self.members(second)
        if kept is moved:
            return
        if len(kept) < len(moved):
            kept, moved = moved, kept
        kept.extend(moved)
        self._members.update(dict.fromkeys(moved, kept))

    def strict_are_mapped(self, first: IterDomain, second: IterDomain) -> bool:
        """Whether both are in one class. Raises KeyError for an axis that was never added."""
        return self._members[first] is self._members[second]

    def __contains__(self, axis: IterDomain) -> bool:
        return axis in self._members

    def __iter__(self) -> Iterator[list[IterDomain]]:
        return (members for axis, members in self._members.items() if members[0] is axis)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __str__(self) -> str:
        return "\n".join("{" + ", ".join(map(repr, members)) + "}" for members in self)


class ValGraph:
    """Which axes are the same axis. It can be grown one expression at a time."""

    def __init__(self) -> None:
        self._sets = DisjointSets()
        # By `class_of`: the transforms that touch the class, less those equal to another.
        self._touching: dict[IterDomain, list[Transform]] = {}
        self.transforms: list[Transform] = []

    def disjoint_val_sets(self) -> DisjointSets:
        return self._sets

    def class_of(self, axis: IterDomain) -> IterDomain:
        """One member, the same for the whole class. It may change at the next `map_vals`."""
        return self._sets.members(axis)[0]

    def add(self, item: IterDomain | Transform | Iterable[IterDomain | Transform]) -> None:
        """Adds an axis, a transform with its axes, or a sequence of either, such as a domain."""
        if isinstance(item, IterDomain):
            self._sets.members(item)
        elif isinstance(item, Split | Merge):
            self.transforms.append(item)
            pending: list[tuple[IterDomain, IterDomain]] = []
            for axis in axes_of(item):
                self._admit(item, self._touching.setdefault(self.class_of(axis), []), pending)
            self._join_all(pending)
        else:
            for each in item:
                self.add(each)

    def map_vals(self, first: IterDomain, second: IterDomain) -> None:
        """Joins two classes, adding axes that are new, and all that follows from that."""
        self._join_all([(first, second)])

    def self_mapped(self, domain: Iterable[IterDomain]) -> tuple[IterDomain, IterDomain] | None:
        """Two axes of `domain` that are in one class, if there are any."""
        seen: dict[IterDomain, IterDomain] = {}
        for axis in domain:
            earlier = seen.setdefault(self.class_of(axis), axis)
            if earlier is not axis:
                return earlier, axis
        return None

    def _join_all(self, pending: list[tuple[IterDomain, IterDomain]]) -> None:
        while pending:
            first, second = map(self.class_of, pending.pop())
            if first is second:
                continue
            self._sets.join(first, second)
            kept, moved = (first, second) if self.class_of(first) is first else (second, first)
            for transform in self._touching.pop(moved, ()):
                self._admit(transform, self._touching.setdefault(kept, []), pending)

    def _admit(
        self, new: Transform, known: list[Transform], pending: list[tuple[IterDomain, IterDomain]]
    ) -> None:
        equal = [old for old in known if self._are_equal(old, new)]
        for old in equal:
            pending.extend(zip(axes_of(old), axes_of(new), strict=True))
        if not equal:
            known.append(new)

    def _are_equal(self, first: Transform, second: Transform) -> bool:
        """Equal parts make equal wholes. Equal wholes have equal parts if they are cut at the same
        place, so 2×6 and 3×4 stay apart."""
        whole, outer, inner = (
            self.class_of(one) is self.class_of(other)
            for one, other in zip(axes_of(first), axes_of(second), strict=True)
        )
        same_cut = (
            first.outer.extent == second.outer.extent or first.inner.extent == second.inner.extent
        )
        return (outer and inner) or (whole and (outer or inner or same_cut))

    def __str__(self) -> str:
        return "\n".join([str(self._sets), *map(repr, self.transforms)])
