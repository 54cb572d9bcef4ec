"""The form's options, and the sizes that it asks for."""

import onnx
import pytest
from playwright.sync_api import expect

from onnxweave.cost.gpus import GPUS
from onnxweave.options import MATMUL_MODES, STRATEGIES
from onnxweave_service.api.options import FIELDS
from tests.dashboard.helpers import (
    MARKUP,
    chosen_files,
    drop,
    model_with,
    odd_model,
    opened_job,
    optimise,
    refusal,
)
from tests.service.helpers import script, submit, zipped

UNREADABLE = {"m.onnx": b"\xff" * 40}  # The stand-in takes it all the same.


def described(page, job):
    return page.evaluate(
        "async job => (await import('/static/options.js')).describeOptions(job)", job
    )


def boxes(page):
    return page.get_by_role("group", name="Typical sizes").locator("label:visible:has([type=text])")


def test_the_form_offers_every_option_and_choice_of_the_service(page, real):
    page.goto(str(real.base_url))
    expect(page.locator("[name=strategy] option")).to_have_text(list(STRATEGIES))
    expect(page.locator("[name=matmul] option")).to_have_text(list(MATMUL_MODES))
    expect(page.locator("[name=target] option")).to_have_text(["auto", *(g.name for g in GPUS)])
    names = page.locator("form [name]").evaluate_all("all => all.map(each => each.name)")
    assert sorted(names) == sorted(FIELDS)


def test_options_are_sent_as_people_type_them_and_each_is_described(page, quick):
    drop(page, {"old.onnx": b"replaced"})
    drop(page, {"My Model.ONNX": UNREADABLE["m.onnx"]})
    page.get_by_label("Dimensions").fill("batch = 1, past + 1=8 width=3;")
    page.get_by_label("Target GPU").select_option("H100")
    page.get_by_text("More options").click()
    page.get_by_label("Input shapes").fill("a=1,128, b=[2, 3] c=4 x 5; d=6")
    page.get_by_label("Architectures").fill("8.0, SM 90a")
    page.get_by_label("Strategy").select_option("partition")
    page.get_by_label("Priority").fill("7")
    page.get_by_label("Seconds to tune").fill("2.5")
    for flag in ("Never round", "Convert an fp32 model", "give way", "Freeze", "Wait for a worker"):
        page.get_by_label(flag).check()
    optimise(page)

    job = opened_job(page, quick)
    assert job["name"] == "My Model.ONNX"
    assert job["options"]["dims"] == {"batch": 1, "past + 1": 8, "width": 3}
    assert job["options"]["shapes"] == {"a": [1, 128], "b": [2, 3], "c": [4, 5], "d": [6]}
    assert described(page, job) == [
        *("batch=1", "past + 1=8", "width=3", "a=1x128", "b=2x3", "c=4x5", "d=6", "sizes frozen"),
        *("for H100", "converted to fp16", "sm_80", "sm_90", "strategy partition", "priority 7"),
        *("tuning up to 2.5 s", "no TF32", "preemptible", "on a worker with a GPU"),
    ]


def test_a_job_with_the_defaults_has_nothing_to_describe(page, quick):
    assert described(page, quick.get(f"/jobs/{submit(quick, script())}").json()) == []


def test_a_dimension_takes_several_sizes(page, quick):
    drop(page, UNREADABLE)
    page.get_by_label("Dimensions").fill("batch=1,8, length = 16, 32 3d=2")
    optimise(page)
    dims = opened_job(page, quick)["options"]["dims"]
    assert dims == {"batch": [1, 8], "length": [16, 32], "3d": 2}


@pytest.mark.parametrize("name", ["m.onnx", "m.zip"])
def test_the_models_inputs_appear_with_a_box_for_each_open_size(page, quick, name):
    model = model_with(
        'float[batch, 3, ?] x, int64[batch, "past + new"] mask, bool flag, float[2] w'
    )
    model.graph.initializer.append(onnx.helper.make_tensor("w", 1, [2], [1, 2]))
    content = model.SerializeToString()
    page.get_by_label("Dimensions").fill("batch=2")
    drop(page, {name: zipped({"top/m.onnx": content}) if name == "m.zip" else content})
    expect(
        page.get_by_role("list", name="The model's inputs").get_by_role("listitem")
    ).to_have_text(
        ["xfloat32, batch × 3 × ?", "maskint64, batch × past + new", "flagbool, scalar"]  # noqa: RUF001
    )
    expect(boxes(page)).to_have_text(["batch", "past", "new", "x"])
    expect(page.get_by_label("batch", exact=True)).to_have_value("2")
    page.get_by_label("past", exact=True).fill("0, 64")
    page.get_by_label("x", exact=True).fill("2x3x9")
    optimise(page)
    options = opened_job(page, quick)["options"]
    assert (options["dims"], options["shapes"]) == ({"batch": 2, "past": [0, 64]}, {"x": [2, 3, 9]})


def test_a_dimensions_name_stays_text(page, quick):
    drop(page, {"m.onnx": odd_model()[0]})
    page.get_by_label(f"rows{MARKUP}").fill("3")
    assert page.locator("main img").count() == 0
    optimise(page)
    assert opened_job(page, quick)["options"]["dims"] == {f"rows{MARKUP}": 3}


def test_an_unknown_dimension_is_refused_and_nothing_is_lost(page, real):
    page.goto(str(real.base_url))
    page.get_by_label("Dimensions").fill("rows=2 colums=4")
    drop(page, {"m.onnx": script()})
    optimise(page)
    expect(refusal(page)).to_contain_text("'colums'")
    expect(page.get_by_label("Dimensions")).to_be_focused()
    expect(page.get_by_label("Dimensions")).to_have_value("colums=4")
    expect(page.get_by_label("rows", exact=True)).to_have_value("2")
    expect(chosen_files(page)).to_contain_text(["m.onnx"])

    page.get_by_label("Dimensions").fill("")
    page.get_by_label("rows", exact=True).fill("two")
    optimise(page)
    expect(refusal(page)).to_contain_text("two")
    expect(page.get_by_label("rows", exact=True)).to_be_focused()


def test_the_sizes_of_one_model_do_not_go_with_the_next(page, quick):
    drop(page, {"a.onnx": model_with("float[batch, width] x").SerializeToString()})
    page.get_by_label("batch", exact=True).fill("2")
    page.get_by_label("width", exact=True).fill("3")
    drop(page, {"b.onnx": model_with("float[batch, height] x").SerializeToString()})
    expect(boxes(page)).to_have_text(["batch", "height"])
    optimise(page)
    assert opened_job(page, quick)["options"]["dims"] == {"batch": 2}


@pytest.mark.parametrize("is_readable", [True, False])
def test_freeze_asks_for_the_sizes_that_it_would_freeze(page, quick, is_readable):
    drop(page, {"m.onnx": script()} if is_readable else UNREADABLE)
    page.get_by_label("Freeze").check()
    expect(page.get_by_text("the model stays dynamic")).to_be_hidden()
    optimise(page)
    expect(refusal(page)).to_contain_text("To freeze the sizes")
    assert quick.get("/jobs").json()["jobs"] == []
    page.keyboard.type("4" if is_readable else "rows=4")
    page.keyboard.press("Enter")
    options = opened_job(page, quick)["options"]
    assert (options["static"], options["dims"]) == (True, {"rows": 4})


def test_folded_options_are_named_on_the_fold_and_none_outlasts_its_job(page, quick):
    drop(page, {"m.onnx": script()})
    page.get_by_label("rows", exact=True).fill("4")
    page.get_by_label("Freeze").check()
    page.get_by_text("More options").click()
    page.get_by_label("Never round").check()
    page.get_by_text("More options").click()
    expect(page.locator("summary:visible")).to_have_text("More options no TF32")
    optimise(page)
    assert not opened_job(page, quick)["options"]["tf32"]

    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.get_by_text("the model stays dynamic")).to_be_visible()
    drop(page, {"next.onnx": script()})
    optimise(page)
    assert described(page, opened_job(page, quick)) == []


def test_only_a_named_dimension_is_said_to_take_several_sizes(page, quick):
    sizes = page.get_by_role("group", name="Typical sizes")
    drop(page, {"m.onnx": model_with("float[?, ?] x").SerializeToString()})
    expect(sizes).to_contain_text("one whole shape")
    expect(sizes).not_to_contain_text("several")
    drop(page, {"m.onnx": model_with("float[rows, 4] x").SerializeToString()})
    expect(sizes).to_contain_text("several")
    expect(sizes).not_to_contain_text("one whole shape")
