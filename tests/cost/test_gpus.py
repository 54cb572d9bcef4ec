"""The table of GPUs."""

import pytest

from onnxweave.cost.fitted import fits_for
from onnxweave.cost.gpus import GPUS, target_named, target_of
from onnxweave.cost.work import Unit
from onnxweave.cuda.targets import ARCHITECTURES
from onnxweave.errors import InvalidInput


def test_every_architecture_has_a_gpu_and_every_gpu_a_fit():
    assert [target_of(arch).chip.arch for arch in ARCHITECTURES] == list(ARCHITECTURES)
    assert all(fits_for(gpu).product.launch > gpu.reach.launch for gpu in GPUS)


def test_names_go_in_any_case_and_an_unknown_one_lists_them():
    assert target_named("l40s").multiprocessors == 142
    assert target_named("rtx pro 6000").arch == "sm_120"
    with pytest.raises(InvalidInput, match=r"unknown target 'H1000'.*T4, A100"):
        target_named("H1000")


@pytest.mark.parametrize(
    ("arch", "name", "count", "known"),
    [
        ("sm_90", "NVIDIA H100 80GB HBM3", 132, "H100"),
        ("sm_90", "NVIDIA H200", 132, "H200"),
        ("sm_89", "NVIDIA L4", 58, "L4"),
        ("sm_89", "NVIDIA L40S", 142, "L40S"),
        ("sm_80", "NVIDIA A100-SXM4-80GB", 108, "A100"),
    ],
)
def test_a_driver_s_name_finds_its_gpu(arch, name, count, known):
    assert target_of(arch, name, count) == target_named(known)


def test_an_unlisted_gpu_is_scaled_from_a_relative():
    half, whole = target_of("sm_89", "Some GPU", 71), target_named("L40S")
    assert (half.name, half.rate(Unit.HALF)) == ("Some GPU", whole.rate(Unit.HALF) / 2)
