"""The settings of the matrix kernels, in the order of their estimated times."""

from __future__ import annotations

from collections.abc import Mapping

from onnxweave.cost.work import Work
from onnxweave.kernels.choices import Choice
from onnxweave.kernels.emit import WIDEST_ACCESS, Emitter
from onnxweave.kernels.matrix import gemm, ranking
from onnxweave.kernels.matrix.lambdas import Lambdas
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.offers import Offers
from onnxweave.kernels.matrix.thin import AtTypical, thin_candidates
from onnxweave.kernels.writer import Writer


def product_choices(nest: ProductNest, at_typical: AtTypical) -> list[Choice]:
    lambdas = Lambdas(Emitter(Writer(32), WIDEST_ACCESS), nest, at_typical)
    if thin := gemm.thin_form(nest, at_typical, may_be_thin=True):
        found = thin_candidates(thin, lambdas, at_typical).items()
        return [choice_of(t.setting, work, t.rows * t.each, at_typical) for t, work in found]
    offers = Offers(nest, lambdas, at_typical)
    given = offers.typical, offers.unit, offers.around.code
    works = {one: ranking.plain_work(one, *given) for one in offers.for_tuning()}
    default, *others = works
    others.sort(key=lambda one: ranking.microseconds(works[one], offers.gpu))
    return [choice_of(s.setting, works[s], s.large.sums, at_typical) for s in (default, *others)]


def choice_of(setting: Mapping[str, int], work: Work, held: int, at_typical: AtTypical) -> Choice:
    figures = work.operations, work.traffic, work.shared_traffic, work.shared_bytes
    return Choice(dict(setting), at_typical(work.blocks), held, *map(at_typical, figures))
