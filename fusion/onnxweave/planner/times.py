"""Asks the time model about the parts of a plan."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from onnxweave.analysis.case import Case
from onnxweave.analysis.facts import Facts
from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import launch_time
from onnxweave.cost.work import Work
from onnxweave.forecast.operators import node_steps
from onnxweave.kernels.operators.products import Product
from onnxweave.kernels.variants import Variant
from onnxweave.planner.calls import Branch, Delegated
from onnxweave.planner.policy import SLACK
from onnxweave.planner.regions import Site
from onnxweave.sizes import Evaluator

Times = NDArray[np.float64]  # Microseconds, for each typical size and each target.

# Only the libraries' side of the model has been checked against GPUs. So our products are charged
# this many times their estimate, until a GPU has measured them.
MARGIN = 1.3


def variant_taken(
    variants: Sequence[Variant], size: Evaluator, tf32: bool = True
) -> Variant | None:
    allowed = (variant for variant in variants if tf32 or not variant.needs_tf32)
    return next((variant for variant in allowed if size(variant.condition)), None)


def works_of(site: Site, case: Case, tf32: bool = True) -> Iterator[list[Work] | None]:
    """For each launch that has blocks. None if the site has no kernel for these sizes."""
    size = site.evaluator(case)
    for variants in site.launches:
        variant = variant_taken(variants, size, tf32)
        if variant is None:
            yield None
        elif any(size(source.blocks) for source in variant.sources):
            yield [source.work.map_sizes(size) for source in variant.sources]


def site_time(site: Site, case: Case, target: Target) -> float:
    launches = works_of(site, case, target.runs_tf32)
    return sum(launch_time(works, target).microseconds if works else math.inf for works in launches)


def steps_time(
    steps: Iterable[Site | Delegated], facts: Facts, case: Case, target: Target
) -> float:
    return sum(
        site_time(step, case, target)
        if isinstance(step, Site)
        else sum(s.time.microseconds for s in node_steps(step.node, facts, case, target))
        for step in steps
    )


def branch_time(branch: Branch, facts: Facts, case: Case, target: Target) -> float:
    return steps_time(branch.steps, branch.facts or facts, case, target)


def products_of(site: Site) -> list[Product]:
    return [step.operator for step in site.region.steps if isinstance(step.operator, Product)]


def margin(site: Site, case: Case) -> float:
    """With one row, either kernel only streams the weights. Ours then needs only to tie if it
    saves a launch, and to be ahead if it reads them in whole lines."""
    size, products = site.evaluator(case), products_of(site)
    if not products:
        return 1
    is_one_row = all(min(size(p.problem.rows), size(p.problem.columns)) == 1 for p in products)
    if site.has_attention or not is_one_row:
        return MARGIN
    if len(site.group.launching) > len(products) or any(p.has_bias for p in products):
        return 1 / SLACK
    return 1 if all(p.streams_columns for p in products) else MARGIN
