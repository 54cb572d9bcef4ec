"""A model's folder in the form, and what the page reads of its files."""

import json
import zipfile
from pathlib import PurePosixPath

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from onnxweave import layout
from tests.dashboard.helpers import (
    chosen_files,
    drop_paths,
    model_with,
    opened_job,
    optimise,
    overflow,
    refusal,
)
from tests.service.helpers import pair_bytes, pair_model

HEAVY = 11_000_000


def write(folder, files):
    """A number stands for that many zeros."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(content))
    return folder


def choose_folder(page, folder):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a folder").click()
    chooser.value.set_files(folder)


def sent_names(page, client):
    optimise(page)
    job = opened_job(page, client)
    client.delete(job["links"]["self"]).raise_for_status()
    assert job["folder"]
    return sorted(file["name"] for file in job["files"]), job["options"]["file_name"]


@pytest.fixture
def checkout(tmp_path):
    files = {
        "config.json": b"{}",
        "1_Pooling/config.json": b"{}",
        "model.safetensors": HEAVY,
        ".git/objects/ab/cd": b"history",
        ".env": b"a secret",
        "onnx/model_fp16.onnx": model_with("float16[half] x").SerializeToString(),
    }
    folder = write(tmp_path / "mini", files)
    onnx.save(
        pair_model(), folder / "onnx/model.onnx", save_as_external_data=True, location="w.bin"
    )
    return folder


@pytest.mark.parametrize("give", [drop_paths, choose_folder])
def test_a_folder_is_sent_without_what_it_does_not_need(page, real, checkout, give):
    page.goto(str(real.base_url))
    expect(page.get_by_text("Drop a model")).to_be_visible()
    give(page, checkout)
    expect(chosen_files(page)).to_contain_text(["mini folder, 4 files"])
    left = page.get_by_text("Left out:")
    for name in ("model.safetensors", ".git", ".env"):
        expect(left).to_contain_text(name)
    expect(page.get_by_label("onnx/model_fp16.onnx")).not_to_be_checked()
    expect(page.get_by_label("rows", exact=True)).to_be_visible()
    names = ["1_Pooling/config.json", "config.json", "onnx/model.onnx", "onnx/w.bin"]
    assert sent_names(page, real) == ([f"mini/{name}" for name in names], ["onnx/model.onnx"])


def test_other_graphs_and_files_can_be_ticked(page, quick, checkout):
    drop_paths(page, checkout)
    page.get_by_label("onnx/model.onnx").uncheck()
    optimise(page)
    expect(refusal(page)).to_have_text("Tick a graph to optimise.")
    page.get_by_label("onnx/model_fp16.onnx").check()
    expect(page.get_by_label("half", exact=True)).to_be_visible()
    expect(page.get_by_label("rows", exact=True)).to_be_hidden()
    page.get_by_text("Left out:").click()
    page.get_by_label("model.safetensors").check()
    page.get_by_label("1_Pooling/config.json").uncheck()
    names, graphs = sent_names(page, quick)
    assert {"mini/model.safetensors", "mini/onnx/model_fp16.onnx"} <= set(names)
    assert {"mini/1_Pooling/config.json", "mini/onnx/model.onnx"}.isdisjoint(names)
    assert graphs == ["onnx/model_fp16.onnx"]


def test_heavy_weights_are_sent_if_a_graph_names_them_however_deep(page, quick, tmp_path):
    weights = onnx.numpy_helper.from_array(np.zeros(HEAVY, np.uint8), "w")
    branch = onnx.helper.make_graph([], "branch", [], [], [weights])
    model = model_with("float[n] x")
    model.graph.node.append(onnx.helper.make_node("If", ["x"], [], then_branch=branch))
    config = {"model": {"decoder": {"filename": "text.onnx"}}}
    files = {"genai_config.json": json.dumps(config).encode(), "text.onnx": pair_bytes()}
    folder = write(tmp_path / "chat", files | {"pytorch_model.bin": HEAVY})
    onnx.save(model, folder / "vision.onnx", save_as_external_data=True, location="vision.bin")
    drop_paths(page, folder)
    expect(page.get_by_label("rows", exact=True)).to_be_visible()
    expect(page.get_by_label("n", exact=True)).to_be_hidden()
    names = ["genai_config.json", "text.onnx", "vision.bin", "vision.onnx"]
    assert sent_names(page, quick) == ([f"chat/{name}" for name in names], [])


def test_a_folder_with_no_graph_is_refused_and_the_model_before_it_stays(page, quick, checkout):
    drop_paths(page, checkout)
    expect(chosen_files(page)).to_have_count(1)
    drop_paths(page, checkout / "1_Pooling")
    expect(refusal(page)).to_have_text("The folder 1_Pooling has no .onnx file.")
    expect(chosen_files(page)).to_contain_text(["mini folder"])


def test_a_folder_of_many_files_fits_a_phone(page, quick, tmp_path):
    files = {f"voices/{'long' * 20}{n}.json": b"{}" for n in range(300)}
    model = model_with(f"float[{'wide' * 30}, ?] x").SerializeToString()
    page.set_viewport_size({"width": 360, "height": 700})
    drop_paths(page, write(tmp_path / "many", files | {"m.onnx": model}))
    expect(chosen_files(page)).to_contain_text(["301 files"])
    page.get_by_text("300 other files").click()
    page.get_by_text("More options").click()
    assert page.get_by_role("list", name="Other files").bounding_box()["height"] < 300
    assert overflow(page) <= 0


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_graphs_of_a_zip_can_be_chosen(page, quick, checkout, tmp_path, monkeypatch, method):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    with zipfile.ZipFile(tmp_path / "mini.zip", "w", method) as archive:
        for name in ("config.json", "onnx/model.onnx", "onnx/model_fp16.onnx"):
            archive.write(checkout / name, f"mini/{name}")
    drop_paths(page, tmp_path / "mini.zip")
    expect(page.get_by_label("rows", exact=True)).to_be_visible()
    page.get_by_label("onnx/model_fp16.onnx").check()
    expect(page.get_by_label("half", exact=True)).to_be_visible()
    optimise(page)
    graphs = opened_job(page, quick)["options"]["file_name"]
    assert graphs == ["onnx/model.onnx", "onnx/model_fp16.onnx"]


def test_the_page_ticks_the_graphs_that_the_optimizer_would_take(page, real):
    forms = (
        "quantized quantised q4f16 qint8_avx512_vnni uint8 i8 4bit w4a16 bnb4 qdq awq gptq fp16"
        " bf16 half O3 opt optimized sim simplified slim fused static dynamic cpu gpu cuda arm64"
        " merged v2"
    )
    folders = [
        ["onnx/model.onnx", *(f"onnx/model_{form}.onnx" for form in forms.split())],
        ["encoder_model.onnx", "encoder_model_int8.onnx", "decoder_with_past_model.onnx"],
        ["fp32/model.onnx", "fp16/model.onnx"],
        ["net-int8.onnx", "net-int8-opt.onnx", "other/genai_config.json", "other/model.onnx"],
    ]
    page.goto(str(real.base_url))
    ticked = """async names => {
        const { readLayout } = await import("/static/reading/layout.js");
        return (await readLayout(names.map((name) => ({ name })))).usual.sort();
    }"""
    for names in folders:
        taken = layout.choose([*map(PurePosixPath, names)], (), "top")
        assert page.evaluate(ticked, names) == sorted(map(str, taken))


@pytest.mark.parametrize("graph", ["m.onnx", "onnx/m.onnx"])
def test_hidden_folders_stay_behind_when_a_folders_contents_are_dropped(
    page, quick, tmp_path, graph
):
    files = {graph: pair_bytes(), ".git/config": b"a secret", "extra/config.json": b"{}"}
    drop_paths(page, *write(tmp_path / "all", files).iterdir())
    expect(chosen_files(page).first).to_be_visible()
    optimise(page)
    names = [file["name"].removeprefix("model/") for file in opened_job(page, quick)["files"]]
    assert names == [graph, "extra/config.json"]
