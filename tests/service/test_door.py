"""Options that do not fit the model are refused before there is a job, with the field at fault."""

import re

import numpy as np
import onnx
import pytest

from tests.helpers import files_in, write_folder, write_hub_folder
from tests.service.helpers import npz, pair_bytes, pair_model, problem_detail, zipped

X = np.ones((3, 2048), np.float32)
PAIR = [{"name": name, "type": "float32", "dims": ["rows", 2048]} for name in "xy"]


def post(client, model, samples=None, **options):
    files = {"model": ("m.onnx", model)} | (
        {} if samples is None else {"inputs": ("s.npz", samples)}
    )
    return client.post("/optimize", files=files, data={"gpu": "true", **options})


def refusal(response):
    detail = problem_detail(response, 422)
    assert not re.search(r"(?<!\S)--\w|inspection-", detail)
    return response.json().get("field"), detail


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize(
    ("given", "field", "cause"),
    [
        ({"dim": "row=2"}, "dim", "no dimension named 'row': it has 'rows'"),
        ({"dim": "rows"}, "dim", "NAME=N"),
        ({"dim": "rows=-1"}, "dim", "0 or more"),
        ({"dim": "rows=10000000"}, "dim", "over the limit"),
        ({"dim": "rows=2", "shape": "x=3x2048"}, "dim", "is 2, but 3 in input 'x'"),
        ({"dim": "rows=1,2", "static": "true"}, "static", "several are given"),
        ({"shape": "z=1x2048"}, "shape", "no input named 'z': it has 'x', 'y'"),
        ({"shape": "x=1x7"}, "shape", "declared as [rows,2048], not [1, 7]"),
        ({"shape": "x=1x2048", "samples": npz(x=X)}, "shape", "another in the options"),
        ({"samples": npz(arr_0=X)}, "inputs", "no input named 'arr_0'"),
        ({"samples": npz(x=X[0])}, "inputs", "not [2048]"),
        ({"samples": npz(x=X.astype(str))}, "inputs", "is float, but its sample is <U"),
        ({"samples": b"x,y\n1,2\n"}, "inputs", "s.npz is not a usable .npz file"),
        ({"samples": b""}, "inputs", "s.npz is not a usable .npz file: it is empty"),
        ({"target": "H1000"}, "target", "unknown target"),
        ({"arch": "sm_12"}, "arch", "unknown arch"),
        ({"matmul": "mine"}, "matmul", "unknown matmul"),
        ({"tune_seconds": "-1"}, "tune_seconds", "0 or more"),
        ({"priority": "high"}, "priority", "a whole number"),
        ({"file_name": "n.onnx"}, "file_name", "no graph named 'n.onnx'"),
        ({"model": b"<html>"}, "model", "a web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_field_at_fault_is_named(standin, given, field, cause):
    found, detail = refusal(post(standin, **{"model": pair_bytes(), **given}))
    assert found == field and cause in detail


def test_a_job_tells_its_files_and_its_models_inputs(standin):
    model, samples = pair_bytes(), npz(x=X.astype(np.float64))
    job = post(standin, model, samples, dim="rows=3").raise_for_status().json()
    assert (job["model_inputs"], job["folder"], job["can_rerun"]) == (PAIR, False, True)
    assert job["files"] == [
        {"field": "model", "name": "m.onnx", "size": len(model)},
        {"field": "inputs", "name": "s.npz", "size": len(samples)},
    ]
    assert standin.get(job["links"]["self"]).json() == job


def test_samples_are_not_held_to_the_inspectors_memory(standin):
    large = np.zeros((40_000, 2048), np.float32)
    assert post(standin, pair_bytes(), npz(x=large)).json()["model_inputs"] == PAIR


@pytest.mark.usefixtures("nothing_is_left")
def test_advice_names_fields_and_leaves_a_users_own_names_alone(standin, tmp_path):
    model = pair_model()
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 1
    detail = problem_detail(post(standin, model.SerializeToString(), dim="--shape=1"), 422)
    assert detail.endswith("named '--shape': it has none with a name; `shape` takes any")

    genai = zipped(files_in(write_folder(tmp_path / "genai", pair_model())))
    field, detail = refusal(post(standin, genai, static="true"))
    assert field == "static" and detail.startswith("`static` fixes the sizes")
    forms = zipped({"m_int8.onnx": pair_bytes(), "m_fp16.onnx": pair_bytes()})
    assert "with `file_name`" in refusal(post(standin, forms, folder="true"))[1]
    assert "with `folder=true`" in refusal(post(standin, forms))[1]


def test_graphs_that_share_an_inputs_name_each_show_their_dimensions(standin, tmp_path):
    other = pair_model()
    other.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "length"
    graphs = {"decoder.onnx": pair_model(), "encoder.onnx": other}
    folder = zipped(files_in(write_hub_folder(tmp_path / "in", graphs)))
    job = post(standin, folder, folder="true").json()
    assert job["model_inputs"] == [*PAIR, PAIR[0] | {"dims": ["length", 2048]}]


def test_a_folder_takes_what_any_of_its_graphs_does(standin, tmp_path):
    other = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        " g (int64[?, n] ids) => (int64[?, n] o) { o = Neg(ids) }"
    )
    graphs = {"encoder.onnx": pair_model(), "decoder.onnx": other}
    folder = zipped(files_in(write_hub_folder(tmp_path / "in", graphs)))
    samples = npz(x=X, ids=np.ones((1, 5), np.int32))
    job = post(standin, folder, samples, dim=["rows=3", "n=5"], folder="true").json()
    assert job["model_inputs"] == [{"name": "ids", "type": "int64", "dims": [None, "n"]}, *PAIR]
    assert job["folder"]
    assert "it has 'n', 'rows'" in refusal(post(standin, folder, dim="m=1"))[1]
    assert refusal(post(standin, folder, npz(ids=np.full((1, 5), 0.5)))) == (
        "inputs",
        "decoder.onnx: input 'ids' is int64, but its sample is float64",
    )


@pytest.mark.usefixtures("nothing_is_left")
def test_submit_names_the_flag_that_was_refused(standin, run, tmp_path):
    (tmp_path / "m.onnx").write_bytes(pair_bytes())
    code, printed = run(standin.base_url, "m.onnx", "-o", "out.onnx", "--dim", "row=2")
    assert code == 2 and "error: --dim: the model has no dimension named 'row'" in printed.err


def test_an_input_of_any_rank_is_given_none(standin):
    model = pair_model()
    model.graph.input[1].type.tensor_type.ClearField("shape")
    job = post(standin, model.SerializeToString()).json()
    assert job["model_inputs"] == [PAIR[0], PAIR[1] | {"dims": None}]
