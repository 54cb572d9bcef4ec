"""Attention where it stands in a graph, however it is spelled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.kernels.matrix.attention import LARGEST_HEAD
from onnxweave.sizes import Size


@dataclass(frozen=True, eq=False)
class Attention:
    """One of ORT's operators, or two products with a softmax between them.

    Nothing outside reads a result of `nodes` but the last one's.
    """

    nodes: tuple[ir.Node, ...]
    inputs: Mapping[str, ir.Value]  # By role. A product takes its `key` transposed.
    head_sizes: tuple[Size, Size]  # Of Q and K, and of V.
    heads: tuple[int, int] = (1, 1)  # An operator's: of Q, and of K and V.

    @property
    def is_operator(self) -> bool:
        return len(self.nodes) == 1

    @property
    def fits_our_kernel(self) -> bool:
        return all(isinstance(size, int) and 0 < size <= LARGEST_HEAD for size in self.head_sizes)

    @property
    def softmax(self) -> ir.Node:
        return next(node for node in self.nodes if node.op_type == "Softmax")

    @property
    def zeroes_nan(self) -> bool:
        """Whether weights that are NaN become zero."""
        return any(n.op_type == "IsNaN" for n in self.nodes[self.nodes.index(self.softmax) :])
