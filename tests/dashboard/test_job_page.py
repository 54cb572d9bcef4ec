"""A job's times, the way from any node to what became of it, its address, and its code."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from playwright.sync_api import expect

from onnxweave.wording import duration
from tests.dashboard.helpers import finished, model_with, open_report, open_tab, overflow

# Three products that are joined into one, a node that does nothing, and one that nothing reads.
_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
block (int64[batch, length] ids, bool[batch, length, 1] mask, float gain)
    => (float[batch, length, 64] out, float[batch, length, 64] best)
{
    [embed] x = Gather(table, ids)
    [copy] y = Identity(x)
    [q] q = MatMul(y, wq)
    [k] k = MatMul(y, wk)
    [v] v = MatMul(y, wv)
    [unused] nothing = Cos(v)
    [mul_10] a = Mul(q, k)
    [mul_1] b = Mul(a, gain)
    [masked] out = Where(mask, b, v)
    [mul] best = Hardmax(out)
}
"""
LENGTHS = (16, 4096, 1)
ODD_INPUT = 'gain"\n\N{RIGHT-TO-LEFT OVERRIDE}'


@pytest.fixture(scope="module")
def block(real):
    model, rng = onnx.parser.parse_model(_MODEL), np.random.default_rng(0)
    for name, rows in {"table": 5, "wq": 64, "wk": 64, "wv": 64}.items():
        weights = rng.standard_normal((rows, 64), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    model.graph.input[2].name = model.graph.node[7].input[1] = ODD_INPUT
    dim = ["batch=2", "length=" + ",".join(map(str, LENGTHS))]
    name = "~block 12:30?.onnx"  # The browser saves its result under another name.
    return finished(
        real, model.SerializeToString(), name, target="H100", dim=dim, tf32=False, tune_seconds=7
    )


def bars(page, side):
    return page.locator(".lane").nth(("before", "after").index(side)).locator("rect")


def widths(page, side):
    return bars(page, side).evaluate_all("bars => bars.map(b => b.getBoundingClientRect().width)")


def selection(page):
    return page.get_by_role("region", name="Selection")


def test_the_verdict_leads_and_says_that_it_is_an_estimate(page, block):
    latency = block["report"]["latency"]
    page.goto(block["page"])
    verdict = page.get_by_role("region").first
    expect(verdict).to_contain_text(latency["verdict"])
    before, after = duration(latency["before_us"]), duration(latency["after_us"])
    expect(verdict.locator(".headline")).to_have_text(
        f"{before} → {after}estimated one run on H100 at length=16"
    )
    expect(verdict).to_be_in_viewport(ratio=1)
    for option in ("TF32", "7"):
        expect(page.locator(".meta li", has_text=option).first).to_be_visible()


def test_the_page_writes_times_as_the_reports_sentences_do(page, real):
    times = [0, 0.0371, 0.5, 1, 12.84, 99.94, 100, 385.1, 12_345.6, -3.2]
    page.goto(str(real.base_url))
    script = "async times => times.map((await import('/static/format.js')).microseconds)"
    assert page.evaluate(script, times) == list(map(duration, times))


def test_both_timelines_have_one_scale_at_each_size(page, block):
    page.goto(block["page"])
    plot = page.get_by_role("region", name="Time against size")
    chart = page.get_by_role("region", name="Where the time goes")
    for length, timeline in zip(LENGTHS, block["report"]["timelines"], strict=True):
        plot.get_by_role("button").nth(sorted(LENGTHS).index(length)).click()
        expect(chart.get_by_role("heading").first).to_contain_text(f"on H100 at length={length}")
        times = [
            launch["microseconds"] for side in ("before", "after") for launch in timeline[side]
        ]
        drawn = [*widths(page, "before"), *widths(page, "after")]
        assert drawn == pytest.approx(np.multiply(times, sum(drawn) / sum(times)), abs=0.1)
        full = page.locator(".lanes").bounding_box()["width"]
        assert sum(widths(page, "before")) == pytest.approx(full, abs=1)
    page.get_by_role("button", name="Stretch the timelines").click()
    assert sum(widths(page, "before")) == pytest.approx(2 * full, abs=1)


def test_the_plot_has_each_size_in_order_and_fills_only_measured_points(page, block):
    latency = block["report"]["latency"]
    times = {"before_us": 400, "after_us": 100, "floor_us": 0}
    first, large, small = (case | times for case in latency["cases"])
    cases = [first | {"basis": "measured", "after_us": 300}, large | {"after_us": 200}, small]
    open_report(page, block, block["report"] | {"latency": latency | {"cases": cases}})

    plot = page.get_by_role("region", name="Time against size")
    expect(plot.locator("button strong")).to_have_text(["1", "16", "4,096"])
    expect(plot.locator("span.after")).to_have_text(["0.100 ms", "0.300 ms", "0.200 ms"])
    expect(plot).to_contain_text("a filled point is measured")
    expect(plot.locator("button", has=page.locator(".measured"))).to_contain_text(["16"])
    low, high, middle = (dot.bounding_box()["y"] for dot in plot.locator(".dots .after").all())
    assert high < middle < low and middle == pytest.approx((low + high) / 2, abs=0.5)
    expect(page.get_by_role("region", name="Where the time goes")).to_contain_text("estimated on")


def test_sixteen_sizes_fit_a_desk_and_a_phone_scrolls_to_the_one_in_the_link(page, block):
    report, first = block["report"], block["report"]["latency"]["cases"][0]
    cases = [first | {"shapes": {"ids": [2, length]}} for length in range(1, 17)]
    many = {"latency": report["latency"] | {"cases": cases}, "timelines": report["timelines"] * 6}
    open_report(page, block | {"page": f"{block['page']}?size=16"}, report | many)
    columns = page.get_by_role("region", name="Time against size").get_by_role("button")
    for at in (0, 15):
        expect(columns.nth(at)).to_be_in_viewport(ratio=0.9)
    page.set_viewport_size({"width": 340, "height": 2000})
    page.reload()
    expect(columns.nth(15)).to_be_in_viewport(ratio=0.9)


def test_the_verdict_names_the_sizes_that_were_chosen_and_axes_without_a_name(page, real):
    model = model_with("float[a, b] x")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "?"
    page.goto(finished(real, model.SerializeToString(), "marks.onnx", shape="x=3x5")["page"])
    expect(page.locator(".headline")).to_contain_text("at x[0]=3, x[1]=5")
    plot = page.get_by_role("region", name="Time against size")
    expect(plot).to_contain_text("At x[0]=3, x[1]=5.")
    expect(plot).not_to_contain_text("several sizes")  # Only a named dimension takes them.


def test_a_frozen_job_shows_the_sizes_that_were_chosen_for_it(page, real):
    model = model_with("float[batch, length] x, float gain")
    frozen = finished(real, model.SerializeToString(), "frozen.onnx", static=True)
    [value, _] = onnx.load_from_string(real.get(frozen["links"]["model"]).content).graph.input
    rows, columns = (dim.dim_value for dim in value.type.tensor_type.shape.dim)
    page.goto(frozen["page"])
    expect(page.get_by_role("region", name="Verdict")).to_contain_text(
        f"Frozen: it takes only x={rows}x{columns}, gain=scalar."
    )


def test_a_lane_accounts_for_a_bar_that_is_no_launch(page, block):
    page.goto(block["page"])
    after = block["report"]["launches"]["after"]
    expect(bars(page, "after")).to_have_count(after + 1)  # CUDA has no Hardmax.
    expect(page.locator(".lane").last).to_contain_text(f"{after} launches and 1 node on the CPU")


def test_a_launch_leads_to_its_ptx_and_lights_what_it_replaced(page, block):
    report = block["report"]
    before, after = (report["timelines"][0][side] for side in ("before", "after"))
    group = next(group for group in report["groups"] if "masked" in group["nodes"])
    page.goto(f"{block['page']}?tab=checks")

    bars(page, "after").nth([launch["group"] for launch in after].index(group["name"])).click()
    expect(selection(page).get_by_role("heading", level=3)).to_contain_text(group["name"])
    expect(selection(page).get_by_role("group", name="PTX")).to_be_visible()
    lit = bars(page, "before").evaluate_all("bars => bars.map(bar => bar.matches('.lit'))")
    names = {name for launch, on in zip(before, lit, strict=True) if on for name in launch["nodes"]}
    assert {"mul_1", "mul_10", "masked"} <= names and "mul" not in names

    page.get_by_role("searchbox", name="Find a node").fill("mul")
    expect(page.locator(".readout")).to_contain_text("ORT's Hardmax")
    page.get_by_role("group", name="Launches").press("ArrowUp")
    expect(page.locator(".readout")).to_contain_text("Before")
    expect(selection(page)).to_contain_text("Hardmax")


def test_each_node_of_the_original_is_found_by_its_own_name(page, block):
    original = {node["name"]: node for node in block["report"]["original"]}
    assert set(original) == {node.name for node in onnx.parser.parse_model(_MODEL).graph.node}
    assert {node["fate"] for node in original.values()} == {"kept", "merged", "removed"}
    page.goto(block["page"])
    for name, node in original.items():
        page.get_by_role("searchbox", name="Find a node").fill(name)
        page.wait_for_url(f"**?node={name}")
        if node["fate"] == "kept":
            expect(page.locator(".fate")).to_be_hidden()
        else:
            expect(page.locator(".fate h3")).to_have_text(f"{name} {node['fate']}")
            expect(page.locator(".fate")).to_contain_text(node["reason"], ignore_case=True)
        page.locator(".viewport").scroll_into_view_if_needed()
        shown = [f"{each} (" for each in node["into"][:1]]
        expect(page.locator(".node.selected title")).to_contain_text(shown)

    nodes = open_tab(page, "Nodes")
    expect(nodes.locator("tbody tr")).to_have_count(len(original))
    nodes.get_by_role("button", name="unused").click()
    expect(selection(page)).to_contain_text("unused removed")
    expect(page.locator(".node.selected")).to_have_count(0)


def test_a_group_has_the_number_of_its_name_in_every_view(page, block):
    page.goto(block["page"])
    for group in block["report"]["groups"]:
        number = group["name"].rpartition("_")[2]
        page.get_by_role("searchbox", name="Find a node").fill(f"#{number}")
        expect(page.locator(".group.selected text")).to_contain_text(f"#{number} ")
        page.locator(".group.selected text").click()
        for view in (".graph-pane [role=status]", ".contents h3", ".readout"):
            expect(page.locator(view)).to_contain_text(group["name"])


def test_a_reload_and_a_link_keep_the_tab_the_size_and_the_selection(page, job, block):
    page.goto(block["page"])
    page.get_by_role("searchbox", name="Find a node").fill("copy")
    page.get_by_role("button", name="length=4096").click()
    open_tab(page, "Checks")
    link = page.url
    for arrive in (page.reload, lambda: (page.goto(job["page"]), page.goto(link))):
        arrive()
        expect(page.get_by_role("tab", selected=True)).to_contain_text("Checks")
        expect(page.get_by_role("button", pressed=True)).to_contain_text("4,096")
    expect(open_tab(page, "Graph").locator(".fate")).to_contain_text("copy removed")

    # A name that needs escaping comes back, and a place that the report lacks is ignored.
    page.goto(job["page"])
    page.get_by_role("searchbox", name="Find a node").fill("Hardmax")
    page.reload()
    expect(selection(page).get_by_role("heading", level=3)).to_contain_text("Hardmax</title>")
    page.goto(f"{block['page']}?tab=none&size=9&node=%ZZ&graph=none")
    expect(selection(page).get_by_role("group", name="PTX")).to_be_visible()


def test_the_python_snippet_runs_on_the_download(page, block, tmp_path):
    page.goto(f"{block['page']}?tab=run")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download model").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    code = page.get_by_role("group", name="Python").inner_text()
    Path(tmp_path, "run.py").write_text(f"{code}print([each.shape for each in outputs])")
    ran = subprocess.run([sys.executable, "run.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.endswith("[(2, 16, 64), (2, 16, 64)]\n")


def test_a_model_that_cannot_be_run_is_not_called_passed_and_gives_its_reason(page, real):
    text = '<ir_version: 8, opset_import: ["" : 17, "my": 1]> g (float[4] x) => (float[4] y)'
    model = onnx.parser.parse_model(text + "{ y = my.Odd(x) }")
    lone = finished(real, model.SerializeToString(), "lone.onnx")
    page.goto(lone["page"])
    verdict = page.get_by_role("region", name="Verdict")
    expect(verdict).to_contain_text("Accuracy: partly checked")
    expect(verdict).to_contain_text("cannot run it")
    expect(bars(page, "after")).to_have_count(1)


def test_a_phone_shows_every_tab_whole_and_steps_through_the_launches(page, block):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(block["page"])
    page.get_by_role("button", name="Next launch").click()
    expect(page.locator(".readout")).to_contain_text("After, 1 of")
    page.locator(".readout").get_by_role("button").click()
    expect(page.locator(".node.selected")).to_be_in_viewport()
    hidden = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length"
    for tab in page.get_by_role("tab").all():
        assert tab.bounding_box()["x"] + tab.bounding_box()["width"] <= 340
        tab.click()
        assert overflow(page) <= 0
        assert page.locator(".scroll:has(table)").evaluate_all(hidden) == 0, tab.inner_text()
