"""A service with tokens."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.dashboard.helpers import (
    TOKENS,
    chosen_files,
    drop,
    opened_job,
    optimise,
    sign_in,
    start_slow_upload,
)
from tests.service.helpers import script, submit


def test_each_token_sees_only_its_own_jobs(page, guarded):
    job_id = submit(guarded, script(), "private.onnx")
    page.goto(f"{guarded.base_url}/#/jobs/{job_id}")
    expect(page.get_by_label("Token")).to_be_focused()
    sign_in(page, "wrong")
    expect(page.locator("form").get_by_role("alert")).to_contain_text("token")

    sign_in(page, f" {TOKENS[0]} ")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download model").click()
    assert Path(download.value.path()).read_bytes() == guarded.get(f"/jobs/{job_id}/model").content
    readable = "JSON.stringify([location, document.cookie, localStorage, sessionStorage])"
    assert TOKENS[0] not in page.evaluate(readable)

    page.reload()
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.get_by_role("link", name="private.onnx")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert "private" not in page.content()

    sign_in(page, TOKENS[1])
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("heading", name="No such job")).to_be_visible()


def test_a_session_that_ends_asks_for_the_token_again(page, quick):
    page.get_by_role("link", name="Health").click()
    expect(page.get_by_role("region", name="Jobs finished")).to_be_visible()
    page.context.clear_cookies()
    sign_in(page, TOKENS[0])
    expect(page.get_by_role("region", name="Workers")).to_contain_text("NVIDIA H100")


def test_signing_out_clears_other_tabs_though_hidden_and_spoils_a_copied_cookie(page, quick):
    job_id = submit(quick, script(), "private.onnx")
    [copy] = page.context.cookies()
    other = page.context.new_page()
    other.goto(f"{quick.base_url}/#/jobs/{job_id}")
    other.get_by_role("button", name="Delete private.onnx").click()
    expect(other.get_by_role("dialog")).to_contain_text("private.onnx")
    other.evaluate("Object.defineProperty(document, 'hidden', { value: true }) && null")

    page.get_by_role("button", name="Sign out").click()
    expect(other.get_by_label("Token")).to_be_visible()
    expect(other.locator("dialog")).to_have_count(0)
    assert "private" not in other.content()
    page.context.add_cookies([copy])
    assert page.evaluate("fetch('/jobs').then((response) => response.status)") == 401

    sign_in(page, TOKENS[0])
    expect(other.get_by_role("button", name="Sign out")).to_be_visible()


def test_a_page_that_follows_a_job_leaves_when_the_sign_in_is_ended_elsewhere(
    page, quick, tmp_path
):
    job_id = submit(quick, script(hold=tmp_path / "never"), "private.onnx")
    with page.expect_response("**/events"):
        page.goto(f"{quick.base_url}/#/jobs/{job_id}")
    [copy] = page.context.cookies()
    cookie = {"Cookie": f"{copy['name']}={copy['value']}"}
    quick.delete("/session", headers=cookie).raise_for_status()
    expect(page.get_by_label("Token")).to_be_visible()
    assert "private" not in page.content()


def test_signing_out_stops_an_upload(page, quick):
    start_slow_upload(page)
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/optimize")):
        page.get_by_role("button", name="Sign out").click()
    assert quick.get("/jobs").json()["jobs"] == []


def test_the_back_button_shows_nothing_of_an_ended_sign_in(page, quick):
    submit(quick, script(), "private.onnx")
    expect(page.get_by_role("link", name="private.onnx")).to_be_visible()
    page.goto(f"{quick.base_url}/jobs")
    page.goto(f"{quick.base_url}/#/health")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.go_back().status == 401
    page.go_back()
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_sign_out_that_fails_says_so(page, quick):
    page.route("**/session", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("You are still signed in")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("You are still signed in")).to_be_hidden()
    expect(page.get_by_label("Token")).to_be_visible()


def fill_form(page):
    drop(page, {"secret.onnx": script()})
    page.get_by_label("Convert an fp32 model").check()
    expect(chosen_files(page)).to_have_count(1)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_sign_in_that_ends_says_so_and_keeps_the_form_for_the_same_token(
    page, quick, is_reloaded
):
    submit(quick, script(), "private.onnx")
    if is_reloaded:
        page.reload()
    expect(page.get_by_role("link", name="private.onnx")).to_be_visible()
    fill_form(page)
    page.get_by_role("button", name="Delete private.onnx").click()
    page.context.clear_cookies()
    expect(page.get_by_text("Your sign-in has ended")).to_be_visible()
    expect(page.locator("dialog")).to_have_count(0)
    assert "secret" not in page.content()

    sign_in(page, "wrong")
    expect(page.locator("form").get_by_role("alert")).to_be_visible()
    page.get_by_label("Token").fill(TOKENS[0])
    expect(page.locator("form").get_by_role("alert")).to_be_hidden()
    page.keyboard.press("Enter")
    optimise(page)
    job = opened_job(page, quick)
    assert (job["name"], job["options"]["precision"]) == ("secret.onnx", "fp16")


@pytest.mark.parametrize("how", ["another token", "sign-out"])
def test_the_form_is_not_kept_for_another_token_or_past_a_sign_out(page, quick, how):
    fill_form(page)
    if how == "sign-out":
        page.get_by_role("button", name="Sign out").click()
    else:
        page.context.clear_cookies()
    sign_in(page, TOKENS[how == "another token"])
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    expect(page.get_by_label("Convert an fp32 model")).not_to_be_checked()
    assert "secret" not in page.content()
