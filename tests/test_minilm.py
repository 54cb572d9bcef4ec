"""The main job: a real model through the service, and into ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxweave
from benchmarks.launch_count import GENERATIONS, count_launches
from onnxweave.verification.compare import HALF_TOLERANCE
from tests.helpers import Fused, assert_same, published_model, spoiled, stock
from tests.service.helpers import running_service, submit, wait_for_job

TYPICAL = {"batch_size": 1, "sequence_length": 128}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service")) as client:
        yield client


def downloaded(client, folder, **options):
    original, dims = published_model("minilm"), [f"{k}={n}" for k, n in TYPICAL.items()]
    job_id = submit(client, original.read_bytes(), dim=dims, **options)
    job = wait_for_job(client, job_id, timeout=600)
    assert job["status"] == "succeeded", job["error"]
    (folder / "fused.onnx").write_bytes(client.get(f"/jobs/{job_id}/model").content)
    return Fused(original, folder / "fused.onnx", client.get(f"/jobs/{job_id}/report").json())


@pytest.fixture(scope="module")
def fused(client, tmp_path_factory):
    return downloaded(client, tmp_path_factory.mktemp("default"))


@pytest.fixture(scope="module")
def with_own_products(client, tmp_path_factory):
    return downloaded(client, tmp_path_factory.mktemp("own"), matmul="own")


def tokens(batch, length):
    rng = np.random.default_rng(length)
    mask = np.ones((batch, length), np.int64)
    mask[0, : length // 3] = 0
    return {
        "input_ids": rng.integers(0, 30522, (batch, length)),
        "attention_mask": mask,
        "token_type_ids": rng.integers(0, 2, (batch, length)),
    }


@pytest.mark.parametrize("size", [(1, 1), (2, 37), (3, 64), (1, 300)])
def test_kernels_alone_and_bodies_alone_give_the_original_results(fused, size):
    fused.check(tokens(*size), 1e-4)


def test_it_runs_on_stock_ort_with_all_its_rewrites(fused):
    feeds = tokens(2, 19)
    actual = stock(fused.path, ort.SessionOptions()).run(None, feeds)
    assert_same(actual, stock(fused.original).run(None, feeds), 1e-4)


def test_the_spoiled_bodies_really_are_wrong(fused):
    with pytest.raises(Exception, match=r"ONNXRuntimeError|Not equal"):
        feeds = tokens(1, 8)
        assert_same(
            stock(spoiled(fused.model)).run(None, feeds), stock(fused.original).run(None, feeds)
        )


def test_inputs_that_only_broadcasting_makes_fit_still_run(fused):
    feeds = tokens(3, 10)
    fused.check(
        {
            **feeds,
            "token_type_ids": feeds["token_type_ids"][:1],
            "attention_mask": feeds["attention_mask"][:1],
        },
        1e-4,
    )


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_it_takes_fewer_launches_on_the_cuda_provider(fused, cuda_graph):
    before = count_launches(fused.original, dims=TYPICAL, cuda_graph=cuda_graph)
    after = count_launches(
        fused.path, dims=TYPICAL, library=onnxweave.runtime_library(), cuda_graph=cuda_graph
    )
    assert before["launches"] == 154
    assert after["launches"] <= 80
    assert after["driver_launches"] == len(fused.groups)
    assert after["streams"] == 1
    for kind in ("d2d_copies", "h2d_copies", "d2h_copies", "synchronisations", "cpu_nodes"):
        assert after[kind] <= before[kind], kind


@pytest.mark.parametrize(
    ("arch", "use_tf32"), [*((arch, "0") for arch in GENERATIONS), ("sm_90", "1")]
)
def test_a_cuda_graph_of_our_kernels_gives_the_original_results(
    with_own_products, arch, use_tf32, tmp_path
):
    inputs, outputs, feeds = tmp_path / "in.npz", tmp_path / "out.npz", tokens(2, 20)
    np.savez(inputs, **feeds)
    report = count_launches(
        with_own_products.path,
        arch=arch,
        inputs=inputs,
        library=onnxweave.runtime_library(),
        provider_options={"use_tf32": use_tf32},
        cuda_graph=True,
        emulate=outputs,
    )
    assert report["launches"] == report["driver_launches"]
    expected = stock(with_own_products.original).run(None, feeds)
    with np.load(outputs) as found:
        assert_same([*found.values()], expected, HALF_TOLERANCE if use_tf32 == "1" else 1e-4)


def test_the_report_accounts_for_every_node(fused):
    names = {node.name for node in onnx.load(fused.original).graph.node}
    assert set(fused.reasons).union(*fused.groups) >= names
    assert not any("failed a check" in reason for reason in fused.reasons.values())


def test_layers_share_their_functions(fused):
    assert len(fused.model.functions) < len(fused.groups) / 2


def test_the_interface_is_kept(fused):
    original = onnx.load(fused.original)
    assert list(fused.model.graph.input) == list(original.graph.input)
    assert list(fused.model.graph.output) == list(original.graph.output)
    onnx.checker.check_model(fused.model)
