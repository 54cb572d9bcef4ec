"""A value's cone is all that one launch evaluates for one element of it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.kernels.loops import Rows


@dataclass(frozen=True)
class Path:
    """How elements of a product get to a value: the layout nodes, each with an input and an output.

    Without a `product`, they are those of the first move's input. With a `partner`, each needs
    the same element of that product too.
    """

    product: ir.Node | None
    moves: tuple[tuple[ir.Node, int, int], ...] = ()
    partner: ir.Node | None = None


@dataclass(frozen=True)
class Cone:
    """A term is a value at one index. Two paths give one term unless they move elements apart.

    A value that comes from a reduction can be used only within the same row: as one element for
    each of the row's (`per_row` is False), or as one for the whole row. One that comes from a
    product exists only in that product's kernel, which it leaves by `paths`.
    """

    terms: Mapping[tuple[ir.Value, Hashable], int]  # With the cost of each.
    rows: Rows | None = None
    per_row: bool = False
    paths: tuple[Path, ...] = ()

    @property
    def cost(self) -> int:
        return sum(self.terms.values())
