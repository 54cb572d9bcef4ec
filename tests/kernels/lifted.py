"""A whole graph as one region, whatever the planner would make of it."""

import functools
import re

import numpy as np
import onnx_ir as ir

import onnxweave
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.kernels.generate import ENTRY
from onnxweave.kernels.lower import scratch_bytes
from onnxweave.kernels.variants import variants
from onnxweave.passes.simplify import simplify
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import lift
from tests.kernels.exact import model_of


class Lifted:
    """The outputs are `y`, and `z` if there is one. `dims` are the typical sizes."""

    def __init__(self, inputs, body, opset=21, **dims):
        outputs = [name for name in "yz" if re.search(rf"{name}(, z)? = ", body)]
        self.model, self.dims = model_of(inputs, body, outputs, opset), dims
        model = ir.from_proto(self.model)
        graph = self._graph = model.graph
        simplify(model, self.shapes())
        facts = self._facts = KernelFacts.under(graph, self.shapes(), None)
        nodes = tuple(
            node
            for node in graph
            if node.outputs[0] not in facts.constant and node.outputs[0] not in facts.on_host
        )
        self.site = lift(Group(nodes, tuple(graph.outputs), nodes, (0,) * len(nodes)), facts)
        self.region = self.site.region

    @functools.cached_property
    def launches(self):
        return variants(self.region)

    def shapes(self, **dims):
        dims = {**self.dims, **dims}
        return {
            value.name: [d if isinstance(d, int) else dims[d.value] for d in value.shape]
            for value in self._graph.inputs
        }

    def evaluator(self, shapes):
        return self.site.evaluator(self._facts.case(shapes))

    def sources(self, at, general):
        """Those of each launch that has blocks. `general` is for all launches, or for each."""
        flags = [general] * len(self.launches) if isinstance(general, bool) else general
        chosen = (
            launch[-1] if flag else next(v for v in launch if at(v.condition))
            for launch, flag in zip(self.launches, flags, strict=True)
        )
        return list(filter(None, ([s for s in v.sources if at(s.blocks)] for v in chosen)))

    def work(self, general=False, **dims):
        at = self.evaluator(self.shapes(**dims))
        return [[s.work.map_sizes(at) for s in launch] for launch in self.sources(at, general)]

    def run(self, feeds, general=False):
        """In the emulator, on buffers full of NaN."""
        region, at = self.region, self.evaluator({name: a.shape for name, a in feeds.items()})
        assert all(at(condition) for condition, _ in region.conditions())
        arrays = [
            v.const_value.numpy() if v.const_value else feeds[v.name] for v in self.site.inputs
        ]
        tensors = dict(enumerate(arrays[: region.input_count]))
        for number in region.outputs:
            kind = region.tensors[number]
            tensors[number] = np.empty([*map(at, kind.shape)], kind.dtype.numpy())
            tensors[number].reshape(-1).view(np.uint8)[:] = 255
        for number, size in enumerate(scratch_bytes(region), len(region.tensors)):
            tensors[number] = np.full(at(size), 255, np.uint8)
        for source in (source for launch in self.sources(at, general) for source in launch):
            ptx = compile_ptx(source.text, source.arch)
            kernel = onnxweave.Kernel(ptx, ENTRY, (at(source.blocks),), (source.threads,))
            scalars = [np.dtype(f"u{b // 8}").type(at(v) % 2**b) for v, b in source.scalars]
            onnxweave.emulate(kernel, *(tensors[number] for number in source.tensors), *scalars)
        results = dict(zip(self.site.outputs, region.outputs, strict=True))
        return [tensors[results[value]] for value in self._graph.outputs]
