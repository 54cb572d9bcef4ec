"""The upload form."""

import re

import onnx
from playwright.sync_api import expect

from onnxweave.options import MATMUL_MODES, STRATEGIES
from tests.dashboard.helpers import drop, start_slow_upload
from tests.service.helpers import pair_model, script


def opened_job(page, client):
    expect(page).to_have_url(re.compile("#/jobs/"))
    return client.get(f"/jobs/{page.url.rpartition('/')[2]}").json()


def test_the_example_runs_from_one_click_to_its_graph(page, real):
    page.goto(str(real.base_url))
    page.get_by_role("button", name="Try the example").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("example.onnx succeeded")
    expect(page.get_by_role("list", name="Stages")).to_contain_text("weave")
    expect(page.locator(".group.selected")).to_be_visible()


def test_a_missing_data_file_is_named_and_can_be_dropped_in_afterwards(page, real, tmp_path):
    onnx.save(pair_model(), tmp_path / "m.onnx", save_as_external_data=True, location="wé ight.bin")
    page.goto(str(real.base_url))
    page.locator("input[type=file]").set_input_files(tmp_path / "m.onnx")
    page.get_by_role("button", name="Optimise").click()
    expect(page.locator("form").get_by_role("alert")).to_contain_text("wé ight.bin")

    drop(page, {"wé ight.bin": (tmp_path / "wé ight.bin").read_bytes()})
    expect(page.get_by_role("list", name="Chosen files")).to_contain_text("external data")
    page.get_by_role("button", name="Optimise").click()
    real.delete(opened_job(page, real)["links"]["self"]).raise_for_status()
    expect(page.get_by_role("heading", name="No such job")).to_be_visible()


def test_a_dropped_model_is_sent_with_the_options_as_people_type_them(page, quick):
    drop(page, {"old.onnx": b"replaced"})
    drop(page, {"My Model.ONNX": script()})
    page.get_by_label("Typical sizes").fill("batch = 1, past + 1=8 width=3;")
    page.get_by_text("More options").click()
    page.get_by_label("Input shapes").fill("a=1,128, b=[2, 3] c=4 x 5; d=6")
    page.get_by_label("Target GPU").fill("h100")
    page.get_by_label("Architectures").fill("8.0, SM 90a")
    page.get_by_label("Strategy").select_option("partition")
    page.get_by_label("Priority").fill("7")
    page.get_by_label("Seconds to tune").fill("2.5")
    page.get_by_label("TF32").check()
    page.get_by_label("Convert an fp32 model").check()
    page.get_by_label("give way").check()
    page.get_by_label("Freeze").check()
    page.get_by_role("button", name="Optimise").click()

    job = opened_job(page, quick)
    assert (job["name"], job["priority"]) == ("My Model.ONNX", 7)
    expected = {
        "dims": {"batch": 1, "past + 1": 8, "width": 3},
        "shapes": {"a": [1, 128], "b": [2, 3], "c": [4, 5], "d": [6]},
        "target": "H100",
        "arch": ["sm_80", "sm_90"],
        "strategy": "partition",
        "static": True,
        "preemptible": True,
        "tf32": False,
        "precision": "fp16",
        "tune_seconds": 2.5,
    }
    assert {name: job["options"][name] for name in expected} == expected


def test_a_dimension_takes_several_sizes(page, quick):
    drop(page, {"m.onnx": script()})
    page.get_by_label("Typical sizes").fill("batch=1,8, length = 16, 32 3d=2")
    page.get_by_role("button", name="Optimise").click()
    dims = opened_job(page, quick)["options"]["dims"]
    assert dims == {"batch": [1, 8], "length": [16, 32], "3d": 2}


def test_the_form_offers_every_choice_of_the_optimizer(page, real):
    page.goto(str(real.base_url))
    expect(page.locator("[name=strategy] option")).to_have_text(list(STRATEGIES))
    expect(page.locator("[name=matmul] option")).to_have_text(list(MATMUL_MODES))


def test_mistakes_are_named_before_anything_is_sent(page, job, real):
    page.goto(str(real.base_url))
    expect(page.get_by_role("link", name=job["name"])).to_be_visible()
    fault, send = (
        page.locator("form").get_by_role("alert"),
        page.get_by_role("button", name="Optimise"),
    )
    send.click()
    expect(fault).to_have_text("Choose a model first.")
    drop(page, {"a.onnx": b"a", "b.zip": b"b"})
    expect(fault).to_have_text("Send one model at a time: a.onnx or b.zip.")
    large = {"name": "large.onnx", "mimeType": "", "buffer": bytes(6_000_000)}
    page.locator("input[type=file]").set_input_files(large)
    send.click()
    expect(fault).to_have_text("The upload is 6 MB, over the limit of 5 MB.")


def test_a_slow_upload_shows_its_progress_and_can_be_stopped(page, quick):
    start_slow_upload(page)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("progressbar")).to_be_hidden()
    expect(page.get_by_role("list", name="Chosen files")).to_contain_text("slow.onnx")
    assert quick.get("/jobs").json()["jobs"] == []
