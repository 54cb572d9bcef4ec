"""The page of a job that has succeeded."""

import ast
import zipfile
from pathlib import Path

from playwright.sync_api import expect

from tests.dashboard.helpers import MARKUP, open_report, open_tab
from tests.helpers import files_in, write_folder, write_hub_folder
from tests.service.helpers import pair_model, submit, wait_for_job, zipped

TABS = ("Groups", "Nodes", "Skipped", "Checks", "Run", "Graph")


def woven(report):
    return max(report["groups"], key=lambda group: len(group["members"]))


def test_the_figures_are_the_reports_and_launches_are_called_estimates(page, job):
    report = job["report"]
    page.goto(job["page"])

    chart = page.get_by_role("region", name="Launches per inference")
    expect(chart).to_contain_text("estimated: a count, not a speed-up")
    before, *saved, after = chart.locator(".figure").all_inner_texts()
    assert (int(before), int(after)) == (report["launches"]["before"], report["launches"]["after"])
    assert int(before) + sum(int(each.replace("\N{MINUS SIGN}", "-")) for each in saved) == int(
        after
    )
    widths = [bar.bounding_box()["width"] for bar in chart.locator(".bar").all()]
    assert abs(widths[-1] - widths[0] * int(after) / int(before)) < 1

    checks = report["verification"]["checks"]
    accuracy = page.get_by_role("region", name="Accuracy")
    expect(accuracy).to_contain_text(f"{len(checks)} checks against the original")
    expect(accuracy).to_contain_text("in the emulator, not on a GPU")
    expect(open_tab(page, "Checks").locator("tbody tr")).to_have_count(len(checks))


def test_the_sizes_that_were_chosen_are_shown_as_text(page, job):
    chosen = [{"name": MARKUP, "value": 77, "reason": "for Add 't'"}]
    open_report(page, job, job["report"] | {"chosen": chosen})
    expect(page.get_by_text("Chosen to fit the model")).to_contain_text(f"{MARKUP}=77 (for Add")


def test_times_are_shown_only_as_measured_and_the_tuners_statement_as_it_is(page, job):
    tuning = {"basis": "estimated", "statement": f"nothing was timed {MARKUP}"}
    open_report(page, job, job["report"] | {"tuning": tuning, "bench": None})
    speed = page.get_by_role("region", name="Speed")
    expect(speed).to_have_text(f"Speed estimated{tuning['statement']}")

    names = ("model", "provider", "cuda_graph", "p50_ms", "p99_ms", "problem")
    rows = [
        ("original", "TensorRT", False, None, None, MARKUP),
        ("fused", "CUDA", True, 0.4321, 1.5, None),
    ]
    bench = {"gpu": "T4", "rows": [dict(zip(names, row, strict=True)) for row in rows]}
    page.goto("about:blank")
    open_report(page, job, job["report"] | {"tuning": tuning, "bench": bench})
    expect(speed).to_contain_text("measured on T4")
    none = "\N{EN DASH}"
    cells = ["Original", f"TensorRT{MARKUP}", "no", none, none]
    expect(speed.locator("td")).to_have_text([*cells, "Fused", "CUDA", "yes", "0.4321", "1.500"])


def test_a_groups_ptx_is_whole_and_coloured_by_its_source_kernel(page, job):
    group = woven(job["report"])
    kernel = job["report"]["kernels"][group["kernel"]]
    page.goto(job["page"])

    selection = page.get_by_role("region", name="Selection")
    for fact in (group["name"], group["strategy"], group["reason"]):
        expect(selection).to_contain_text(fact)
    lines = selection.locator(".line").evaluate_all(
        "lines => lines.map(line => [line.textContent, getComputedStyle(line, '::before').color])"
    )
    assert [text.removesuffix("\n") for text, _ in lines] == kernel["ptx"].splitlines()
    colours = {
        (origin, colour) for origin, (_, colour) in zip(kernel["origins"], lines, strict=True)
    }
    assert sorted(origin for origin, _ in colours) == [-1, 0, 1]
    assert len({colour for _, colour in colours}) == 3

    # A node has the colour of its lines.
    for origin, member in enumerate(group["members"]):
        node = page.locator(".node", has_text=member[0]).locator("rect")
        assert (origin, node.evaluate("rect => getComputedStyle(rect).stroke")) in colours

    selection.get_by_role("group", name="Source kernels").get_by_role("button").nth(1).click()
    expect(selection.locator(".line:not(.dim)")).to_have_count(kernel["origins"].count(1))

    with page.expect_download() as saved:
        page.get_by_role("button", name="Save the PTX").click()
    assert Path(saved.value.path()).read_text() == kernel["ptx"]


def test_names_stay_text_everywhere(page, real, job):
    [left] = [each for each in job["report"]["skipped"] if each["operator"] == "Hardmax"]
    assert MARKUP in left["node"]
    page.goto(f"{real.base_url}/#/")
    page.get_by_role("link", name=job["name"], exact=True).click()

    expect(page.get_by_role("heading", level=1)).to_contain_text(f"{MARKUP} it's é.onnx")
    expect(page.locator(".meta").get_by_text(f"rows{MARKUP}=2")).to_be_visible()
    for title in TABS:
        open_tab(page, title)
    skipped = open_tab(page, "Skipped")
    skipped.get_by_role("searchbox").fill("hardmax")
    skipped.get_by_role("button", name=left["node"]).click()
    selection = page.get_by_role("region", name="Selection")
    expect(selection).to_contain_text(left["node"])
    expect(selection).to_contain_text(left["reason"])
    assert page.locator("main img").count() == 0


def test_the_download_is_the_model_that_the_snippets_open(page, real, job):
    page.goto(job["page"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download model").click()
    assert Path(download.value.path()).read_bytes() == real.get(job["links"]["model"]).content

    run = open_tab(page, "Run")
    assert download.value.suggested_filename in strings(
        run.get_by_role("group", name="Python").inner_text()
    )
    expect(run.get_by_role("group", name="C++")).to_contain_text(download.value.suggested_filename)


def test_each_graph_of_a_folder_has_its_report_and_its_code(page, real, tmp_path):
    graphs = {name: pair_model() for name in ("onnx/decoder.onnx", "onnx/encoder.onnx")}
    content = zipped(files_in(write_hub_folder(tmp_path / "t5", graphs)))
    job = wait_for_job(real, submit(real, content, "t5.zip", arch="sm_90"))
    page.goto(f"{real.base_url}/#/jobs/{job['id']}")
    for name in graphs:
        page.get_by_label("The report of").select_option(name)
        page.reload()
        run = open_tab(page, "Run")
        expect(run.get_by_role("group", name="Python")).to_contain_text(f'"t5.fused/{name}"')
        expect(run.get_by_role("group", name="C++")).to_contain_text('"t5.fused/libonnxweave')


def test_a_folder_is_downloaded_as_a_zip_and_opened_by_genai(page, real, tmp_path):
    content = zipped(files_in(write_folder(tmp_path / "chat", pair_model())))
    job = wait_for_job(real, submit(real, content, "chat.zip", arch="sm_90"))
    page.goto(f"{real.base_url}/#/jobs/{job['id']}")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download folder").click()
    assert download.value.suggested_filename == "chat.fused.zip"
    assert "libonnxweave_runtime.so" in zipfile.ZipFile(download.value.path()).namelist()
    run = open_tab(page, "Run")
    expect(run).to_contain_text("Unpack chat.fused.zip into a folder named chat.fused.")
    assert 'Model("chat.fused")' in run.get_by_role("group", name="Python").inner_text()


def strings(code):
    return [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)]


def test_a_file_name_cannot_leave_its_quotes_in_a_snippet(page, job):
    stem = 'a");exit()#\\\n1\N{RIGHT-TO-LEFT OVERRIDE}é.fused'
    packed = job | {"result": job["result"] | {"filename": f"{stem}.zip"}}
    page.route(f"**{job['links']['self']}", lambda route: route.fulfill(json=packed))
    page.goto(job["page"])

    run = open_tab(page, "Run")
    code = run.get_by_role("group", name="Python").inner_text()
    assert f"{stem}.onnx" in strings(code)
    assert "\N{RIGHT-TO-LEFT OVERRIDE}" not in code
    expect(run).to_contain_text("Unpack")


def test_a_report_from_before_graphs_and_kernels_still_opens(page, real, job):
    later = ("graph", "kernels", "rewrites", "latency", "timelines", "original", "inputs", "chosen")
    report = {k: v for k, v in job["report"].items() if k not in later}
    report["launches"] = {"before": 4, "after": 2, "basis": "estimated"}
    open_report(page, job | {"page": f"{real.base_url}/#{job['id']}"}, report)
    expect(page.get_by_role("tabpanel")).to_contain_text(woven(report)["reason"])
    expect(page.get_by_role("region", name="Verdict")).to_contain_text(report["summary"])
    expect(open_tab(page, "Run")).to_contain_text('feeds = dict(np.load("inputs.npz"))')


def test_a_failed_check_comes_first_and_an_error_that_is_not_finite_is_not_zero(page, job):
    verification = job["report"]["verification"]
    wrong = {"subject": "late", "passed": False, "relative_error": None, "problem": "NaN differs"}
    checks = [*verification["checks"], verification["checks"][0] | wrong]
    changed = {"checks": checks, "passed": False, "notes": ["late stayed unfused"]}
    open_report(page, job, job["report"] | {"verification": verification | changed})

    accuracy = page.get_by_role("region", name="Accuracy")
    for text in ("failed", "not finite", "stayed unfused"):
        expect(accuracy).to_contain_text(text)
    expect(open_tab(page, "Checks").locator("tbody tr").first).to_contain_text("NaN differs")


def test_accuracy_is_green_only_if_checks_ran_and_nothing_is_unchecked(page, job):
    stored = {k: v for k, v in job["report"]["verification"].items() if k != "unchecked"}
    gaps = [f"No sample takes the else branch of {MARKUP}.", "No sample reaches 6."]
    accuracy = page.get_by_role("region", name="Accuracy")
    for changes, verdict in [
        ({}, "passed"),
        ({"unchecked": gaps}, "partly checked"),
        ({"checks": []}, "not checked"),
    ]:
        page.goto("about:blank")
        open_report(page, job, job["report"] | {"verification": stored | changes})
        expect(accuracy.locator(".badge")).to_have_text(verdict)
        expect(page.get_by_role("region", name="Verdict")).to_contain_text(f"Accuracy: {verdict}")
        expect(page.locator(".passed")).to_have_count(2 * (verdict == "passed"))
        expect(accuracy.get_by_role("listitem")).to_have_text(changes.get("unchecked", []))
