"""Which of ORT's operators a launch plan may invoke, and what `CreateOp` must be told of them.

`CreateOp` consults no schema, so it needs the operator's own version, its attributes' defaults and
its type constraints. The kernels are listed here because ORT's registry cannot be read without the
CUDA provider's libraries, and because a model is often made on another machine than it runs on.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from onnx import AttributeProto, TensorProto, helper

from onnxweave.errors import Error
from onnxweave.runtime.ort import ort
from onnxweave.runtime.plan import Attribute, HostOperand, Invoke

CONTRIB = "com.microsoft"
# ONNX's operators with the channels last, in their weights too. ORT's own take such weights only
# if they can pack them beforehand, so the runtime asks cuDNN itself.
CUDNN = "cudnn"

_FP32, _FP16, _BF16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
_FP64 = TensorProto.DOUBLE

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Kernels:
    """The CUDA provider's kernels for one operator."""

    since: Mapping[int, int]  # For each type of the first input, the first version that has it.
    last: int  # The last version of the operator that has kernels.
    constraints: tuple[tuple[str, int], ...] = (("T", 0),)  # Each with an input of that type.
    host_inputs: frozenset[int] = frozenset()  # Those that it reads on the CPU.
    most_inputs: int | None = None


KERNELS: Mapping[tuple[str, str], Kernels] = {
    ("", "MatMul"): Kernels({_FP32: 1, _FP16: 1, _FP64: 1, _BF16: 13}, 13),
    ("", "Gemm"): Kernels({_FP32: 7, _FP16: 7, _FP64: 7, _BF16: 13}, 13),
    ("", "Conv"): Kernels({_FP32: 1, _FP16: 1, _FP64: 1, _BF16: 22}, 22),
    ("", "Softmax"): Kernels({_FP32: 1, _FP16: 1, _FP64: 1, _BF16: 13}, 13),
    ("", "LogSoftmax"): Kernels({_FP32: 1, _FP16: 1, _FP64: 1}, 13),
    ("", "Attention"): Kernels({_FP32: 23, _FP16: 23, _BF16: 23}, 24, (("T1", 0),)),
    (CUDNN, "Conv"): Kernels({_FP32: 1, _FP16: 1}, 1, most_inputs=2),
    (CUDNN, "ConvTranspose"): Kernels({_FP32: 1, _FP16: 1}, 1, most_inputs=2),
    (CONTRIB, "FusedMatMul"): Kernels({_FP32: 1, _FP16: 1, _FP64: 1, _BF16: 1}, 1),
    (CONTRIB, "Attention"): Kernels({_FP32: 1, _FP16: 1, _BF16: 1}, 1, host_inputs=frozenset({6})),
    (CONTRIB, "MultiHeadAttention"): Kernels(
        {_FP32: 1, _FP16: 1, _BF16: 1}, 1, host_inputs=frozenset({8})
    ),
    # With a fourth input it asks its node for that one's type, and `CreateOp` has left it null.
    (CONTRIB, "MatMulNBits"): Kernels(
        {_FP32: 1, _FP16: 1, _BF16: 1}, 1, (("T1", 0),), most_inputs=3
    ),
    (CONTRIB, "SkipSimplifiedLayerNormalization"): Kernels({_FP32: 1, _FP16: 1, _BF16: 1}, 1),
    (CONTRIB, "GroupQueryAttention"): Kernels(
        {_FP16: 1, _BF16: 1}, 1, (("T", 0), ("T_CACHE", 3)), frozenset({6})
    ),
}


def can_invoke(
    op_type: str,
    domain: str,
    version: int,
    input_dtypes: Sequence[int | None],
    on_host: Collection[int] = (),
) -> bool:
    """Whether a plan can run this operator on the CUDA provider, at the model's opset `version`.

    None stands for an omitted input. `on_host` has the inputs that are given as a `HostOperand`.
    """
    kernels, schema = KERNELS.get((domain, op_type)), _schema(op_type, domain, version)
    given = {number: dtype for number, dtype in enumerate(input_dtypes) if dtype}
    if not (kernels and schema and given.get(0) in kernels.since):
        return False
    if kernels.most_inputs and max(given) >= kernels.most_inputs:
        return False
    has_version = kernels.since[given[0]] <= schema.version <= kernels.last
    return has_version and set(on_host) == given.keys() & kernels.host_inputs


def completed(step: Invoke) -> Invoke:
    """`step` as `CreateOp` and `InvokeOp` take it."""
    kernels = KERNELS.get((step.domain, step.op_type))
    schema = _schema(step.op_type, step.domain, step.version)
    if not kernels or not schema:
        raise Error(f"a launch plan cannot invoke {step.op_type} at opset {step.version}")
    for number, operand in enumerate(step.inputs):
        if operand and isinstance(operand, HostOperand) != (number in kernels.host_inputs):
            place = "CPU" if number in kernels.host_inputs else "GPU"
            raise Error(f"{step.op_type} reads its input {number} on the {place}")
    if None in (outputs := _without_trailing_gaps(step.outputs)):  # ORT would follow the null.
        raise Error(f"a launch plan can omit only the last outputs of {step.op_type}")
    return replace(
        step,
        version=schema.version,
        attributes={
            name: _as_floats(value) if name in schema.floats else value
            for name, value in {**schema.defaults, **step.attributes}.items()
        },
        inputs=_without_trailing_gaps(step.inputs),
        outputs=outputs,
    )


def type_constraints(step: Invoke) -> list[tuple[str, int]]:
    """Those that tell its kernels apart. An omitted input counts as of the first one's type."""
    types = {
        n: int(operand.tensor.element_type) for n, operand in enumerate(step.inputs) if operand
    }
    constraints = KERNELS[step.domain, step.op_type].constraints
    return [(name, types.get(number, types[0])) for name, number in constraints]


def _as_floats(value: Attribute) -> Attribute:
    """A kernel takes its default in place of an attribute of the wrong type."""
    return tuple(map(float, value)) if isinstance(value, tuple) else float(value)


def _without_trailing_gaps(items: tuple[_Item | None, ...]) -> tuple[_Item | None, ...]:
    return items[: max((n + 1 for n, item in enumerate(items) if item), default=0)]


@dataclass(frozen=True)
class _Schema:
    version: int
    defaults: Mapping[str, Attribute]
    floats: frozenset[str]  # The attributes that are.


@functools.cache
def _schema(op_type: str, domain: str, opset: int) -> _Schema | None:
    """As this ORT has it, which may differ from the `onnx` package's."""
    domain = "" if domain == CUDNN else domain
    known = (schema for schema in _schemas() if (schema.name, schema.domain) == (op_type, domain))
    earlier = {schema.since_version: schema for schema in known if schema.since_version <= opset}
    if not earlier:
        return None
    attributes = earlier[max(earlier)].attributes
    defaults = (AttributeProto.FromString(a._default_value) for a in attributes.values())
    kinds = AttributeProto.FLOAT, AttributeProto.FLOATS
    return _Schema(
        max(earlier),
        {default.name: attribute_value(default) for default in defaults if default.name},
        frozenset(name for name, attribute in attributes.items() if int(attribute.type) in kinds),
    )


@functools.cache
def _schemas() -> list[Any]:
    return list(ort.capi.onnxruntime_pybind11_state.get_all_operator_schema())


def attribute_value(attribute: AttributeProto) -> Attribute:
    """A node's attribute as an `Invoke` takes it."""
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode()
    return tuple(value) if isinstance(value, list) else value
