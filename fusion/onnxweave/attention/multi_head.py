"""Writes plain attention as MultiHeadAttention, where that is one kernel and right on every GPU.

The limits are those of the CUDA provider's kernels. The operator even fails on an empty batch or no
queries, which plain products accept. So with dynamic sizes a form holds only under its condition.

A Where that replaces scores is no mask that it takes: whatever number were added in its place, a
hidden score would still count if it were large or NaN, or if its whole row were hidden.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.attention.found import Attention
from onnxweave.cost.gpus import Target
from onnxweave.forecast.operation import Operation, Tensor
from onnxweave.forecast.operators import operation_times
from onnxweave.model.editor import Editor
from onnxweave.sizes import Size, equal, less, maximum, product

_FIRST_OPSET = 9  # Of Where and IsNaN.
_FP32, _FP16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LARGEST_BATCH = 65535  # It is the y or z of a grid.
_MOST_HEADS = _LARGEST_HEAD = 1024
_MOST_ELEMENTS = 2**31 - 1  # Strides and offsets are ints.
_MASK_ALIGNMENT = 8  # Of both lengths. Other keys make CUTLASS throw, and other queries avoid it.
_SAFE_FP32 = 1e30  # The kernels multiply by log2(e), which overflows near the largest float.
_ABSORBING = 2.0**28  # Added to so large a float, a score of up to 16 is lost.
_MOST_LAUNCHES = 2  # Flash attention may split the keys, and then joins the parts.


@dataclass(frozen=True)
class MultiHead:
    """softmax(scale * Q K + mask_scale * mask) V."""

    attention: Attention
    operands: Sequence[ir.Value]  # Q and K before they were scaled, and V.
    scale: float
    mask: ir.Value | None
    mask_scale: float
    dtype: ir.DataType
    batch: Size
    heads: int | None  # None if they have no axis.
    lengths: Sequence[Size]  # Queries and keys.
    sizes: Sequence[int]
    fits: Size  # Whether only the mask is broadcast: the operator can do no more.

    @property
    def condition(self) -> Size:
        return self.fits * product(_limits(self))

    @property
    def avoids_tensorrt(self) -> bool:
        """Whether K and V must come as heads, which TensorRT's kernels do not take.

        The provider prefers those on sm_75, and the one for cross-attention ignores `scale`.
        """
        return not self.mask and self.sizes[0] == self.sizes[1] and self.dtype == _FP16


def as_multi_head(found: Attention, facts: Facts, targets: Sequence[Target]) -> MultiHead | None:
    """If it is right and fused at the typical sizes."""
    form = None if found.is_operator or facts.opsets[""] < _FIRST_OPSET else _read(found, facts)
    is_right = form is not None and facts.at_typical(form.condition)
    return form if form and is_right and all(_is_fused(form, facts, t) for t in targets) else None


def _read(attention: Attention, facts: Facts) -> MultiHead | None:
    query, key, value = attention.inputs.values()
    (query, of_query), (key, of_key) = _unscaled(query, facts), _unscaled(key, facts)
    scale, mask, mask_scale, dtype = of_query * of_key, None, 1.0, facts.types[value].dtype
    nodes, middle = attention.nodes, attention.nodes.index(attention.softmax)
    for place, (previous, node) in enumerate(itertools.pairwise(nodes[:-1]), 1):
        scores, name = previous.outputs[0], operator_name(node)
        if place < middle and (factor := factor_of(node, scores, facts)):
            scale, mask_scale = scale * factor, mask_scale * factor if mask else 1
        elif name == "Add" and not mask:  # The sum of two could overflow, or absorb one of them.
            mask = node.inputs[node.inputs[0] is scores]
        elif name == "Cast":  # Any other type would round more than the products do.
            is_masked_wider = place < middle and mask and facts.types[mask].dtype == _FP32
            if node.attributes.get_int("to") not in (_FP32, _FP32 if is_masked_wider else dtype):
                return None
        elif place < middle or name not in ("Softmax", "IsNaN", "Where"):
            return None
    q, k, v, s = (facts.types[x].shape for x in (query, key, value, nodes[middle].outputs[0]))
    if (
        operator_name(nodes[0]) == operator_name(nodes[-1]) == "MatMul"
        and dtype in (_FP32, _FP16)
        and (not mask or facts.types[mask].dtype in (dtype, _FP32))
        and len(q) == len(k) == len(v) == len(s) in (3, 4)
    ):
        size, width, *heads = map(facts.at_typical, (q[-1], v[-1], *q[1:-2]))
        lead, (queries, keys) = (q[0], *heads), (q[-2], v[-2])
        wanted = (queries, size), (size, keys), (keys, width), (queries, keys)
        fits = product(map(equal, (*q, *k, *v, *s), (n for end in wanted for n in (*lead, *end))))
        shapes = q[0], next(iter(heads), None), (queries, keys), (size, width), fits
        return MultiHead(attention, (query, key, value), scale, mask, mask_scale, dtype, *shapes)
    return None


def _unscaled(value: ir.Value, facts: Facts) -> tuple[ir.Value, float]:
    if (node := value.producer()) and node in facts.operators:
        for source in filter(None, node.inputs):
            if factor := factor_of(node, source, facts):
                return source, factor
    return value, 1.0


def factor_of(node: ir.Node, source: ir.Value, facts: Facts) -> float | None:
    """The positive constant that `node` multiplies `source` by."""
    name, is_first = operator_name(node), node.inputs[0] is source
    if name == "Mul" or (name == "Div" and is_first):
        match facts.operators[node].operand(is_first).contents:
            case [float(number)] if 0 < number < math.inf:
                return number if name == "Mul" else 1 / number
    return None


def _limits(form: MultiHead) -> Iterator[Size]:
    heads, (queries, keys) = form.heads or 1, form.lengths
    yield int(
        form.heads != 0
        and heads <= _MOST_HEADS
        and 0 < min(form.sizes) <= max(form.sizes) <= _LARGEST_HEAD
        and form.mask_scale <= 1  # Or the mask alone could overflow.
        and 1 / _SAFE_FP32 < form.scale < _SAFE_FP32  # A scale of 0 stands for the usual one.
    )
    yield from (less(0, size) for size in (form.batch, queries, keys))
    yield less(form.batch, _LARGEST_BATCH + 1)
    largest = maximum(queries * keys, maximum(queries, keys) * max(form.sizes))
    yield less(form.batch * heads * largest, _MOST_ELEMENTS + 1)
    yield from (equal(length % _MASK_ALIGNMENT, 0) for length in form.lengths if form.mask)


def _is_fused(form: MultiHead, facts: Facts, target: Target) -> bool:
    """The forecast knows of one size for a head, so it is asked with each."""
    heads, (batch, queries, keys) = (
        form.heads or 1,
        map(facts.at_typical, (form.batch, *form.lengths)),
    )
    bias = Tensor(form.dtype, (batch, heads, queries, keys)) if form.mask else None

    def launches(size: int) -> int:
        shape = (batch, heads, keys, size) if form.avoids_tensorrt else (batch, keys, heads * size)
        query, key = Tensor(form.dtype, (batch, queries, heads * size)), Tensor(form.dtype, shape)
        inputs, name = (query, key, key, None, None, bias), "com.microsoft.MultiHeadAttention"
        operation = Operation(name, 1, (("num_heads", heads),), inputs, (query,))
        return len(operation_times(operation, target))

    return max(map(launches, form.sizes)) <= _MOST_LAUNCHES


def fold(form: MultiHead, facts: Facts, editor: Editor) -> None:
    add, has_heads, count = editor.add, form.heads is not None, form.heads or 1
    editor.move_before(last := form.attention.nodes[-1])

    def as_heads(source: ir.Value) -> ir.Value:
        return source if has_heads else editor.along("Unsqueeze", source, 1)

    def packed(heads: ir.Value, size: int) -> ir.Value:
        return add("Reshape", add("Transpose", heads, perm=[0, 2, 1, 3]), [0, 0, count * size])

    query, key, value = form.operands
    bias = None
    if form.mask and facts.types[form.mask].dtype != form.dtype:
        query, bias = _with_wider_mask(form, editor)
    elif form.mask:
        bias = _bias(form, facts, editor)
    query, key, value = map(as_heads, (query, key, value))
    key = add("Transpose", key, perm=[0, 1, 3, 2])
    result = add(
        "MultiHeadAttention",
        packed(query, form.sizes[0]),
        *((key, value) if form.avoids_tensorrt else map(packed, (key, value), form.sizes)),
        *((None, None, as_heads(bias)) if bias else ()),
        domain="com.microsoft",
        num_heads=count,
        scale=form.scale,
    )
    result = add("Reshape", result, [0, 0, count, form.sizes[1]])
    if form.attention.zeroes_nan:
        # Weights of zero give zero, but NaN in each column where a value is not finite.
        unweighted = editor.along("ReduceSum", add("Sub", value, value), 2)
        unweighted = add("Reshape", unweighted, [0, 1, count, form.sizes[1]])
        result = add("Where", add("IsNaN", result), unweighted, result)
    result = add("Transpose", result, perm=[0, 2, 1, 3])  # The model's next one undoes it.
    shape = [form.batch, form.lengths[0], form.sizes[1]]
    editor.replace(last, result if has_heads else add("Reshape", result, shape))


def _bias(form: MultiHead, facts: Facts, editor: Editor) -> ir.Value:
    """Each node here is a launch on stock ORT, unless it works on constants alone."""
    add, mask, shape = editor.add, form.mask, [*[1] * (2 if form.heads else 1), *form.lengths]

    def safe(part: ir.Value | None) -> ir.Value | None:
        if form.mask_scale != 1:
            part = add("Mul", part, form.dtype.numpy().type(form.mask_scale))
        if form.dtype == _FP32:  # Halving so large a number changes no weight.
            half = add("Mul", part, 0.5)
            part = add("Min", part, add("Add", half, _SAFE_FP32))
            part = add("Max", part, add("Sub", half, _SAFE_FP32))
        return part

    if mask and (maker := mask.producer()) and _chooses_finite_numbers(maker, facts):
        return add("Expand", add("Where", maker.inputs[0], *map(safe, maker.inputs[1:])), shape)
    bias = add("Expand", safe(mask), shape)
    # Softmax makes NaN of a row of minus infinity, where some of the kernels make zeros.
    highest = editor.along("ReduceMax", bias, len(shape) - 1)
    return add("Add", bias, add("Sub", highest, highest))


def _with_wider_mask(form: MultiHead, editor: Editor) -> tuple[ir.Value, ir.Value]:
    """The queries and an fp16 bias, for a mask that is added in fp32.

    Each row's highest bias becomes 0. If it was huge it hid the scores, as a query of 0 does.
    """
    add, shape = editor.add, [*[1] * (2 if form.heads else 1), *form.lengths]
    mask = form.mask if form.mask_scale == 1 else add("Mul", form.mask, form.mask_scale)
    highest = editor.along("ReduceMax", wide := add("Expand", mask, shape), len(shape) - 1)
    counts = add("Cast", add("Less", add("Abs", highest), _ABSORBING), to=form.dtype)
    bias = add("Cast", add("Sub", wide, highest), to=form.dtype)
    return add("Mul", form.operands[0], counts), bias


def _chooses_finite_numbers(node: ir.Node, facts: Facts) -> bool:
    if operator_name(node) != "Where" or node not in facts.operators:
        return False
    choices = (facts.operators[node].operand(position).contents for position in (1, 2))
    return all(c and isinstance(c[0], float) and math.isfinite(c[0]) for c in choices)
