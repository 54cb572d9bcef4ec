"""The job list, and the page of a job that has no result."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import MARKUP
from tests.service.helpers import script, submit


def test_a_job_is_followed_live_to_its_end(page, quick, tmp_path):
    job_id = submit(quick, script(hold=tmp_path / "go"), "held.onnx")
    expect(page.get_by_role("row", name="held.onnx")).to_contain_text("running")
    with page.expect_request(f"**/jobs/{job_id}/events"):
        page.get_by_role("link", name="held.onnx").click()
    expect(page.get_by_role("list", name="Stages").locator("[aria-current]")).to_be_visible()
    expect(page.get_by_role("progressbar")).to_be_visible()

    (tmp_path / "go").touch()
    expect(page.get_by_role("link", name="Download model")).to_be_visible()
    expect(page.get_by_role("region", name="Launches per inference")).to_be_visible()
    expect(page.get_by_role("progressbar")).to_be_hidden()


def test_a_job_is_cancelled_and_is_deleted_only_once_that_is_confirmed(page, quick, tmp_path):
    path = f"/jobs/{submit(quick, script(hold=tmp_path / 'never'), 'held.onnx')}"
    page.get_by_role("button", name="Cancel held.onnx").click()
    expect(page.get_by_role("row", name="held.onnx")).to_contain_text("cancelled")

    page.get_by_role("button", name="Delete held.onnx").click()
    page.keyboard.press("Enter")  # The focus starts on "Keep".
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.get_by_role("link", name="held.onnx").click()
    page.get_by_role("button", name="Delete held.onnx").click()
    assert quick.get(path).json()["status"] == "cancelled"
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert quick.get(path).status_code == 404


def test_a_failure_gives_its_reason_as_text(page, quick):
    submit(quick, script(fail=f"node {MARKUP} is wrong"), "bad.onnx")
    expect(page.get_by_role("row", name="bad.onnx")).to_contain_text(f"{MARKUP} is wrong")
    page.get_by_role("link", name="bad.onnx").click()
    expect(page.locator("main").get_by_role("alert")).to_contain_text(f"{MARKUP} is wrong")
    assert page.locator("main img").count() == 0


def test_the_list_is_paged_and_filtered(page, quick, tmp_path):
    ids = [submit(quick, script(hold=tmp_path / "never"), f"m{n}.onnx") for n in range(22)]
    quick.post(f"/jobs/{ids[5]}/cancel").raise_for_status()
    names = page.get_by_role("table").get_by_role("link")
    expect(names).to_have_text([f"m{n}.onnx" for n in range(21, 1, -1)])
    page.get_by_role("button", name="Older", exact=True).click()
    expect(names).to_have_text(["m1.onnx", "m0.onnx"])
    page.get_by_label("Status").select_option("cancelled")
    expect(names).to_have_text(["m5.onnx"])


def queue_up(page, client, tmp_path, count):
    """The ids of `count` jobs that wait, newest first, once the list shows only them."""
    submit(client, script(hold=tmp_path / "never"), "running.onnx")
    ids = [submit(client, script(), f"m{n}.onnx") for n in range(count)]
    page.get_by_label("Status").select_option("queued")
    expect(page.get_by_role("table").get_by_role("link")).to_have_count(count)
    return ids[::-1]


def statuses(client, ids):
    return [client.get(f"/jobs/{each}").json()["status"] for each in ids]


def test_a_double_click_on_cancel_cancels_one_job(page, quick, tmp_path):
    ids = queue_up(page, quick, tmp_path, 3)
    page.get_by_role("button", name="Cancel m2.onnx").hover()
    for count in (1, 2, 1):  # A double click, and then a slow one's second half.
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        for _ in range(2):
            page.wait_for_event("requestfinished", lambda request: "status=" in request.url)
    assert statuses(quick, ids) == ["cancelled", "queued", "queued"]
    page.mouse.move(0, 0)
    expect(page.get_by_role("table").get_by_role("link")).to_have_text(["m1.onnx", "m0.onnx"])


def test_a_new_job_does_not_move_the_button_under_the_pointer(page, quick, tmp_path):
    ids = queue_up(page, quick, tmp_path, 2)
    page.get_by_role("button", name="Cancel m0.onnx").hover()
    ids.insert(0, submit(quick, script(), "m2.onnx"))
    for _ in range(2):
        page.wait_for_event("requestfinished", lambda request: "status=" in request.url)
    with page.expect_response("**/cancel"):
        page.mouse.down()
        page.mouse.up()
    assert statuses(quick, ids) == ["queued", "queued", "cancelled"]


def test_a_double_click_does_not_press_the_button_that_takes_the_place_of_its_own(
    page, quick, tmp_path
):
    submit(quick, script(hold=tmp_path / "never"), "held.onnx")
    page.get_by_role("button", name="Cancel held.onnx").click()
    expect(page.get_by_role("button", name="Run again held.onnx")).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert "again" not in page.evaluate("location.hash")


@pytest.mark.parametrize("on_its_page", [False, True])
def test_a_buttons_error_goes_with_its_cause(page, quick, tmp_path, on_its_page):
    submit(quick, script(hold=tmp_path / "go"), "held.onnx")
    if on_its_page:
        page.get_by_role("link", name="held.onnx").click()
        expect(page.get_by_role("progressbar")).to_be_visible()
    page.route("**/cancel", lambda route: route.abort())
    page.get_by_role("button", name="Cancel held.onnx").click()
    expect(fault := page.locator("main").get_by_text("does not answer")).to_be_visible()
    (tmp_path / "go").touch()
    expect(fault).to_be_hidden()


def test_the_list_leads_with_time(page, real, job):
    page.goto(str(real.base_url))
    row = page.get_by_role("row").filter(has=page.locator(f"#open-{job['id']}"))
    expect(row).to_contain_text(job["report"]["latency"]["verdict"])
