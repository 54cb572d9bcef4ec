"""The service takes sparse tensors, and refuses what is too large with the cause."""

import numpy as np
import onnx

from tests.helpers import normal
from tests.model.test_limits import GROWING, growing, nested
from tests.model.test_sparse import sparse, weight, with_weight
from tests.service.helpers import problem_detail, submit, wait_for_job, zipped


def test_sparse_weights_are_taken_inline_and_from_a_file(client):
    inline = with_weight(weight()).SerializeToString()
    data = (tensor := weight()).values.raw_data
    onnx.external_data_helper.set_external_data(tensor.values, "Values.bin")
    tensor.values.ClearField("raw_data")
    both = zipped({"m.onnx": with_weight(tensor).SerializeToString(), "values.bin": data})
    for content, name in ((inline, "m.onnx"), (both, "m.zip")):
        job = wait_for_job(client, submit(client, content, name, arch="8.0,sm_90a"))
        assert job["status"] == "succeeded", job
        assert job["options"]["arch"] == ["sm_80", "sm_90"]


def test_what_the_file_declares_is_refused_at_once(client):
    huge = with_weight(sparse(normal(1), np.int64([0]), [2**40]))
    for model, cause in ((nested(24), "50331647 nodes"), (huge, "elements when dense")):
        response = client.post("/optimize", files={"model": ("m.onnx", model.SerializeToString())})
        assert cause in problem_detail(response, 422)


def test_a_huge_constant_fails_its_job(client):
    job = wait_for_job(client, submit(client, growing(GROWING["Expand"]).SerializeToString()))
    assert job["error"]["code"] == "unsupported"
    assert "'e' (Expand) of shape [200000000]" in job["error"]["detail"]
