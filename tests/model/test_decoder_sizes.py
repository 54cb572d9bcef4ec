from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxweave
from models.decoders import FAMILIES, write_decoder
from onnxweave.model.input_shapes import resolve_inputs
from onnxweave.verification.samples import other_samples, typical_samples

LONG = replace(FAMILIES["llama"], layers=1, context=8192)
PAST = "past_key_values.0.key"


def inputs_of(path, **options):
    return resolve_inputs(ir.load(path).graph, onnxweave.Options(**options))


def steps(cases):
    """The batch, the new tokens, the mask's length and the cache's."""
    return [(*c["input_ids"], c["attention_mask"][1], c[PAST][2]) for c in cases]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_decoder(LONG, tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(1, 1, 129, 129), (1, 1, 4097, 4097), (1, 512, 512, 512)]),
        ({"static": True}, [(1, 1, 129, 129)]),
        ({"dims": {"batch_size": 4}}, [(4, 1, 129, 129), (4, 1, 4097, 4097), (4, 512, 512, 512)]),
        ({"dims": {"sequence_length": 7}}, [(1, 7, 7, 7)]),
        ({"shapes": {"input_ids": (2, 1)}}, [(2, 1, 129, 129), (2, 1, 4097, 4097)]),
        ({"dims": {"past_sequence_length": [50, 0]}}, [(1, 1, 51, 50), (1, 512, 512, 0)]),
        ({"dims": {"total_sequence_length": 300}}, [(1, 1, 300, 300)]),
        ({"dims": {"total_sequence_length": 30, "past_sequence_length": 99}}, [(1, 1, 30, 99)]),
    ],
)
def test_what_is_not_given_fits_what_is(llama, options, expected):
    cases = inputs_of(llama, **options).cases
    assert steps(cases) == expected
    assert {case[PAST][3] for case in cases} == {LONG.head_size}


def test_a_cache_that_slides_has_the_windows_length_and_the_tables_are_the_limit(tmp_path):
    inputs = inputs_of(write_decoder(replace(FAMILIES["gemma2"], context=300), tmp_path))
    assert steps(inputs.cases) == [(1, 1, 129, 40), (1, 1, 300, 40), (1, 300, 300, 40)]
    assert [case["past_key_values.1.key"][2] for case in inputs.cases] == [129, 300, 300]


def test_the_far_sizes_are_steps_that_the_model_can_take(llama):
    found = [step for growing in inputs_of(llama).far_cases() for step in steps(growing)]
    assert {(4096, 1, 129, 129), (1, 1, 4096, 4096), (8, 512, 512, 512)} <= set(found)
    assert all(new <= total == cache for _, new, total, cache in found)
    assert all(batch == 1 or new in (1, total) for batch, new, total, _ in found)


def test_samples_have_valid_lengths_which_differ_within_a_batch(llama):
    inputs = inputs_of(llama)
    assert next(typical_samples(inputs))["attention_mask"].all()
    other = next(other_samples(inputs))
    assert other["attention_mask"].sum(1).tolist() == [78, 43, 8]
    assert (np.diff(other["attention_mask"]) <= 0).all()
    assert other[PAST].shape[2] == 77
    assert other["input_ids"].max() == LONG.vocabulary - 1


def test_estimate_has_the_same_defaults(llama):
    cases = [case["shapes"] for case in onnxweave.estimate(llama)["cases"]]
    assert steps(cases) == steps(inputs_of(llama).cases)


def test_lengths_that_are_inputs_get_valid_values():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float[B, S, 256] qkv, float[B, 1, P, D] k, float[B, 1, P, D] v, int32[B] a, int32 b)
            => (y, k2, v2) {
            y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
                qkv, "", "", k, v, a, b)
        }""")
    inputs = resolve_inputs(ir.serde.deserialize_graph(model.graph), onnxweave.Options())
    feeds = next(typical_samples(inputs))
    assert (feeds["k"].shape, feeds["a"].tolist(), feeds["b"]) == ((1, 1, 129, 64), [128], 129)
