"""Seeded random graphs over every family of operators, with two dynamic sizes."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper


class RandomGraph:
    """Shapes are tuples of ints and the names "B" and "S". Values stay moderate and continuous."""

    def __init__(self, seed, steps=14):
        self.rng, self.nodes, self.weights = random.Random(seed), [], []
        width = self.rng.choice([4, 6, 8, 24, 35])
        self.inputs = {
            "x": ("B", "S", width),
            "u": self.rng.choice([("B", "S", width), ("S", 1), ("B", 4, "S")]),
        }
        self.shapes = dict(self.inputs)
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(self.nodes) < steps:
            name = self.rng.choice(list(self.shapes)[-self.rng.choice([1, 2, 20]) :])
            self.rng.choice(moves + [self.add_binary] * 3)(name, self.shapes[name])

    def model(self):
        read = {name for node in self.nodes for name in node.input}
        outputs = [
            n
            for n in self.shapes
            if n not in self.inputs and (n not in read or self.rng.random() < 0.1)
        ]
        graph = helper.make_graph(
            self.nodes,
            "random",
            [
                helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)
                for n, s in self.inputs.items()
            ],
            [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in outputs],
            self.weights,
        )
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])

    def feeds(self, **sizes):
        rng = np.random.default_rng(0)
        return {
            n: rng.standard_normal([sizes.get(d, d) for d in s], np.float32)
            for n, s in self.inputs.items()
        }

    def node(self, op, inputs, shape, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(
            np.random.default_rng(len(self.weights)).uniform(-1, 1, shape).astype(np.float32)
        )

    def fixed_axis(self, shape, least=1):
        axes = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size >= least]
        return self.rng.choice(axes) if axes else None

    def add_unary(self, x, shape):
        self.node(self.rng.choice(["Relu", "Tanh", "Neg", "Sigmoid", "Abs", "Erf"]), [x], shape)

    def add_binary(self, x, shape):
        def fits(other):
            return len(other) <= len(shape) and all(
                a in (1, b) for a, b in zip(other[::-1], shape[::-1], strict=False)
            )

        partners = [name for name, other in self.shapes.items() if fits(other)]
        partners.append(
            self.weight(
                *(n if isinstance(n, int) and self.rng.random() < 0.6 else 1 for n in shape)
            )
        )
        operands = self.rng.sample([x, self.rng.choice(partners[-3:])], 2)
        self.node(self.rng.choice(["Add", "Sub", "Mul", "Max"]), operands, shape)

    def add_transpose(self, x, shape):
        order = self.rng.sample(range(len(shape)), len(shape))
        self.node("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def add_reshape(self, x, shape):
        if isinstance(shape[-1], int) and shape[-1] % 2 == 0 and len(shape) < 5:
            tail = [2, shape[-1] // 2]
            target = self.node(
                "Concat", [self.node("Shape", [x], None, end=-1), self.constant(tail)], None, axis=0
            )
            self.node("Reshape", [x, target], [*shape[:-1], *tail])
        elif len(shape) > 2 and all(isinstance(n, int) for n in shape[-2:]):
            last = shape[-2] * shape[-1]
            self.node(
                "Reshape", [x, self.constant([0] * (len(shape) - 2) + [last])], [*shape[:-2], last]
            )

    def add_reduction(self, x, shape):
        axes = sorted(self.rng.sample(range(len(shape)), self.rng.choice([1, 1, 2])))
        op = self.rng.choice(["ReduceMean", "ReduceMax", "ReduceL2"])
        row = self.node(
            op, [x, self.constant(axes)], [1 if a in axes else n for a, n in enumerate(shape)]
        )
        if self.rng.random() < 0.6:
            self.node("Sub", [x, row], shape)

    def add_softmax(self, x, shape):
        self.node(
            self.rng.choice(["Softmax", "LogSoftmax"]),
            [x],
            shape,
            axis=self.rng.choice([-1, -1, 0, 1]),
        )

    def add_layer_norm(self, x, shape):
        if isinstance(shape[-1], int):
            self.node(
                "LayerNormalization",
                [x, self.weight(shape[-1]), self.weight(shape[-1])],
                shape,
                epsilon=0.1,
            )

    def add_concat(self, x, shape):
        partners = [name for name, other in self.shapes.items() if other == shape]
        axis = self.rng.randrange(len(shape))
        size = shape[axis] * 2 if isinstance(shape[axis], int) else f"2*{shape[axis]}"
        self.node(
            "Concat",
            [x, self.rng.choice(partners)],
            [*shape[:axis], size, *shape[axis + 1 :]],
            axis=axis,
        )

    def add_slice(self, x, shape):
        axis = self.rng.randrange(len(shape))
        start, end, step = self.rng.choice(
            [(-1, -(2**63), -1), (0, 2**63 - 1, 2), (-2, 99, 1), (0, 4, 1)]
        )
        size = shape[axis]
        size = (
            len(range(size)[start:end:step])
            if isinstance(size, int)
            else f"{size}[{start}:{end}:{step}]"
        )
        settings = [self.constant([n]) for n in (start, end, axis, step)]
        self.node("Slice", [x, *settings], [*shape[:axis], size, *shape[axis + 1 :]])

    def add_pad(self, x, shape):
        axis, mode = self.rng.randrange(len(shape)), self.rng.choice(["constant", "edge"])
        size = shape[axis] + 4 if isinstance(shape[axis], int) else f"{shape[axis]}+4"
        inputs = [x, self.constant(self.rng.choice([[1, 3], [4, 0]])), "", self.constant([axis])]
        self.node("Pad", inputs, [*shape[:axis], size, *shape[axis + 1 :]], mode=mode)

    def add_gather(self, x, shape):
        if (axis := self.fixed_axis(shape)) is not None:
            picks = [self.rng.randrange(-shape[axis], shape[axis]) for _ in range(4)]
            self.node(
                "Gather",
                [x, self.constant(picks)],
                [*shape[:axis], 4, *shape[axis + 1 :]],
                axis=axis,
            )

    def add_expand(self, x, shape):
        if len(shape) < 4:
            self.node("Expand", [x, self.constant([3] + [1] * len(shape))], [3, *shape])

    def add_pool(self, x, shape):
        if len(shape) == 3:
            self.node(
                self.rng.choice(["MaxPool", "AveragePool"]),
                [x],
                shape,
                kernel_shape=[3],
                pads=[1, 1],
            )

    def add_matmul(self, x, shape):
        if isinstance(shape[-1], int):
            self.node("MatMul", [x, self.weight(shape[-1], 8)], [*shape[:-1], 8])


class RandomProducts(RandomGraph):
    """About every third step is a product, a convolution or attention."""

    def add_dense(self, x, shape):
        if isinstance(shape[-1], int):
            width = self.rng.choice([shape[-1], 6, 40])
            product = self.node("MatMul", [x, self.weight(shape[-1], width)], [*shape[:-1], width])
            self.node("Tanh", [product], self.shapes[product])

    add_more_dense = add_yet_more_dense = add_dense

    def add_attention(self, x, shape):
        if not isinstance(shape[-1], int):
            return
        key, value = self.rng.choices(
            [n for n, other in self.shapes.items() if other == shape], k=2
        )
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        turned = self.node("Transpose", [key], None, perm=order)
        scores = self.node("Tanh", [self.node("MatMul", [x, turned], None)], None)
        escapes = (*shape[:-1], shape[-2]) if self.rng.random() < 0.2 else None
        self.node("MatMul", [self.node("Softmax", [scores], escapes), value], shape)

    def add_conv(self, x, shape):
        if len(shape) in (3, 4) and isinstance(channels := shape[1], int):
            groups, taps = self.rng.choice([1, 1, channels]), self.rng.choice([1, 3])
            filters, rank = self.rng.choice([1, 3]) * channels, len(shape) - 2
            inputs = [
                x,
                self.weight(filters, channels // groups, *[taps] * rank),
                self.weight(filters),
            ]
            result = (shape[0], filters, *shape[2:])
            self.node("Conv", inputs, result, group=groups, pads=[taps // 2] * 2 * rank)

    add_more_conv, add_more_attention = add_conv, add_attention
