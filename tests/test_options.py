import subprocess
import sys

import pytest

import onnxweave
from onnxweave import InvalidInput, Options


@pytest.mark.parametrize(
    "text", ["1x128", "1,128", "1X128", " 1 x 128 ", "[1, 128]", "(1,128)", "1\u00d7128"]
)
def test_a_shape_may_be_spelled_as_people_do(text):
    assert Options.from_text(shape=[f"a=b={text}"]).shapes == {"a=b": (1, 128)}


def test_an_architecture_may_be_spelled_as_people_do():
    assert Options(arch=["SM_90", "9.0", "sm80", "120"]).arch == ("sm_90", "sm_80", "sm_120")


@pytest.mark.parametrize(
    "given",
    [
        "sm_80,sm_90a",
        " 80, 90, ",
        "8.0;9.0+PTX",
        "8.0 9.0a",
        "80-real;90-virtual",
        "SM 80\N{FULLWIDTH COMMA}compute_90",
        "['sm_80', 'sm_90']",
        [80, 9.0],
        ["sm_80,sm_90", "90"],
    ],
)
def test_architectures_may_be_listed_as_people_do(given):
    assert Options(arch=given).arch == ("sm_80", "sm_90")


def test_an_architecture_may_be_a_number():
    assert Options(arch=90).arch == Options(arch=9.0).arch == ("sm_90",)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dim": ["batch"]}, "NAME=N"),
        ({"dim": ["batch=1.5"]}, "NAME=N"),
        ({"dim": ["batch=-1"]}, "0 or more"),
        ({"dim": ["batch=1", "batch=2"]}, "twice"),
        ({"shape": ["x=1xN"]}, "INPUT=SIZES"),
        ({"arch": ["sm_35"]}, "unknown arch 'sm_35'"),
        ({"arch": ["sm_80,9,0"]}, "unknown arch '9'"),
        ({"strategy": "fast"}, "unknown strategy 'fast'"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(InvalidInput, match=message):
        Options.from_text(**given)


def test_split_is_a_strategy():
    assert Options(strategy="split").strategy == "split"


def test_an_unknown_keyword_is_named():
    with pytest.raises(InvalidInput, match="unknown option 'dim'"):
        onnxweave.analyze("model.onnx", dim={"batch": 1})


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, onnxweave; onnxweave.Options(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "onnx", "onnxruntime", "llvmlite", "lark", "pydantic"} & set(loaded)


def test_every_public_name_exists():
    assert all(getattr(onnxweave, name) for name in onnxweave.__all__)


@pytest.mark.parametrize("text", ["n=1,128", "n = 1, 128", "n=[1, 128]", "n=1,128,"])
def test_a_dimension_may_have_several_sizes(text):
    assert Options.from_text(dim=[text]) == Options(dims={"n": [1, 128]})


def test_lists_of_sizes_go_together_by_position():
    cases = Options(dims={"a": [1, 2, 3], "b": (4, 5), "c": 6}).dims_by_case
    assert [tuple(case.values()) for case in cases] == [(1, 4, 6), (2, 5, 6), (3, 5, 6)]


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"dim": ["n=1,024"]}, "not of the form"),
        ({"dim": ["n=1,-2"]}, "whole number"),
        ({"dim": ["n=" + "1," * 17]}, "from 1 to 16"),
        ({"dim": ["n=1,2"], "static": True}, "several are given"),
        ({"target": "H1000"}, "unknown target"),
    ],
)
def test_wrong_sizes_and_targets_are_named(keywords, cause):
    with pytest.raises(InvalidInput, match=cause):
        Options.from_text(**keywords)


def test_a_target_implies_its_architecture():
    options = Options(target="l40s", arch=["sm_75"])
    assert options.architectures == ("sm_89", "sm_75")
    assert [target.name for target in options.targets] == ["L40S", "T4"]
