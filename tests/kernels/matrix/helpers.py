"""Runs a model that is one group straight in the emulator, which is quicker than optimising it."""

import copy
import functools
from dataclasses import replace

import numpy as np
import onnx_ir as ir

import onnxweave
from onnxweave.analysis.facts import Facts
from onnxweave.cost.gpus import target_of
from onnxweave.cost.work import Unit
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.kernels.generate import ENTRY
from onnxweave.kernels.lower import scratch_bytes
from onnxweave.kernels.matrix.offers import Offers
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.matrix.tiles import TILES, Schedule
from onnxweave.kernels.settings import tuned
from onnxweave.kernels.variants import variants
from onnxweave.model.editor import Editor
from onnxweave.passes.channels_last import find_stretches, move_stretches
from onnxweave.passes.simplify import simplify
from onnxweave.planner.groups import find_groups
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.policy import Policy
from onnxweave.planner.regions import lift
from tests.helpers import parse, stock

# Rounding errors of half a unit in the last place, in the operands and in the result.
TOLERANCES = {"float": 2e-5, "tf32": 2e-3, "float16": 3e-3, "bfloat16": 2.5e-2}


class Kernels:
    """`text` has {T} for the type. The right answer is ORT's in fp32, on the same inputs."""

    counters = ()

    def __init__(
        self,
        text,
        kind="float",
        dims=None,
        opset=17,
        tf32=False,
        has_mma=True,
        multiprocessors=0,
        weights=None,
        channels_last=False,
    ):
        self._tolerance = TOLERANCES["tf32" if tf32 else kind]
        dtype = ir.DataType[kind.upper()].numpy()
        own = {n: a if a.dtype == np.uint8 else a.astype(dtype) for n, a in (weights or {}).items()}
        wide = {n: a if a.dtype == np.uint8 else a.astype(np.float32) for n, a in own.items()}
        self._reference = stock(parse(text.replace("{T}", "float"), opset, **wide))
        model = ir.from_proto(parse(text.replace("{T}", kind), opset, **own))
        self._graph, self.dims = model.graph, dims or {}
        simplify(model, self._shapes(self.dims))
        if channels_last:
            known = Facts.of(model.graph, self._shapes(self.dims))
            own = Policy("own", False, (), ())
            move_stretches(find_stretches(model.graph, known, own), known, Editor(model))
            simplify(model, self._shapes(self.dims))
        gpu = target_of("sm_90" if has_mma else "sm_75", multiprocessors=multiprocessors)
        facts = KernelFacts.under(self._graph, self._shapes(self.dims), MatrixOptions(gpu, tf32))
        found = find_groups(self._graph, facts, {})
        left = [n for n in found.skipped if n.outputs[0] not in facts.on_host]
        assert len(found.groups) == 1 and not left, [found.skipped[node] for node in left]
        self._facts = facts
        self.site = lift(found.groups[0], facts)

    def tuned(self, setting, part=0):
        other = copy.copy(self)
        other.site = replace(self.site, region=tuned(self.site.region, {part: setting}))
        vars(other).pop("launches", None)
        return other

    @functools.cached_property
    def launches(self):
        return variants(self.site.region)

    @property
    def text(self):
        """The generated part of the best kernels."""
        sources = (source for launch in self.launches for source in launch[0].sources)
        return "".join(source.text.partition('extern "C"')[2] for source in sources)

    def feeds(self, dims):
        rng = np.random.default_rng(0)
        return {
            value.name: rng.random(shape) < 0.7
            if value.dtype == ir.DataType.BOOL
            else rng.standard_normal(shape).astype(value.dtype.numpy())
            for value, shape in zip(self._graph.inputs, self._shapes(dims).values(), strict=True)
        }

    def calls(self, feeds, general=False, tight=False):
        """Each kernel that the runtime would launch, with its arguments, and then the outputs."""
        site, region = self.site, self.site.region
        arrays = [v.const_value.numpy() if v.const_value else feeds[v.name] for v in site.inputs]
        at = site.evaluator(self._facts.case({name: a.shape for name, a in feeds.items()}))
        assert all(at(condition) for condition, _ in region.conditions())
        tensors = dict(enumerate(arrays[: region.input_count]))
        for number in region.outputs:
            kind = region.tensors[number]
            tensors[number] = np.full([*map(at, kind.shape)], np.nan, kind.dtype.numpy())
        for number, size in enumerate(scratch_bytes(region), len(region.tensors)):
            tensors[number] = np.full(at(size), 255, np.uint8)
        calls = []
        for launch in self.launches:
            variant = launch[-1] if general else next(v for v in launch if at(v.condition))
            for source in (
                s for s in (variant.tight if tight else variant).sources if at(s.blocks)
            ):
                ptx, shape = compile_ptx(source.text, source.arch), (source.threads,)
                kernel = onnxweave.Kernel(
                    ptx, ENTRY, (at(source.blocks),), shape, source.shared_bytes
                )
                arrays = [tensors[number] for number in source.tensors]
                if source.counters:
                    self.counters = np.zeros(source.counters, np.uint32)
                    arrays += (
                        self.counters,
                        np.full(max(at(source.scratch_bytes), 1), 255, np.uint8),
                    )
                scalars = [np.dtype(f"u{b // 8}").type(at(v) % 2**b) for v, b in source.scalars]
                calls.append((kernel, *arrays, *scalars))
        return calls, {
            v.name: tensors[n] for v, n in zip(site.outputs, region.outputs, strict=True)
        }

    def check(self, general=False, feeds=None, tight=False, **dims):
        feeds = feeds or self.feeds({**self.dims, **dims})
        calls, results = self.calls(feeds, general, tight)
        for call in calls:
            onnxweave.emulate(*call)
        assert not np.any(self.counters)
        wide = {n: a if a.dtype == bool else a.astype(np.float32) for n, a in feeds.items()}
        expected = self._reference.run(list(results), wide)
        for actual, right in zip(results.values(), expected, strict=True):
            finite = np.nan_to_num(right.astype(np.float64), posinf=0, neginf=0)
            scale = np.sqrt(np.mean(finite**2)) if right.size else 0
            bound = self._tolerance
            np.testing.assert_allclose(
                actual.astype(np.float32), right, bound, 2 * bound * scale, strict=True
            )
        return self

    def _shapes(self, dims):
        return {
            value.name: [d if isinstance(d, int) else dims[d.value] for d in value.shape]
            for value in self._graph.inputs
        }


def graph(inputs, body, **ranks):
    """`inputs` is like "a[2,K] b[K,3]", and `ranks` has the outputs."""
    declared = (item.partition("[") for item in inputs.split())
    sources = ", ".join(f"{'bool' if n == 'keep' else '{T}'}[{s} {n}" for n, _, s in declared)
    results = ", ".join(f"{{T}}[{','.join('?' * rank)}] {name}" for name, rank in ranks.items())
    return f"g ({sources}) => ({results}) {{ {body} }}".replace("[]", "")


def ints(**lists):
    return " ".join(f"{n} = Constant<value_ints = {list(v)}>()" for n, v in lists.items()) + " "


def force_tile(monkeypatch, tile):
    """The fp32 form of a TF32 kernel keeps its own choice if it cannot have this one."""
    chosen, suits_fp32 = Offers.chosen, tile in TILES and tile.sums <= 64

    def forced(self, may_be_small):
        is_able = suits_fp32 or self.unit is not Unit.FP32
        return (Schedule(1, tile), 1) if is_able else chosen(self, may_be_small)

    monkeypatch.setattr(Offers, "chosen", forced)
