"""ONNX's own test cases for each operator that we claim, through the generated PTX.

Inputs that we read while compiling (shapes, axes, pads) are made constants first.
"""

import functools
import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

import onnxweave
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.kernels.generate import ENTRY, Style, generate
from onnxweave.kernels.lower import lower
from onnxweave.kernels.operators import FIRST_OPSET, OPERATORS
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import lift

STANDARD = sorted(name for name in OPERATORS if onnx.defs.has(name) and "Simplified" not in name)


@functools.cache
def cases_by_operator():
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases(None):
            if len(case.model.graph.node) == 1 and "expanded" not in case.name:
                found[case.model.graph.node[0].op_type].append(case)
    return found


def as_array(item):
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def lifted(case):
    """The site and the inputs by name, or None if we leave this form of the operator to ORT."""
    graph = ir.from_proto(case.model).graph
    graph.opset_imports[""] = max(graph.opset_imports[""], FIRST_OPSET)
    (node,) = graph
    feeds = {
        value.name: as_array(item)
        for value, item in zip(graph.inputs, case.data_sets[0][0], strict=True)
    }
    for position, value in enumerate(node.inputs):
        if position in OPERATORS[node.op_type].settings and value and value.is_graph_input():
            graph.inputs.remove(value)
            value.const_value = ir.tensor(np.asarray(feeds[value.name]), name=value.name)
            graph.register_initializer(value)
    shapes = {name: np.shape(item) for name, item in feeds.items() if not isinstance(item, list)}
    facts = KernelFacts.under(graph, shapes, None)
    if node not in facts.operators:
        return None
    return lift(Group((node,), tuple(graph.outputs), (node,), (0,)), facts), feeds


def run(site, feeds):
    region = site.region
    arrays = [np.array(feeds[value.name], order="C") for value in site.inputs[: region.input_count]]
    for kind in region.tensors[region.input_count :]:
        arrays.append(
            np.full([region.at_typical(n) for n in kind.shape], 77).astype(kind.dtype.numpy())
        )
    assert all(region.at_typical(condition) for condition, _ in region.conditions())
    for part in region.parts:
        source = generate(lower(region, part), Style(32, 16), region.at_typical)
        if blocks := region.at_typical(source.blocks):
            kernel = onnxweave.Kernel(compile_ptx(source.text), ENTRY, (blocks,), (BLOCK_THREADS,))
            scalars = (
                np.dtype(f"u{bits // 8}").type(region.at_typical(n) % 2**bits)
                for n, bits in source.scalars
            )
            onnxweave.emulate(
                kernel, *(arrays[t].reshape(-1).view(np.uint8) for t in source.tensors), *scalars
            )
    return {
        value.name: arrays[tensor]
        for value, tensor in zip(site.outputs, region.outputs, strict=True)
    }


@pytest.mark.parametrize("name", STANDARD)
def test_the_cases_of(name):
    claimed = [(case, found) for case in cases_by_operator()[name] if (found := lifted(case))]
    assert claimed or not cases_by_operator()[name]
    failures = []
    for case, (site, feeds) in claimed:
        results = run(site, feeds)
        for output, expected in zip(case.model.graph.output, case.data_sets[0][1], strict=True):
            actual, expected = results[output.name], np.asarray(as_array(expected))
            same = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if same and expected.dtype.kind in "biu":
                same = np.array_equal(actual, expected)
            elif same:
                # As in ONNX's own runner, bf16 has two of its last places.
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                same = np.allclose(
                    actual.astype(float), expected.astype(float), rtol, case.atol, equal_nan=True
                )
            if not same:
                failures.append(f"{case.name}: {actual!r}, not {expected!r}")
    assert not failures, "\n".join(failures)


def test_the_manual_has_the_count():
    text = (Path(__file__).parents[2] / "docs/reference/operators.md").read_text()
    version, total, claimed = re.search(r"onnx (\S+) has (\d+) .*? (\d+) pass", text, re.S).groups()
    if version != onnx.__version__:
        pytest.skip(f"the count is for onnx {version}")
    cases = [case for name in STANDARD for case in cases_by_operator()[name]]
    assert (int(total), int(claimed)) == (len(cases), sum(bool(lifted(case)) for case in cases))
