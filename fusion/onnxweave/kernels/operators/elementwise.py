"""Operators that compute each element from the same element of their inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import ALL, BOOLS, FLOATS, HALVES, INTEGERS, NUMBERS, memory_type
from onnxweave.kernels.instructions import instructions
from onnxweave.kernels.loops import Index, Literal, Shape, TensorType, Value, compute
from onnxweave.kernels.operators.base import Kind, Operator, Read, broadcast_shapes
from onnxweave.sizes import Size


class Pointwise(Operator):
    kind = Kind.POINTWISE

    def result_type(self) -> DataType:
        return self.x.dtype

    def combine(self, *values: Value) -> Value:
        raise NotImplementedError

    def infer(self) -> Sequence[TensorType]:
        shapes = [self.operand(position).shape for position in self.data_positions()]
        return [TensorType(self.result_type(), broadcast_shapes(*shapes))]

    def broadcasts(self) -> Iterator[tuple[Shape, Shape]]:
        return ((self.operand(position).shape, self.shape) for position in self.data_positions())

    def element(self, read: Read, index: Index, output: int) -> Value:
        operands = []
        for position in self.data_positions():  # A generator would be a frame more: see `Tracer`.
            operands.append(self.read_broadcast(read, position, index))
        return self.combine(*operands)


@dataclass(frozen=True)
class Formula:
    """`template` takes the inputs, then the attributes named in `defaults`. See prelude.cuh."""

    template: str
    types: frozenset[DataType] = FLOATS
    defaults: Mapping[str, float] = field(default_factory=dict)
    result: DataType | None = None
    variadic: bool = False


def _predicate(template: str, types: frozenset[DataType]) -> Formula:
    return Formula(template, types, result=DataType.BOOL)


_LIBRARY_FUNCTIONS = (
    *("Exp", "Log", "Sqrt", "Erf", "Ceil", "Floor", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)

FORMULAS: Mapping[str, Formula] = {
    **{op: Formula(op.lower() + "({0})") for op in _LIBRARY_FUNCTIONS},
    "Add": Formula("add({0}, {1})", NUMBERS),
    "Sub": Formula("subtract({0}, {1})", NUMBERS),
    "Mul": Formula("multiply({0}, {1})", NUMBERS),
    "Div": Formula("{0} / {1}", NUMBERS),
    "Sum": Formula("add({0}, {1})", NUMBERS, variadic=True),
    "Max": Formula("larger({1}, {0})", NUMBERS, variadic=True),
    "Min": Formula("smaller({1}, {0})", NUMBERS, variadic=True),
    "Neg": Formula("negate({0})", NUMBERS),
    "Abs": Formula("magnitude({0})", NUMBERS),
    "Round": Formula("rint({0})"),
    "Reciprocal": Formula("1 / {0}"),
    "Relu": Formula("{0} < 0 ? {T}(0) : {0}", NUMBERS),
    "LeakyRelu": Formula("{0} < 0 ? {1} * {0} : {0}", defaults={"alpha": 0.01}),
    "PRelu": Formula("{0} < 0 ? multiply({1}, {0}) : {0}", NUMBERS),
    "ThresholdedRelu": Formula("{0} > {1} ? {0} : {T}(0)", defaults={"alpha": 1.0}),
    "Elu": Formula("{0} < 0 ? {1} * expm1({0}) : {0}", defaults={"alpha": 1.0}),
    # Adding 0 turns -0 into +0, which these two give in ORT.
    "Celu": Formula("{0} > 0 ? {0} : {1} * expm1({0} / {1}) + 0", defaults={"alpha": 1.0}),
    "Selu": Formula(
        "{2} * ({0} > 0 ? {0} : {1} * expm1({0}) + 0)",
        defaults={"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
    ),
    "Sigmoid": Formula("sigmoid({0})"),
    "HardSigmoid": Formula("unit_clamp({1} * {0} + {2})", defaults={"alpha": 0.2, "beta": 0.5}),
    "HardSwish": Formula("{0} * unit_clamp({0} * {T}(1.0 / 6) + {T}(0.5))"),
    "Swish": Formula("{0} * sigmoid({1} * {0})", defaults={"alpha": 1.0}),
    "Softplus": Formula("softplus({0})"),
    "Softsign": Formula("{0} / (1 + fabs({0}))"),
    "Mish": Formula("{0} * tanh(softplus({0}))"),
    "Shrink": Formula(
        "{0} < -{1} ? {0} + {2} : {0} > {1} ? {0} - {2} : {T}(0)",
        defaults={"lambd": 0.5, "bias": 0.0},
    ),
    "Equal": _predicate("{0} == {1}", ALL),
    "Less": _predicate("{0} < {1}", NUMBERS),
    "LessOrEqual": _predicate("{0} <= {1}", NUMBERS),
    "Greater": _predicate("{0} > {1}", NUMBERS),
    "GreaterOrEqual": _predicate("{0} >= {1}", NUMBERS),
    "IsNaN": _predicate("{0} != {0}", FLOATS),
    "IsInf": Formula(
        "isinf({0}) && ({0} < 0 ? {1} : {2}) != 0",
        defaults={"detect_negative": 1, "detect_positive": 1},
        result=DataType.BOOL,
    ),
    "Not": Formula("!{0}", BOOLS),
    "And": Formula("{0} & {1}", BOOLS),
    "Or": Formula("{0} | {1}", BOOLS),
    "Xor": Formula("{0} != {1}", BOOLS),
    "BitwiseNot": Formula("~{0}", INTEGERS),
    "BitwiseAnd": Formula("{0} & {1}", INTEGERS),
    "BitwiseOr": Formula("{0} | {1}", INTEGERS),
    "BitwiseXor": Formula("{0} ^ {1}", INTEGERS),
    "com.microsoft.BiasAdd": Formula("{0} + {1} + {2}"),
    "com.microsoft.Gelu": Formula("gelu({0})"),
    "com.microsoft.BiasGelu": Formula("gelu({0} + {1})"),
    "com.microsoft.QuickGelu": Formula("{0} * sigmoid({1} * {0})", defaults={"alpha": 1.702}),
}


class Tabled(Pointwise):
    """Any operator of `FORMULAS`."""

    @classmethod
    def input_types(cls, name: str) -> frozenset[DataType]:
        return FORMULAS[name].types

    def result_type(self) -> DataType:
        return FORMULAS[self.name].result or self.x.dtype

    def cost(self) -> Size:
        return max(instructions(FORMULAS[self.name].template), 1)

    def combine(self, *values: Value) -> Value:
        formula = FORMULAS[self.name]
        if formula.variadic:
            return reduce(lambda a, b: compute(formula.template, a, b), values)
        settings = (
            Literal(self.x.dtype, self.attributes.get(name, default))
            for name, default in formula.defaults.items()
        )
        return compute(formula.template, *values, *settings, dtype=self.dtype)


class Sign(Pointwise):
    types = NUMBERS

    def combine(self, *values: Value) -> Value:
        # ONNX is silent on NaN. ORT keeps it, except in the half types.
        rest = "{T}(0)" if self.dtype in HALVES else "{0} == 0 ? {T}(0) : {0}"
        return compute("{0} > 0 ? {T}(1) : {0} < 0 ? {T}(-1) : " + rest, *values)


class Mean(Pointwise):
    types = FLOATS

    def combine(self, *values: Value) -> Value:
        total = reduce(lambda a, b: compute("{0} + {1}", a, b), values)
        return compute("{0} / {1}", total, Literal(self.dtype, len(values)))


class Gelu(Pointwise):
    """Also com.microsoft's FastGelu, which may add a bias first."""

    types = FLOATS

    def cost(self) -> Size:
        return 30

    def combine(self, *values: Value) -> Value:
        exact = self.name == "Gelu" and self.attributes.get("approximate", "none") == "none"
        argument = "{0} + {1}" if len(values) > 1 else "{0}"
        return compute(f"{'gelu' if exact else 'tanh_gelu'}({argument})", *values)


class Pow(Pointwise):
    types = NUMBERS
    _SHORTCUTS: Mapping[float, str] = {
        1: "{0}",
        2: "multiply({0}, {0})",
        3: "multiply(multiply({0}, {0}), {0})",
    }

    def cost(self) -> Size:
        exponent = self.operand(1).contents
        return 2 if exponent is not None and set(exponent) <= set(self._SHORTCUTS) else 60

    def combine(self, *values: Value) -> Value:
        base, exponent = values
        if isinstance(exponent, Literal) and exponent.number in self._SHORTCUTS:
            return compute(self._SHORTCUTS[exponent.number], base)
        # As a float, a wider exponent might turn from odd to even, or become whole.
        is_float = exponent.dtype in FLOATS - {DataType.DOUBLE} or (
            isinstance(exponent, Literal)
            and abs(exponent.number) < 2**16
            and not exponent.number % 2**-8
        )
        if base.dtype in FLOATS and is_float:
            return compute("pow({0}, {T}({1}))", base, exponent)
        if base.dtype in FLOATS or exponent.dtype in FLOATS:
            return compute("convert<{T}>(pow(double({0}), double({1})))", base, exponent)
        return compute("integer_power({0}, i64({1}))", base, exponent)


class Mod(Pointwise):
    types = NUMBERS

    def cost(self) -> Size:
        return 30

    def combine(self, *values: Value) -> Value:
        truncated = "fmod({0}, {1})" if self.dtype in FLOATS else "{T}({0} % {1})"
        if self.attributes.get("fmod", 0):
            return compute(truncated, *values)
        return compute(f"floored_remainder({truncated}, {{1}})", *values)


class BitShift(Pointwise):
    types = frozenset({DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64})

    def combine(self, *values: Value) -> Value:
        shift = "<<" if self.attributes.get("direction") == "LEFT" else ">>"
        return compute("{1} < 8 * sizeof({T}) ? {0} " + shift + " {1} : 0", *values)


class Where(Pointwise):
    def result_type(self) -> DataType:
        return self.operand(1).dtype

    def combine(self, *values: Value) -> Value:
        return compute("{0} ? {1} : {2}", *values, dtype=self.dtype)


class Clip(Pointwise):
    types = NUMBERS

    def combine(self, *values: Value) -> Value:
        given = dict(zip(self.data_positions(), values, strict=True))
        result = values[0]
        for position, name, comparison, sign in ((1, "min", "<", -1), (2, "max", ">", 1)):
            if position not in given and self.dtype in FLOATS:  # An infinity is clipped even so.
                widest = (self.dtype if self.opset >= 11 else DataType.FLOAT).max
                bound = self.attributes.get(name, sign * float(widest))
                given[position] = Literal(self.dtype, bound)
            if position in given:
                result = compute(
                    f"{{0}} {comparison} {{1}} ? {{1}} : {{0}}", result, given[position]
                )
        return result


class Cast(Pointwise):
    def result_type(self) -> DataType:
        if self.attributes.get("to") not in ALL:
            raise Unsupported("no kernel handles the type that it casts to")
        return DataType(self.attributes["to"])

    def combine(self, *values: Value) -> Value:
        return cast(values[0], self.dtype)


def cast(value: Value, dtype: DataType) -> Value:
    if dtype in HALVES:  # Held as a float, but rounded: the model asked for it.
        return compute(f"float({memory_type(dtype)}(float({{0}})))", value, dtype=dtype)
    return compute("convert<{T}>({0})", value, dtype=dtype)
