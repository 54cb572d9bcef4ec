"""Models, reports and gestures for the browser tests."""

import contextlib
import re

import onnx
import onnx.parser
from playwright.sync_api import Error, expect

from tests.service.helpers import submit, wait_for_job, wait_until

MARKUP = "<img src=x onerror=alert(1)>"
TOKENS = ("first-token-0123456789", "second-token-0123456789")

# Two independent chains to fuse, and a node that stays as it is.
_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
odd (float[rows, 64] x, float[rows, 64] y) => (float[rows, 64] q, float[rows, 64] r)
{
    a = Neg(x)
    p = Exp(a)
    q = Tanh(y)
    r = Hardmax(p)
}
"""


def odd_model():
    """The content and the file name of a model whose names look like markup and code."""
    model = onnx.parser.parse_model(_MODEL)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = f"rows{MARKUP}"
    for node in model.graph.node:
        node.name = f"{node.op_type}</title></svg>{MARKUP}\"'&amp;{'w' * 150}"
    return model.SerializeToString(), f"{MARKUP} it's é.onnx"


def finished(client, content, name, **options):
    """A job that has succeeded, with its `report` and the address of its `page`."""
    job = wait_for_job(client, submit(client, content, name, **options))
    assert job["status"] == "succeeded", job["error"]
    report = client.get(job["links"]["report"]).json()
    return job | {"page": f"{client.base_url}/#/jobs/{job['id']}", "report": report}


def deep_report(base, layers):
    """`base`, with the graph of a network that has 12 nodes and 2 groups to a layer."""
    nodes, edges, groups, skipped = [], [], [], []

    def add(name, operator, inputs, group=None):
        edges.extend([source, len(nodes)] for source in inputs)
        nodes.append({"name": name, "operator": operator, "group": group})
        if not group:
            skipped.append({"node": name, "operator": operator, "reason": f"it is a {operator}"})
        return len(nodes) - 1

    def fuse(members):
        """Each member is a chain of (name, operator, further inputs). Returns their last nodes."""
        name, ends = f"onnxweave_group_{len(groups)}", []
        for member in members:
            last = []
            for node, operator, inputs in member:
                last = [add(node, operator, [*last, *inputs], name)]
            ends += last
        steps = [step for member in members for step in member]
        groups.append(
            base["groups"][0]
            | {
                "name": name,
                "nodes": [step[0] for step in steps],
                "operators": [step[1] for step in steps],
                "members": [[step[0] for step in member] for member in members],
                "kernel": len(members) - 1,
            }
        )
        return ends

    mask, state = add("mask", "Cast", []), add("embed", "Gather", [])
    for layer in range(layers):
        at = f"/layer.{layer}/"
        products = {each: add(at + each, "MatMul", [state]) for each in "qk"}
        heads = fuse(
            [
                [(f"{at}{each}/bias", "Add", [product]), (f"{at}{each}/heads", "Transpose", [])]
                for each, product in products.items()
            ]
        )
        scores = add(at + "scores", "MatMul", heads)
        weights = add(at + "weights", "Softmax", [scores, mask])
        output = add(at + "output", "MatMul", [weights])
        tail = [
            (at + "bias", "Add", [output]),
            (at + "skip", "Add", [state]),
            (at + "act", "Erf", []),
        ]
        [state] = fuse([tail])

    def kernel(members, lines):
        ptx = "".join(f"\tadd.s32 %r{line}, %r0, 1;\n" for line in range(lines))
        return {"ptx": ptx, "origins": [line % members for line in range(lines)]}

    return base | {
        "graph": {"nodes": nodes, "edges": edges},
        "groups": groups,
        "skipped": skipped,
        "kernels": [kernel(1, 50), kernel(2, 5000)],
    }


def open_report(page, job, report):
    """Opens a real job's page, with `report` in place of its own."""
    page.route(f"**{job['links']['report']}", lambda route: route.fulfill(json=report))
    page.goto(job["page"])


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def start_slow_upload(page):
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 10_000}
    network.send("Network.emulateNetworkConditions", slow)
    large = {"name": "slow.onnx", "mimeType": "", "buffer": bytes(2_000_000)}
    page.locator("input[type=file]").set_input_files(large)
    optimise(page)
    expect(page.get_by_text(re.compile(r"[\d.]+ kB of 2 MB"))).to_be_visible()


def optimise(page):
    page.get_by_role("button", name="Optimise").click()


def opened_job(page, client):
    expect(page).to_have_url(re.compile("#/jobs/"))
    return client.get(f"/jobs/{re.search('#/jobs/([0-9a-f]+)', page.url)[1]}").json()


def chosen_files(page):
    return page.get_by_role("list", name="Chosen files").get_by_role("listitem")


def refusal(page):
    return page.locator("form").get_by_role("alert")


def model_with(inputs):
    """A model with these inputs, in ONNX's text form. The first is called x."""
    text = f'<ir_version: 8, opset_import: ["" : 17]> g ({inputs}) => (float[] z) {{ z = Neg(x) }}'
    return onnx.parser.parse_model(text)


@contextlib.contextmanager
def held_answer(page, pattern="*/optimize"):
    """The service answers, but the page hears only afterwards. Yields a wait for that answer."""
    network, held = page.context.new_cdp_session(page), []
    network.on("Fetch.requestPaused", lambda event: held.append(event))
    network.send(
        "Fetch.enable", {"patterns": [{"urlPattern": pattern, "requestStage": "Response"}]}
    )
    yield lambda: wait_until(lambda: page.wait_for_timeout(10) or held)
    for event in held:
        with contextlib.suppress(Error):  # The page may have given the request up.
            network.send("Fetch.continueRequest", {"requestId": event["requestId"]})
    network.detach()


def open_tab(page, title):
    page.get_by_role("tab", name=title).click()
    return page.get_by_role("tabpanel")


def tab_to(page, target):
    """Presses Tab until `target` has the focus."""
    target.wait_for(state="attached")
    for _ in range(60):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")


def overflow(page):
    """By how many pixels the page is wider than the window."""
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def drop(page, files):
    """Drops `files`, a mapping of names to contents, on the page."""
    transfer = page.evaluate_handle(
        """files => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files) {
                transfer.items.add(new File([new Uint8Array(bytes)], name));
            }
            return transfer;
        }""",
        [[name, list(content)] for name, content in files.items()],
    )
    page.dispatch_event("main", "drop", {"dataTransfer": transfer})


def drop_paths(page, *paths):
    """Drops real files and folders, as the system does."""
    data = {"items": [], "files": [*map(str, paths)], "dragOperationsMask": 1}
    system = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        system.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 150, "data": data})
