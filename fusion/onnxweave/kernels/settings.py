"""What a tuner may vary in a region's kernels. No setting changes which inputs they accept."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from onnxweave.kernels.choices import Choice
from onnxweave.kernels.dtypes import item_bytes
from onnxweave.kernels.emit import WIDEST_ACCESS
from onnxweave.kernels.loops import Apply, Load, Nest
from onnxweave.kernels.lower import lower_region
from onnxweave.kernels.matrix.attention import attention_choices
from onnxweave.kernels.matrix.choices import product_choices
from onnxweave.kernels.matrix.lower import lower_product
from onnxweave.kernels.matrix.nests import AttentionNest
from onnxweave.kernels.pointwise import pointwise_settings
from onnxweave.kernels.region import Part, Region
from onnxweave.kernels.teams import possible_teams
from onnxweave.kernels.variants import best_case
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, product


def choices(region: Region) -> list[list[Choice]]:
    """For each part: the default, then the others, of which a product's go by estimated time.

    There are none for a part whose rows are spread over several launches.
    """
    best = best_case(region)
    return [_choices(best, part) for part in best.parts]


def tuned(region: Region, settings: Mapping[int, Mapping[str, int]]) -> Region:
    """With a setting from `choices` for some parts."""
    parts = list(region.parts)
    for number, setting in settings.items():
        parts[number] = replace(parts[number], setting=dict(setting))
    return replace(region, parts=tuple(parts))


def _choices(region: Region, part: Part) -> list[Choice]:
    if part.spread and part.spread.chunks != 1:
        return []
    if part.product is None:
        nest = lower_region(replace(region, parts=(replace(part, setting={}),)))[0][0]
    else:
        nest = lower_product(region, replace(part, setting={}))
    if isinstance(nest, Nest):
        return list(_memory_bound(nest, region.at_typical))
    if isinstance(nest, AttentionNest):
        return attention_choices(nest, region.at_typical)
    return product_choices(nest, region.at_typical)


def _memory_bound(nest: Nest, at_typical: Callable[[Size], int]) -> Iterator[Choice]:
    points = at_typical(product(axis.extent for axis in nest.axes))
    count = points * (at_typical(nest.column.extent) if nest.column else 1)
    values = list(nest.values())
    accessed = [v for v in values if isinstance(v, Load)] + [store.value for store in nest.stores]
    flops = count * sum(isinstance(value, Apply) for value in values)
    moved = count * sum(item_bytes(value.dtype) for value in accessed)
    if nest.column:
        for team in possible_teams(nest, WIDEST_ACCESS, at_typical):
            threads = at_typical(team.threads)
            blocks = math.ceil(points * threads / BLOCK_THREADS)
            setting = {"row_threads": threads, "width": team.width}
            yield Choice(setting, blocks, max(team.held, 1) * team.width, flops, moved)
    else:
        for setting in pointwise_settings(nest, WIDEST_ACCESS):
            held, threads = setting["width"] * setting["vectors"], setting["threads"]
            blocks = math.ceil(count / held / threads)
            yield Choice(setting, blocks, held, flops, moved, threads=threads)
