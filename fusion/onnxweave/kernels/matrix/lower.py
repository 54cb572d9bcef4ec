"""The parts of a region that hold a product, as nests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from onnx_ir import DataType

from onnxweave.kernels.indexing import offset_of
from onnxweave.kernels.loops import (
    Axis,
    Index,
    Literal,
    Nest,
    Shape,
    Store,
    Value,
)
from onnxweave.kernels.matrix.nests import AttentionNest, MatrixNest, ProductNest, accumulator
from onnxweave.kernels.matrix.routes import follow
from onnxweave.kernels.operators.base import Kind
from onnxweave.kernels.operators.products import Product, StackedMatMul
from onnxweave.kernels.region import Part, Region, Step
from onnxweave.kernels.trace import Tracer
from onnxweave.sizes import Size, loop_index


def lower_product(region: Region, part: Part) -> MatrixNest:
    product = _Lowering(region, part)
    stores = product.stores(accumulator(product.operator.dtype))
    if part.attention:
        return product.attention(stores)
    left, right = product.factors()
    return ProductNest(
        *product.axes,
        product.depth,
        left,
        right,
        stores,
        region.target,
        part.setting,
        product.weights,
        product.partner(),
        part.norm.form if part.norm else None,
        products=sum(one.product is not None for one in region.parts),
        is_alone=len(region.parts) == 1,
    )


def lower_remainder(region: Region, part: Part) -> Nest:
    """An input of a Concat that no product supplies, copied to its place beside those that do."""
    move = part.routes[0].moves[0]
    shape = region.steps[move.step].operator.operand(move.position).shape
    axes = [_axis(f"i{number}", extent) for number, extent in enumerate(shape)]
    index = tuple(axis.position for axis in axes)
    stores = _stores(region, part, Tracer(region, _other_products(region)), index, shape)
    return Nest(tuple(axis for axis in axes if axis.extent != 1), stores, setting=part.setting)


class _Lowering:
    def __init__(self, region: Region, part: Part) -> None:
        assert part.product is not None
        self._region, self._part, self._step = region, part, region.steps[part.product]
        self.operator = _product(self._step)
        if part.attention:
            self.operator = StackedMatMul.of(self.operator)
        problem = self.operator.problem
        self.axes = _axis("b", problem.batch), _axis("m", problem.rows), _axis("n", problem.columns)
        self.depth = _axis("depth", problem.depth)
        self._index = self.operator.output_index(*(axis.position for axis in self.axes))

    @property
    def weights(self) -> Value | None:
        """A convolution's filters, or a right operand that the whole batch shares."""
        left, right = self.factors()
        return left if self.operator.side(1) == 0 else right if self.axes[0].extent == 1 else None

    def factors(self) -> tuple[Value, Value]:
        """Without a norm that the tiled kernel applies by itself."""
        step, norm = self._step, self._part.norm
        step = replace(step, inputs=(norm.source, *step.inputs[1:])) if norm else step
        read = Tracer(self._region).reader(step)
        return self.operator.factors(read, self._index, self.depth.position)

    def stores(self, total: Value) -> tuple[Store, ...]:
        """Whatever index they read the product at, the planner has seen to it that it is ours."""
        region, given = self._region, _other_products(self._region)
        given[self._step.outputs[0]] = self._finished(self._step, self.operator, total)
        if self._part.partner is not None:
            step = region.steps[self._part.partner]
            given[step.outputs[0]] = self._finished(
                step, _product(step), accumulator(total.dtype, 1)
            )
        return _stores(region, self._part, Tracer(region, given), self._index, self.operator.shape)

    def partner(self) -> Value | None:
        """The right operand of the part's second product."""
        if self._part.partner is None:
            return None
        step = self._region.steps[self._part.partner]
        read = Tracer(self._region).reader(step)
        return _product(step).factors(read, self._index, self.depth.position)[1]

    def _finished(self, step: Step, operator: Product, total: Value) -> Callable[[Index], Value]:
        result = operator.finish(Tracer(self._region).reader(step), self._index, total)
        return lambda _: result

    def attention(self, stores: tuple[Store, ...]) -> AttentionNest:
        """Traces back from the weights of the values to the softmax, and from there to Q and K."""
        region, attention = self._region, self._part.attention
        assert attention is not None
        first, softmax = region.steps[attention.product], region.steps[attention.softmax]
        scoring, plain = _product(first), Tracer(region).reader(first)
        feature = _axis("feature", scoring.problem.depth)
        factors: list[tuple[Value, Value]] = []
        scores: list[Value] = []

        def product(index: Index) -> Value:
            factors.append(scoring.factors(plain, index, feature.position))
            return scoring.finish(plain, index, accumulator(scoring.dtype))

        def weight(index: Index) -> Value:
            scores.append(tracer.reader(softmax)(0, index))
            return scores[-1]

        tracer = Tracer(region, {first.outputs[0]: product, softmax.outputs[0]: weight})
        read = tracer.reader(self._step)
        _, values = self.operator.factors(read, self._index, self.depth.position)
        return AttentionNest(
            *self.axes,
            key=self.depth,
            feature=feature,
            queries=factors[0][0],
            keys=factors[0][1],
            score=scores[0],
            values=values,
            zeroes_nan=attention.zeroes_nan,
            band=attention.band,
            stores=stores,
            target=region.target,
            setting=self._part.setting,
        )


def _stores(
    region: Region, part: Part, tracer: Tracer, index: Index, shape: Shape
) -> tuple[Store, ...]:
    stores = []
    for route in part.routes:
        kind = region.tensors[route.tensor]
        at, arrives = follow(region, route, index, shape)
        value = tracer.element(route.tensor, at)
        stores.append(Store(route.tensor, offset_of(at, kind.shape), value, arrives))
    return tuple(stores)


def _other_products(region: Region) -> dict[int, Callable[[Index], Value]]:
    """They lie behind sides of a Concat that are never taken, because other kernels store those."""

    def unreached(dtype: DataType) -> Callable[[Index], Value]:
        return lambda _: Literal(dtype, 0)

    steps = (step for step in region.steps if step.operator.kind is Kind.MATRIX)
    return {step.outputs[0]: unreached(step.operator.dtype) for step in steps}


def _product(step: Step) -> Product:
    assert isinstance(step.operator, Product)
    return step.operator


def _axis(name: str, extent: Size) -> Axis:
    return Axis(loop_index(name, extent), extent)
