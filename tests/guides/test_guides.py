"""The README, and the guides that need no framework. tests/runtime follows that of CUDA graphs."""

import os
import re
import shutil

import pytest

from tests.guides.helpers import (
    ADDRESS,
    ROOT,
    Machine,
    assert_quotes,
    blocks,
    steps,
    without_gpu,
)
from tests.helpers import published_model

README = ROOT / "README.md"
with_clients = pytest.mark.skipif(
    not os.environ.get("CI") and not all(map(shutil.which, ("curl", "jq", "openssl"))),
    reason="needs curl, jq and openssl",
)


@pytest.fixture
def machine(tmp_path):
    return Machine(None, tmp_path)


@pytest.mark.parametrize("quoted", ["took 2.6 ms", "ends ... took", "took ends"])
def test_a_stale_quotation_is_found(quoted):
    output = "It took 2.5 ms\n  and ends."
    assert_quotes("took\n2.5 ms\n...\nends", output)
    with pytest.raises(AssertionError, match="the page has"):
        assert_quotes(quoted, output)


@without_gpu
def test_the_first_model_and_the_readmes_verdict(machine):
    published_model("minilm")
    said = machine.follow(steps("first-model.md"))
    _, command, verdict = steps(README)[0]
    assert "becomes" in verdict
    assert_quotes(verdict, said[command])


def test_the_readmes_other_commands(machine):
    """CI runs what these targets do, and the next test runs the GPU check."""
    _, targets, gpu_check = blocks(README, "sh")
    assert re.findall(r"^make (\w+)", targets, re.M) == ["demo", "quick", "test"]
    plan = machine.shell(targets.replace("make ", f"make --dry-run -C '{ROOT}' "), MAKEFLAGS="")
    named = re.findall(r"\b(?:tests|models)/[\w./]+", plan)
    assert len(named) > 10 and [path for path in named if not (ROOT / path).exists()] == []
    assert [gpu_check] == blocks("gpu-check.md", "sh")


@without_gpu
@pytest.mark.parametrize(("guide", "status"), [("install.md", 1), ("gpu-check.md", 2)])
def test_what_a_check_says_without_a_gpu(machine, guide, status):
    (machine.folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    ((_, command, quoted),) = steps(guide)
    assert quoted
    assert_quotes(quoted, machine.shell(command, status))


@without_gpu
@with_clients
def test_the_service(machine):
    _, command, quoted = steps("service.md")[0]
    with machine.serving(command) as line:
        address = line.split()[-1]
        assert_quotes(quoted.replace(ADDRESS, address), line)
        machine.follow(steps("service.md", {ADDRESS: address})[1:])
    machine.shell("onnxweave verify example.onnx example.fused.onnx")
    assert (machine.folder / "onnxweave-data").is_dir()


@with_clients
def test_a_deployment_with_a_token(machine):
    """On loopback. .ci/cluster and .ci/check-install have the page's other parts."""
    keep = {"-hex 16)\n": "-hex 16 | tee token)\n", "0.0.0.0": "127.0.0.1"}
    with machine.serving(blocks("deployment.md", "sh", keep)[0]) as line:
        address = line.split()[-1]
        machine.variables["ONNXWEAVE_TOKENS"] = (machine.folder / "token").read_text().strip()
        machine.follow(steps("deployment.md", {ADDRESS: address})[1:2])
        assert '"status":401' in machine.shell(f"curl -s {address}/jobs")
