"""Fills in the report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from onnxweave.analysis.dependences import all_nodes, operator_name, subgraphs, values_read
from onnxweave.build.kernels import Built
from onnxweave.cuda.assemble import Cubin
from onnxweave.cuda.nvrtc import nvrtc_version
from onnxweave.measure.measurer import ModelTiming
from onnxweave.options import Options
from onnxweave.passes.prepare import Prepared
from onnxweave.planner.fusion import Fusion, Savings
from onnxweave.planner.regions import Site
from onnxweave.planning import REJECTED, Planner
from onnxweave.report.products import matmul_report
from onnxweave.report.schema import (
    REPORT_VERSION,
    Graph,
    Group,
    Kernel,
    Launches,
    Node,
    Preemptible,
    Report,
    Resources,
    Rewrite,
    Saved,
    Skipped,
)
from onnxweave.report.tuning import tuning_report
from onnxweave.runtime.ort import ort
from onnxweave.verification.records import Comparison, Verification
from onnxweave.verification.samples import PLAIN
from onnxweave.version import __version__

_KEPT = "The fused model was not faster than the original, so the output is the original."


def report(
    model: Path,
    planner: Planner,
    fusion: Fusion,
    built: Mapping[str, Built],
    verification: Verification | None,
    outcome: ModelTiming,
    seconds: Mapping[str, float],
) -> Report:
    inputs, options, prepared = planner.inputs, planner.options, planner.prepared
    tuning = tuning_report(fusion.sites, planner.measurements, outcome)
    fusion = _with_split_sums(fusion, built)
    if outcome.keeps_original:
        reason = "the fused model was not faster than the original"
        prepared = replace(prepared, removed={}, rewrites=())
        unfused = dict.fromkeys(all_nodes(prepared.graph), reason)
        fusion = Fusion({}, {}, unfused, prepared.launches_before)
    left = {n: fusion.skipped[n] for n in all_nodes(prepared.graph) if n in fusion.skipped}
    groups = [
        _group(name, site, fusion.savings[name], options) for name, site in fusion.sites.items()
    ]
    shown: dict[str, Kernel] = {}
    for group in groups if built else ():
        code, kind = built[group["name"]], fusion.sites[group["name"]].kind
        best = code.launches[-1][0].fused
        shown.setdefault(kind, Kernel(ptx=best.ptx, origins=list(best.origins)))
        group["strategy"], group["reason"] = best.strategy, best.reason
        group["kernel"] = list(shown).index(kind)
        group["resources"] = {c.arch: _resources(c, best.entry) for c in code.cubins}
        if form := next(
            (k.preemptible for step in code.launches for k in step if k.preemptible), None
        ):
            group["preemptible"] = Preemptible(
                check_every=form.check_every, from_blocks=form.from_blocks
            )
    return Report(
        version=REPORT_VERSION,
        model=model.name,
        summary=_KEPT if outcome.keeps_original else _summary(prepared, fusion),
        shapes={name: list(shape) for name, shape in inputs.shapes.items()},
        arch=list(options.arch),
        preemptible=bool(options.preemptible),
        launches=_launches(prepared, fusion),
        matmul=matmul_report(prepared, fusion, inputs.shapes, options.matmul),
        rewrites=[
            Rewrite(name=r.name, kept=r.kept, detail=r.detail, launches_saved=r.launches_saved)
            for r in prepared.rewrites
        ],
        groups=groups,
        skipped=[
            Skipped(node=str(node.name), operator=operator_name(node), reason=reason)
            for node, reason in {**left, **prepared.removed}.items()
        ],
        verification=verification,
        tuning=tuning,
        bench=outcome.bench,
        seconds=dict(seconds),
        versions={
            "onnxweave": __version__,
            "onnxruntime": ort.__version__,
            "onnx": onnx.__version__,
            "nvrtc": nvrtc_version(),
        },
        graph=_graph(prepared, fusion),
        kernels=list(shown.values()),
    )


def problem(check: Comparison) -> str:
    return check["problem"] + f" (with {check['sample']})" * (check["sample"] not in PLAIN)


def failure(check: Comparison) -> str:
    where = (
        "on stock ONNX Runtime" if check["subject"] == "fallback" else f"on the {check['device']}"
    )
    if check["noise_floor"] <= check["tolerance"]:
        return f"{where}, {problem(check)}"
    return (
        f"{where}, {problem(check)}. The original itself moves by {check['noise_floor']:.2g} when"
        " its rounding changes: if the inputs were generated, give real ones with --inputs"
    )


def _with_split_sums(fusion: Fusion, built: Mapping[str, Built]) -> Fusion:
    """The tuner may give a long sum a second launch, or take it away."""
    more = {name: len(code.launches) - fusion.sites[name].launches for name, code in built.items()}
    savings = {
        name: replace(saved, producer_consumer=saved.producer_consumer - more.get(name, 0))
        for name, saved in fusion.savings.items()
    }
    return replace(fusion, savings=savings, launches=fusion.launches + sum(more.values()))


def _launches(prepared: Prepared, fusion: Fusion) -> Launches:
    vertical = sum(savings.producer_consumer for savings in fusion.savings.values())
    horizontal = sum(savings.horizontal for savings in fusion.savings.values())
    rest = prepared.launches_before - fusion.launches - vertical - horizontal
    saved = Saved(rewrites=rest, producer_consumer=vertical, horizontal=horizontal)
    return Launches(
        before=prepared.launches_before, after=fusion.launches, saved=saved, basis="estimated"
    )


def _summary(prepared: Prepared, fusion: Fusion) -> str:
    change = f"an estimated {prepared.launches_before} launches become {fusion.launches}"
    if count := len(fusion.sites):
        nodes = sum(len(site.group.nodes) for site in fusion.sites.values())
        return f"{nodes} nodes were fused into {count} group{'s' * (count > 1)}: {change}."
    if cause := next((why for why in fusion.skipped.values() if why.startswith(REJECTED)), None):
        return f"Nothing was fused. For the first node left out, {cause}."
    if fusion.launches < prepared.launches_before:
        return f"Nothing to fuse, but the graph was simplified: {change}."
    return "Nothing to fuse: no two nodes can share a launch. The report gives each node's reason."


def _group(name: str, site: Site, savings: Savings, options: Options) -> Group:
    """As planned. Building it settles the strategy."""
    is_single = len(site.members) == 1
    return Group(
        name=name,
        strategy="single" if is_single else options.strategy,
        reason="one kernel computes all of it" if is_single else "its kernels are independent",
        nodes=[str(node.name) for node in site.group.nodes],
        operators=[operator_name(node) for node in site.group.nodes],
        members=[[str(node.name) for node in member] for member in site.members],
        launches_saved=savings.total,
        kernel=None,
        resources={},
        preemptible=None,
    )


def _resources(cubin: Cubin, entry: str) -> Resources:
    used = cubin.resources[entry]
    return Resources(
        registers=used.registers, spill_bytes=used.spill_bytes, shared_bytes=used.shared_bytes
    )


def _graph(prepared: Prepared, fusion: Fusion) -> Graph:
    homes = {node: name for name, site in fusion.sites.items() for node in site.group.nodes}
    nodes = [n for n in all_nodes(prepared.graph) if n.outputs[0] not in prepared.facts.constant]
    makers = {value: number for number, node in enumerate(nodes) for value in node.outputs}
    edges = {
        (makers[v], number)
        for number, node in enumerate(nodes)
        for v in (*values_read(node), *(v for body in subgraphs(node) for v in body.outputs))
        if v in makers
    }
    return Graph(
        nodes=[
            Node(name=str(n.name), operator=operator_name(n), group=homes.get(n)) for n in nodes
        ],
        edges=[list(edge) for edge in sorted(edges)],
    )
