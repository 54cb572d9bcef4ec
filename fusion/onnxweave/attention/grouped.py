"""Reads GroupQueryAttention, in the forms that our kernel for few queries takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.contrib_shapes import GROUPED, TOTAL_LENGTH
from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import HALVES
from onnxweave.kernels.matrix.grouped import LARGEST_HEAD, MOST_QUERIES, MOST_ROWS, Extents, Form
from onnxweave.sizes import Size, equal, less

POSITIONS: Mapping[str, int] = {
    "query": 0,
    "key": 1,
    "value": 2,
    "past_key": 3,
    "past_value": 4,
    "last_positions": 5,
    "cosines": 7,
    "sines": 8,
    "query_norm": 14,
    "key_norm": 15,
}
RESULTS = "result", "present_key", "present_value"
_NOT_TAKEN = {
    9: "position_ids",
    10: "attention_bias",
    11: "head_sink",
    12: "a quantised cache",
    13: "a quantised cache",
    16: "query_seqlens",
}
_READ = """num_heads kv_num_heads scale softcap do_rotary rotary_interleaved local_window_size
    sliding_window_cache qk_norm_epsilon q_norm_epsilon k_norm_epsilon"""
_HARMLESS = {
    "causal": (1,),
    "smooth_softmax": (-1, 0),
    "qk_output": (0,),
    "kv_cache_bit_width": (0,),
    **dict.fromkeys(["k_quant_type", "v_quant_type"], ("NONE",)),
}


@dataclass(frozen=True)
class Grouped:
    node: ir.Node
    split: ir.Node | None  # It makes Q, K and V of one tensor, which is read in their place.
    form: Form
    inputs: Mapping[str, ir.Value]  # By the names in `POSITIONS`.
    extents: Extents
    fits: Size  # Whether the kernel takes the sizes. Any that ORT would refuse are left to it.


def read_grouped(node: ir.Node, facts: Facts) -> Grouped:
    """Raises `Unsupported` with the reason."""
    try:
        inputs = _inputs(node, facts)
        if split := _packing_split(node, facts):
            del inputs["key"], inputs["value"]
            inputs["query"] = split.inputs[0] or inputs["query"]
        form = _form(node, inputs, facts)
        if (total := facts.length(node.inputs[TOTAL_LENGTH])) is None:
            raise Unsupported("a total_sequence_length that does not come from the inputs' shapes")
    except Unsupported as what:
        raise Unsupported(f"it stays ORT's own operator: our kernel does not take {what}") from None
    shapes = {role: facts.types[value].shape for role, value in inputs.items()}
    batch, queries, _ = shapes["query"]
    rows = shapes["past_key"][2], facts.types[node.outputs[1]].shape[2]
    extents = Extents(batch, queries, total, *rows, shapes["cosines"][0] if form.rotary else 1)
    fits = sizes.product(dict.fromkeys(_conditions(form, extents, shapes)))
    return Grouped(node, split, form, inputs, extents, fits)


def is_grouped(node: ir.Node) -> bool:
    return operator_name(node) == GROUPED


def _inputs(node: ir.Node, facts: Facts) -> dict[str, ir.Value]:
    given = {position: value for position, value in enumerate(node.inputs) if value}
    for position in given.keys() - {TOTAL_LENGTH, *POSITIONS.values()}:
        raise Unsupported(_NOT_TAKEN.get(position, f"its input {position}"))
    for name, attribute in node.attributes.items():
        if name not in _READ.split() and attribute.value not in _HARMLESS.get(name, ()):
            raise Unsupported(f"{name}={attribute.value}")
    inputs = {role: given[position] for role, position in POSITIONS.items() if position in given}
    made = [value for value in node.outputs if value.name]
    if not inputs.keys() >= {"past_key", "past_value"} or made != list(node.outputs[:3]):
        raise Unsupported("attention without a past, or with its scores as an output")
    if len(made) < 3 or not given.keys() >= {0, 5, TOTAL_LENGTH}:
        raise Unsupported("attention without a present")
    has_tables = node.attributes.get_int("do_rotary") == 1
    pairs = [("key", "value"), ("query_norm", "key_norm")]
    if any((a in inputs) != (b in inputs) for a, b in pairs) or any(
        (table in inputs) != has_tables for table in ("cosines", "sines")
    ):
        raise Unsupported("inputs that do not belong together")
    if not facts.types.keys() >= {*inputs.values(), *made}:
        raise Unsupported("inputs of unknown rank")
    if not facts.on_host.isdisjoint(inputs.values()):
        raise Unsupported("a seqlens_k that is computed on the CPU")
    return inputs


def _packing_split(node: ir.Node, facts: Facts) -> ir.Node | None:
    parts = node.inputs[:3]
    split = parts[0].producer() if parts[0] else None
    if not split or operator_name(split) != "Split" or split not in facts.operators:
        return None
    if split.graph is not node.graph or tuple(split.outputs) != tuple(parts):
        return None
    counts = [node.attributes.get_int(f"{name}num_heads") or 0 for name in ("", "kv_", "kv_")]
    widths = [facts.types[part].shape[-1] for part in split.outputs]
    is_packed = all(w * counts[0] == n * widths[0] for w, n in zip(widths, counts, strict=True))
    is_private = all(len(v.uses()) == 1 and not v.is_graph_output() for v in split.outputs)
    is_across = split.attributes.get_int("axis", 0) in (-1, 2)
    return split if is_packed and is_private and is_across else None


def _form(node: ir.Node, inputs: Mapping[str, ir.Value], facts: Facts) -> Form:
    kinds, attributes = {role: facts.types[v] for role, v in inputs.items()}, node.attributes
    dtype = kinds["query"].dtype
    if dtype not in HALVES:
        raise Unsupported(f"{dtype.name.lower()}: convert the model to fp16 or bf16")
    if any(kind.dtype != dtype for role, kind in kinds.items() if role != "last_positions"):
        raise Unsupported("a quantised cache")
    ranks = {"query": 3, "key": 3, "value": 3, "past_key": 4, "past_value": 4, "cosines": 2}
    ranks |= {"sines": 2, "last_positions": len(kinds["last_positions"].shape) or 1}
    if any(len(kind.shape) != ranks.get(role, 1) for role, kind in kinds.items()):
        raise Unsupported("inputs of these ranks")
    heads, kv_heads = (attributes.get_int(name) or 0 for name in ("num_heads", "kv_num_heads"))
    width, is_packed = kinds["query"].shape[2], "key" not in inputs
    half = kinds["cosines"].shape[1] if "cosines" in inputs else 0
    if not (isinstance(width, int) and isinstance(half, int)):
        raise Unsupported("heads or rotary tables whose width is not fixed")
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise Unsupported(f"{heads} heads of queries for {kv_heads} of keys")
    size, rest = divmod(width, heads + 2 * kv_heads * is_packed)
    if rest or size % 16 or not 0 < size <= LARGEST_HEAD:
        raise Unsupported(f"heads of {size}: they must be a multiple of 16, up to {LARGEST_HEAD}")
    if half % 8 or 2 * half > size or (not half and "cosines" in inputs):
        raise Unsupported(f"rotary tables of width {half}")
    window = attributes.get_int("local_window_size", -1)
    evicts = attributes.get_int("sliding_window_cache", 0)
    if not (0 < window < 2**30 or (window == -1 and not evicts)) or evicts not in (0, 1):
        raise Unsupported(f"a local_window_size of {window}")
    if evicts and heads > MOST_ROWS * kv_heads:
        raise Unsupported(f"a sliding_window_cache that over {MOST_ROWS} heads share")
    scale, softcap = attributes.get_float("scale") or size**-0.5, attributes.get_float("softcap", 0)
    both = attributes.get_float("qk_norm_epsilon", 1e-6)
    epsilons = tuple(attributes.get_float(f"{side}_norm_epsilon", both) for side in "qk")
    if not (0 <= softcap < math.inf and all(0 < x < math.inf for x in (scale, *epsilons))):
        raise Unsupported("a scale, softcap or epsilon that is negative or not finite")
    return Form(
        dtype,
        heads,
        kv_heads,
        size,
        scale,
        is_packed,
        rotary=2 * half,
        is_interleaved=attributes.get_int("rotary_interleaved") == 1,
        window=max(window, 0),
        evicts=bool(evicts),
        softcap=softcap,
        epsilons=(epsilons[0], epsilons[1]) if "query_norm" in inputs else None,
    )


def shapes_of(form: Form, extents: Extents) -> dict[str, tuple[Size, ...]]:
    """Of each operand that such a node can have."""
    batch, queries, _, past_rows, present_rows, table_rows = extents
    size, kv_heads = form.head_size, form.kv_heads
    return {
        "query": (batch, queries, (form.heads + 2 * kv_heads * form.is_packed) * size),
        **dict.fromkeys(["key", "value"], (batch, queries, kv_heads * size)),
        **dict.fromkeys(["past_key", "past_value"], (batch, kv_heads, past_rows, size)),
        "last_positions": (batch,),
        **dict.fromkeys(["cosines", "sines"], (table_rows, form.rotary // 2)),
        **dict.fromkeys(["query_norm", "key_norm"], (size,)),
        "result": (batch, queries, form.heads * size),
        **dict.fromkeys(["present_key", "present_value"], (batch, kv_heads, present_rows, size)),
    }


def _conditions(
    form: Form, extents: Extents, shapes: Mapping[str, tuple[Size, ...]]
) -> Iterator[Size]:
    batch, queries, total, past_rows, _, table_rows = extents
    wanted, lengths = shapes_of(form, extents), shapes["last_positions"]
    for role, shape in {**shapes, "last_positions": (sizes.product(lengths),)}.items():
        yield from map(equal, shape, wanted[role])
    yield less(0, batch) * less(0, total)
    yield less(total, table_rows + 1 if form.rotary else 2**31)
    if form.evicts:  # ORT's CUDA provider refuses any other capacity.
        yield equal(queries, 1) * equal(past_rows, form.window)
        return
    yield sizes.maximum(less(total, past_rows + 1), equal(total, past_rows + queries))
    # A first prompt may be padded, and so may any batch of several tokens each.
    follows = equal(batch, 1) * less(queries, total) * less(queries, MOST_QUERIES + 1)
    yield less(0, queries) * sizes.maximum(equal(queries, 1), follows)
