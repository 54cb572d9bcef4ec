"""Times our matrix kernels beside cuBLAS and cuDNN. See docs/reference/gpu-checks.md."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from benchmarks.gpu_checks.cudnn import Cudnn, open_cudnn
from benchmarks.gpu_checks.device import Array, Call, Device
from benchmarks.gpu_checks.matrix_shapes import OF_MODELS, Case, across_waves
from benchmarks.gpu_checks.outcome import IN_DRAM, IN_L2, Finding, Outcome, Parts, Timing
from benchmarks.gpu_checks.target import Target
from onnxweave.build import kernels as build
from onnxweave.build.sharing import typical_variants
from onnxweave.cost import gpus
from onnxweave.cost.launch import Time, launch_time
from onnxweave.cost.libraries import convolution_time, product_time
from onnxweave.cost.work import Unit, Work
from onnxweave.cuda.blas import Blas, Gemm, open_blas
from onnxweave.errors import Unsupported
from onnxweave.kernel import Kernel
from onnxweave.kernels.generate import Source
from onnxweave.kernels.lower import scratch_bytes
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.operators import PRODUCTS
from onnxweave.kernels.operators.products import Product
from onnxweave.kernels.settings import choices
from onnxweave.kernels.variants import Variant
from onnxweave.measure.timing import samples_in_turn
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import lift, scheduled
from onnxweave.runtime.sessions import session
from onnxweave.verification.compare import FLOAT_TOLERANCE, HALF_TOLERANCE, compare

PRECISIONS = ("fp16", "tf32", "fp32")
OWN, TUNED, LIBRARY = "own", "own, tuned", "library"

_SETTINGS = 4  # The first of the tuner's list.
_WARM_UP_ROUNDS = 3

Arrays = Mapping[str, Array]
Launch = Callable[[], None]


@dataclass(frozen=True)
class Step:
    bind: Callable[[Arrays], Launch]  # To any copy of the tensors.
    predict: Callable[[gpus.Target], Time]
    work: Work | None = None  # Of a kernel of ours.
    library: str | None = None


Form = list[Step]


def of_models(target: Target) -> Parts:
    return Contest(target, open_blas(), open_cudnn()).parts(OF_MODELS, PRECISIONS)


def of_waves(target: Target) -> Parts:
    cases = across_waves(target.gpu.multiprocessors)
    return Contest(target, open_blas(), open_cudnn(), repeats=5).parts(cases, ("fp16", "tf32"))


class Contest:
    """A library that is None has no times."""

    def __init__(
        self,
        target: Target,
        blas: Any,
        cudnn: Any,
        repeats: int = 50,
        rounds: int = 10,
        tunes: bool = True,
    ) -> None:
        self._gpu, self._device, self._tunes = target.modelled, Device(target), tunes
        self._blas = blas and Blas(blas, self._device)
        self._cudnn = cudnn and Cudnn(cudnn, self._device)
        self._repeats, self._rounds = repeats, rounds

    def parts(self, cases: Sequence[Case], precisions: Sequence[str]) -> Parts:
        return {
            f"{case.name}, {precision}": functools.partial(self._run, case, precision)
            for precision in precisions
            for case in cases
        }

    def _run(self, case: Case, precision: str) -> Outcome:
        """Only forms with the right result are timed, and none if our default is wrong."""
        outcome, subject = Outcome(), f"{case.name}, {precision}"
        target = MatrixOptions(self._gpu, precision == "tf32")
        graph = ir.from_proto(_model(case, "float16" if precision == "fp16" else "float")).graph
        facts = KernelFacts.under(graph, case.inputs, target)
        arrays, expected = _tensors(case, facts)
        forms = self._own_forms(list(graph), facts)
        try:
            if any(node.op_type in PRODUCTS for node in graph):
                forms[LIBRARY] = self._library_form(graph, facts, arrays)
        except Unsupported as error:
            outcome.skipped.append(f"{subject}, {LIBRARY}: {error}")

        tolerance = FLOAT_TOLERANCE if precision == "fp32" else HALF_TOLERANCE
        for name, form in [*forms.items()]:
            verdict = compare(["y"], [self._result(form, arrays)], [expected], tolerance)
            detail = verdict.problem or f"relative error {verdict.error:.1e}"
            outcome.findings.append(Finding(f"{subject}, {name}", not verdict.problem, detail))
            if verdict.problem:
                del forms[name]
        if OWN in forms:
            outcome.timings += self._timings(subject, forms, arrays, case)
        self._device.free_buffers()
        return outcome

    def _timings(
        self, subject: str, forms: Mapping[str, Form], arrays: Arrays, case: Case
    ) -> Iterator[Timing]:
        """From DRAM, each run in a graph has a copy of the weights to itself, as a layer has."""
        device, repeats, weights = self._device, self._repeats, case.weights
        copies = [{**arrays, **{n: arrays[n].view() for n in weights}} for _ in range(repeats)]
        for array in (copy[name] for copy in copies for name in weights):
            device.upload(device.address(array), array)
        device.synchronize()
        warm = self._gpu.with_resident_weights(sum(arrays[name].nbytes for name in weights))
        places = (IN_L2, [arrays] * repeats, warm), (IN_DRAM, copies, self._gpu)
        for place, runs, gpu in places[: 1 + bool(weights)]:
            timers = [
                device.timer_with_weights(
                    place, device.graph([s.bind(r) for r in runs for s in form])
                )
                for form in forms.values()
            ]
            samples = np.divide(samples_in_turn(timers, _WARM_UP_ROUNDS, self._rounds), repeats)
            times = dict(zip(forms, samples, strict=True))
            best = min((n for n in times if n != LIBRARY), key=lambda n: np.median(times[n]))
            for shown, name in ((OWN, OWN), (TUNED, best), (LIBRARY, LIBRARY)):
                if name in times and (self._tunes or shown != TUNED):
                    more = {"weights_in": place, **_prediction(forms[name], case, gpu)}
                    yield Timing.of(subject, shown, len(forms[name]), times[name], **more)

    def _result(self, form: Form, arrays: Arrays) -> Array:
        launches = [step.bind(arrays) for step in form]
        for array in arrays.values():
            self._device.upload(self._device.address(array), array)
        self._device.synchronize()
        for launch in launches:
            launch()
        self._device.synchronize()
        return self._device.fetch(arrays["y"])

    def _own_forms(self, nodes: Sequence[ir.Node], facts: KernelFacts) -> dict[str, Form]:
        """Other depths of the pipeline are left to the tuner, in favour of other tiles."""
        if not self._tunes:
            return {OWN: self._fused(nodes, facts, {})}
        (found,) = choices(lift(_group(nodes), facts).region)
        by_tiles: dict[str, Mapping[str, int]] = {}
        for choice in found:
            by_tiles.setdefault(str({**choice.setting, "stages": 0}), choice.setting)
        return {
            f"{OWN} {setting}" if number else OWN: self._fused(nodes, facts, setting)
            for number, setting in enumerate(itertools.islice(by_tiles.values(), _SETTINGS))
        }

    def _library_form(self, graph: ir.Graph, facts: KernelFacts, arrays: Arrays) -> Form:
        """A library call for each product, and one fused kernel of ours for what follows it."""
        form: Form = []
        for is_product, run in itertools.groupby(graph, lambda node: node.op_type in PRODUCTS):
            if is_product:
                form += (self._library_call(node, facts, arrays) for node in run)
            else:
                form += self._fused(list(run), facts, {})
        return form

    def _library_call(self, node: ir.Node, facts: KernelFacts, arrays: Arrays) -> Step:
        names = [str(value.name) for value in (*node.inputs, *node.outputs) if value]
        (a, b, c), tf32 = (arrays[name] for name in names), facts.matrix.tf32
        operator = facts.operators[node]
        assert isinstance(operator, Product)
        sizes = [facts.at_typical(size) for size in vars(operator.problem).values()]
        unit = Unit.HALF if a.dtype == np.float16 else Unit.TF32 if tf32 else Unit.FP32
        predict: Callable[[gpus.Target], Time]
        if node.op_type == "Conv":
            if not self._cudnn:
                raise Unsupported("cuDNN is not installed")
            call = self._cudnn.convolution((a, b, c), operator.attributes, tf32)
            library, predict = "cuDNN", functools.partial(convolution_time, *sizes, a.nbytes, unit)
        elif self._blas:
            *stack, m, n = c.shape
            gemm = Gemm(a.dtype.name, m, n, a.shape[-1], math.prod(stack), tf32=tf32)
            call = functools.partial(self._blas.gemm, gemm)
            library, predict = "cuBLAS", functools.partial(product_time, *sizes, unit)
        else:
            raise Unsupported("cuBLAS is not installed")

        def bind(own: Arrays) -> Launch:
            return functools.partial(call, *(self._device.address(own[n]) for n in names))

        return Step(bind, predict, library=library)

    def _fused(
        self, nodes: Sequence[ir.Node], facts: KernelFacts, setting: Mapping[str, int]
    ) -> Form:
        site = scheduled(lift(_group(nodes), facts), {f"0.{k}": v for k, v in setting.items()})
        region = site.region
        values = [*enumerate(site.inputs), *zip(region.outputs, site.outputs, strict=True)]
        scratch = {
            number: np.empty(region.at_typical(size), np.uint8)
            for number, size in enumerate(scratch_bytes(region), len(region.tensors))
        }

        def bind(variant: Variant, arrays: Arrays) -> Launch:
            (source,) = variant.sources
            member, at = build.member(source), region.at_typical
            tensors = scratch | {number: arrays[str(value.name)] for number, value in values}
            shape = (at(source.blocks), 1, 1), (source.threads, 1, 1), source.shared_bytes
            scalars = (np.dtype(f"u{b // 8}").type(at(size) % 2**b) for size, b in source.scalars)
            arguments = *(tensors[n] for n in source.tensors), *own_memory(source), *scalars
            return self._device.prepared(Call(Kernel(member.ptx, member.entry, *shape), arguments))

        @functools.cache
        def own_memory(source: Source) -> tuple[Array, ...]:
            if not source.counters:
                return ()
            counters = np.zeros(source.counters, np.uint32)
            self._device.upload(self._device.address(counters), counters)
            return counters, np.empty(region.at_typical(source.scratch_bytes), np.uint8)

        def step(variant: Variant) -> Step:
            work = variant.sources[0].work.map_sizes(region.at_typical)
            return Step(
                functools.partial(bind, variant), functools.partial(launch_time, [work]), work
            )

        def fitting(variant: Variant) -> Variant:
            fits = variant.sources[0].shared_bytes <= self._gpu.chip.block_shared_bytes
            return variant if fits else variant.tight or variant

        return [step(fitting(variant)) for variant in typical_variants(site)]


def _prediction(form: Form, case: Case, gpu: gpus.Target) -> dict[str, Any]:
    """The fields of a `Timing` that come from the model of time."""
    found: dict[str, Any] = {"resident": gpu.resident}
    found["predicted_us"] = round(sum(step.predict(gpu).microseconds for step in form), 3)
    works = [list(map(int, astuple(step.work))) for step in form if step.work]
    if len(works) == len(form):
        return {**found, "family": case.family, "work": works}
    return {**found, "family": form[0].library if len(form) == 1 else None}


def _group(nodes: Sequence[ir.Node]) -> Group:
    return Group(tuple(nodes), tuple(nodes[-1].outputs), tuple(nodes), (0,) * len(nodes))


def _model(case: Case, element: str) -> onnx.ModelProto:
    inputs = ", ".join(f"{element}{list(shape)} {name}" for name, shape in case.inputs.items())
    header = '<ir_version: 9, opset_import: ["": 17]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({element}[] y) {{ {case.body} }}")


def _tensors(case: Case, facts: KernelFacts) -> tuple[dict[str, Array], Array]:
    """Random inputs, NaN for every other value, and ORT's result in fp32 on the CPU."""
    rng, arrays = np.random.default_rng(0), {}
    for value, kind in facts.types.items():
        shape = tuple(map(facts.at_typical, kind.shape))
        numbers = rng.standard_normal(shape, np.float32) / 2 if value.is_graph_input() else np.nan
        arrays[str(value.name)] = np.full(shape, numbers, kind.dtype.numpy())
    feeds = {name: arrays[name].astype(np.float32) for name in case.inputs}
    (expected,) = session(_model(case, "float").SerializeToString(), "cpu").run(None, feeds)
    return arrays, expected.astype(arrays["y"].dtype)


def means(timings: Sequence[Timing]) -> Iterator[Timing]:
    """Over the shapes that have a library's time. The ratio of two is the ratios' mean."""
    rivalled = {timing.subject for timing in timings if timing.candidate == LIBRARY}
    columns: dict[tuple[str, str | None, str], list[Timing]] = defaultdict(list)
    for t in timings:
        if t.subject in rivalled:
            columns[t.subject.rpartition(", ")[2], t.weights_in, t.candidate].append(t)
    for (precision, place, name), column in columns.items():
        times = zip(*((t.median_us, t.p10_us, t.p90_us) for t in column), strict=True)
        median, low, high = (round(statistics.geometric_mean(each), 3) for each in times)
        subject = f"geometric mean of {len(column)}, {precision}"
        launches = sum(timing.launches for timing in column)
        yield Timing(subject, name, launches, median, low, high, weights_in=place)
