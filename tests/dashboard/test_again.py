"""Running a job again from its stored files."""

import io

import numpy as np
from playwright.sync_api import expect

from tests.dashboard.helpers import chosen_files, drop, opened_job, optimise, refusal
from tests.service.helpers import script, submit, wait_for_job, zipped


def samples(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def test_a_failed_job_runs_again_with_its_options_and_no_upload(page, quick):
    options = {"dim": ["rows=1,8", "n=2"], "arch": "sm_80,sm_90", "target": "L4", "priority": "3"}
    options |= {"tf32": "false", "tune_seconds": "0", "matmul": "own", "shape": "x=1x2048"}
    old = wait_for_job(quick, submit(quick, script(fail="no"), "bad.onnx", **options))
    page.get_by_role("button", name="Run again bad.onnx").click()
    expect(chosen_files(page)).to_contain_text(["bad.onnx stored"])
    expect(page.locator("summary:visible")).to_contain_text("no TF32")
    page.get_by_label("Convert an fp32 model").check()
    with page.expect_request(f"**{old['links']['rerun']}"):
        optimise(page)
    new = opened_job(page, quick)
    assert new["id"] != old["id"]
    assert (new["options"], new["priority"]) == (old["options"] | {"precision": "fp16"}, 3)


def test_the_stored_models_dimensions_have_boxes_and_its_samples_can_be_changed(page, real):
    rows = np.ones((2, 2048), np.float32)
    files = {"model": ("m.onnx", script()), "inputs": ("old.npz", samples(x=rows))}
    old = real.post("/optimize", files=files, data={"dim": "rows=2"}).raise_for_status().json()
    real.post(old["links"]["cancel"]).raise_for_status()

    def again():
        page.goto(f"{real.base_url}/#/again/{old['id']}")
        expect(page.get_by_label("rows", exact=True)).to_have_value("2")
        expect(chosen_files(page)).to_contain_text(["m.onnx", "old.npz"])

    def sent():
        optimise(page)
        job = opened_job(page, real)
        real.delete(job["links"]["self"]).raise_for_status()
        return [file["name"] for file in job["files"]]

    again()
    assert sent() == ["m.onnx", "old.npz"]
    again()
    page.get_by_role("button", name="Remove old.npz").click()
    assert sent() == ["m.onnx"]
    again()
    drop(page, {"wrong.npz": samples(nobody=rows)})
    optimise(page)
    expect(refusal(page)).to_contain_text("'nobody'")
    drop(page, {"new.npz": samples(y=rows)})
    assert sent() == ["m.onnx", "new.npz"]


def test_if_the_job_has_gone_its_options_serve_for_files_that_are_chosen_again(page, quick):
    old = wait_for_job(quick, submit(quick, script(), "m.onnx", target="H100"))
    page.get_by_role("link", name="m.onnx").click()
    page.get_by_role("button", name="Run again").click()
    expect(page.get_by_label("Target GPU")).to_have_value("H100")
    quick.delete(old["links"]["self"]).raise_for_status()
    optimise(page)
    expect(refusal(page)).to_contain_text("no job")
    drop(page, {"new.onnx": script()})
    optimise(page)
    job = opened_job(page, quick)
    assert (job["name"], job["options"]["target"]) == ("new.onnx", "H100")

    page.go_back()
    expect(refusal(page)).to_have_text("That job is gone. Choose its files again.")


def test_a_graph_with_a_comma_in_its_name_runs_again(page, quick):
    graphs = ["a, final.onnx", "b.onnx"]
    content = zipped({name: script() for name in graphs})
    old = wait_for_job(quick, submit(quick, content, "m.zip", file_name=graphs))
    page.goto(f"{quick.base_url}/#/again/{old['id']}")
    expect(chosen_files(page)).to_contain_text(["m.zip stored"])
    optimise(page)
    assert opened_job(page, quick)["options"]["file_name"] == graphs
