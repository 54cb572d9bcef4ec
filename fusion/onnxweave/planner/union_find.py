"""Connected components."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item", bound=Hashable)


def connected(items: Sequence[_Item], links: Iterable[tuple[_Item, _Item]]) -> list[list[_Item]]:
    """`items` split into the sets that `links` connect, all in their given order."""
    parents = {item: item for item in items}

    def root(item: _Item) -> _Item:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for a, b in links:
        parents[root(a)] = root(b)
    sets: dict[_Item, list[_Item]] = {}
    for item in items:
        sets.setdefault(root(item), []).append(item)
    return list(sets.values())
