"""Choosing files, sending them, and being refused."""

import onnx
from playwright.sync_api import expect

from tests.dashboard.helpers import (
    chosen_files,
    drop,
    held_answer,
    opened_job,
    optimise,
    refusal,
    start_slow_upload,
)
from tests.service.helpers import pair_model, script, wait_until, with_external_data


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
    expect(page.get_by_text("The model also needs wé ight.bin")).to_be_visible()
    optimise(page)
    expect(refusal(page)).to_contain_text("wé ight.bin")

    drop(page, {"wé ight.bin": (tmp_path / "wé ight.bin").read_bytes()})
    expect(page.get_by_role("list", name="Chosen files")).to_contain_text("external data")
    expect(refusal(page)).to_be_hidden()
    expect(page.get_by_text("The model also needs")).to_be_hidden()
    optimise(page)
    real.delete(opened_job(page, real)["links"]["self"]).raise_for_status()
    expect(page.get_by_role("heading", name="No such job")).to_be_visible()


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


def test_the_example_takes_the_forms_options(page, quick):
    page.get_by_label("Dimensions").fill("batch=4")
    page.get_by_label("Convert an fp32 model").check()
    page.get_by_role("button", name="Try the example").click()
    options = opened_job(page, quick)["options"]
    assert (options["dims"], options["precision"]) == ({"batch": 4, "sequence": 16}, "fp16")


def test_a_data_file_that_comes_before_its_model_stays(page, quick, tmp_path):
    model, data = with_external_data(tmp_path, "weights.bin")
    drop(page, {"weights.bin": data})
    drop(page, {"m.onnx": model})
    expect(chosen_files(page)).to_contain_text(["m.onnx model", "weights.bin external data"])
    optimise(page)
    assert [file["name"] for file in opened_job(page, quick)["files"]] == ["m.onnx", "weights.bin"]


def test_a_model_chosen_during_an_upload_stays_in_the_form(page, quick):
    drop(page, {"first.onnx": script()})
    with held_answer(page) as answered:
        optimise(page)
        answered()
        drop(page, {"second.onnx": script()})
        page.get_by_label("rows", exact=True).fill("5")
    expect(page.locator("form").get_by_role("link", name="first.onnx")).to_be_visible()
    expect(chosen_files(page)).to_contain_text(["second.onnx"])
    optimise(page)
    job = opened_job(page, quick)
    assert (job["name"], job["options"]["dims"]) == ("second.onnx", {"rows": 5})


def test_stop_leaves_no_job_though_the_service_has_made_it(page, quick):
    drop(page, {"m.onnx": script()})
    with held_answer(page) as answered:
        optimise(page)
        answered()
        assert len(quick.get("/jobs").json()["jobs"]) == 1
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("progressbar")).to_be_hidden()
    wait_until(lambda: page.wait_for_timeout(10) or not quick.get("/jobs").json()["jobs"], 20)
    expect(chosen_files(page)).to_contain_text(["m.onnx"])


def test_a_refusal_is_in_view_beside_its_field_until_that_is_mended(page, quick):
    page.set_viewport_size({"width": 1360, "height": 500})
    drop(page, {"m.onnx": script()})
    page.get_by_text("More options").click()
    (arch := page.get_by_label("Architectures")).fill("sm_1")
    optimise(page)
    expect(refusal(page)).to_contain_text("sm_1")
    expect(refusal(page)).to_be_in_viewport(ratio=1)
    expect(arch).to_be_focused()
    assert 0 < refusal(page).bounding_box()["y"] - arch.bounding_box()["y"] < 60

    arch.fill("sm_90")
    expect(refusal(page)).to_be_hidden()
    page.route(
        "**/optimize", lambda route: route.fulfill(status=429, json={"detail": "it is full"})
    )
    optimise(page)
    expect(refusal(page)).to_have_text("It is full")
    expect(refusal(page)).to_be_in_viewport(ratio=1)


def test_an_invalid_field_that_is_folded_away_is_shown(page, quick):
    drop(page, {"m.onnx": script()})
    page.get_by_text("More options").click()
    page.get_by_label("Priority").fill("500")
    page.get_by_text("More options").click()
    optimise(page)
    expect(page.get_by_label("Priority")).to_be_focused()
    expect(refusal(page)).to_contain_text("100")


def test_a_file_that_was_saved_again_is_not_blamed_on_the_service(page, quick, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(script())
    page.locator("input[type=file]").set_input_files(path)
    expect(page.get_by_label("rows", exact=True)).to_be_visible()
    path.unlink()
    optimise(page)
    expect(refusal(page)).to_contain_text("m.onnx has changed or moved")


def test_an_error_goes_when_the_service_is_back(page, quick):
    drop(page, {"m.onnx": script()})
    page.route("**/*", lambda route: route.abort())
    optimise(page)
    expect(refusal(page)).to_contain_text("does not answer")
    expect(page.locator("#faults")).to_contain_text("does not answer")
    page.unroute("**/*")
    expect(refusal(page)).to_be_hidden()
    expect(chosen_files(page)).to_contain_text(["m.onnx"])
