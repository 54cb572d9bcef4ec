"""No module or header depends on itself, not even for its types."""

import graphlib
import re
from pathlib import Path

import grimp


def test_no_python_import_circle():
    graph = grimp.build_graph("onnxweave", "onnxweave_service", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    imports["onnxweave"] = set()  # It names the public API, which it imports on first use.
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_no_include_circle():
    headers = [*(Path(__file__).parents[1] / "fusion").glob("*/*.h")]
    includes = {
        path: [path.with_name(name) for name in re.findall(r'#include "(.*)"', path.read_text())]
        for path in headers
    }
    assert len(list(graphlib.TopologicalSorter(includes).static_order())) == len(headers) > 10
