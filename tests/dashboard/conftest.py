"""Real Chromium, and real services for it to open."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.helpers import MARKUP, TOKENS, finished, odd_model, sign_in
from tests.service.helpers import running_service

_PATIENCE_MILLISECONDS = 120_000  # Spent only by a failing test.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


# Playwright runs an event loop on this thread, so it must stop before other folders' tests begin.
@pytest.fixture(scope="package")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    expect.set_options(timeout=_PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails its test if a script throws, breaks the security policy, or opens an alert."""
    context = browser.new_context(viewport={"width": 1360, "height": 960}, locale="en-US")
    context.set_default_timeout(_PATIENCE_MILLISECONDS)
    page, faults = context.new_page(), []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def on_dialog(dialog):
        faults.append(dialog.message)
        dialog.dismiss()

    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", on_console)
    page.on("dialog", on_dialog)
    yield page
    context.close()
    assert faults == []


@pytest.fixture(scope="package")
def real(tmp_path_factory):
    """A service with the real optimizer, and no tokens."""
    with running_service(
        tmp_path_factory.mktemp("real"), ONNXWEAVE_MAX_UPLOAD_SIZE="5MB"
    ) as client:
        yield client


@pytest.fixture(scope="package")
def job(real):
    """A real result, whose every name looks like markup."""
    return finished(real, *odd_model(), strategy="weave", arch="sm_90", dim=f"rows{MARKUP}=2")


@pytest.fixture(scope="package")
def guarded(tmp_path_factory):
    """A service with tokens and the stand-in optimizer. The client holds the first token."""
    environment = {"ONNXWEAVE_TOKENS": ",".join(TOKENS), "STANDIN_GPU": "NVIDIA H100:sm_90"}
    with running_service(tmp_path_factory.mktemp("guarded"), standin=True, **environment) as client:
        client.headers["Authorization"] = f"Bearer {TOKENS[0]}"
        yield client


@pytest.fixture
def quick(page, guarded):
    """`guarded` with no jobs, and `page` signed in to it."""
    _delete_jobs(guarded)
    page.goto(str(guarded.base_url))
    sign_in(page, TOKENS[0])
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    yield guarded
    _delete_jobs(guarded)  # One that is held would keep the worker from the next test.


def _delete_jobs(client):
    for job in client.get("/jobs?limit=500").json()["jobs"]:
        client.delete(job["links"]["self"]).raise_for_status()
