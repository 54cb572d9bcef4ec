import sys

import pytest

from onnxweave_service import cli
from tests.service import cluster_servers
from tests.service.helpers import job_files, running_service, wait_until


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("service") / "dätä 100% ?#"


@pytest.fixture(scope="session")
def client(data_dir):
    """A service with the real optimizer, shared by the tests that leave it running."""
    with running_service(data_dir) as client:
        yield client


@pytest.fixture(scope="session")
def shared_standin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    variables = {
        "STANDIN_INSPECTS": "1",
        "ONNXWEAVE_MAX_UPLOAD_SIZE": "20MB",
        "ONNXWEAVE_MAX_UNPACKED_SIZE": "30MB",
        "ONNXWEAVE_MAX_NODES": "100",
        "ONNXWEAVE_MAX_DEPTH": "2",
        "ONNXWEAVE_MAX_QUEUE_LENGTH": "5",
        "ONNXWEAVE_JOB_MEMORY_LIMIT": "300MB",
    }
    with (
        (folder / "log").open("ab") as log,
        running_service(folder / "data", standin=True, log=log, **variables) as client,
    ):
        client.data_dir, client.log = folder / "data", folder / "log"
        yield client


@pytest.fixture
def standin(shared_standin):
    """A service with the stand-in optimizer and low limits. Deleted jobs must leave no file."""
    yield shared_standin
    for job in shared_standin.get("/jobs?limit=500").json()["jobs"]:
        shared_standin.delete(job["links"]["self"]).raise_for_status()
    wait_until(lambda: not job_files(shared_standin.data_dir), what="the jobs' files to go")


@pytest.fixture
def nothing_is_left(standin):
    yield
    assert not standin.get("/jobs").json()["jobs"]
    wait_until(lambda: not job_files(standin.data_dir), what="the upload's files to go")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """`onnxweave-service submit`. Returns the exit status and what was printed."""

    def run(url, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(
            sys, "argv", ["onnxweave-service", "submit", f"--url={url}", *arguments]
        )
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def cluster():
    with cluster_servers.running_cluster() as servers:
        yield servers


@pytest.fixture(params=["one machine", pytest.param("cluster", marks=pytest.mark.cluster)])
def backend(request):
    """The variables that choose an empty job store and storage."""
    return request.getfixturevalue("cluster").namespace() if request.param == "cluster" else {}
