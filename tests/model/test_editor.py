import tracemalloc

import numpy as np

from onnxweave.analysis.weights import read_weight
from onnxweave.model.editor import Editor
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import temporary_workspace
from tests.helpers import normal, parse, save


def test_a_weight_is_transposed_once_and_never_held_in_memory(tmp_path):
    w = normal(1000, 4001, dtype=np.float16)
    path = save(parse("g (float16[1, 1000] x) => (y) { y = MatMul(x, w) }", w=w), tmp_path)
    with temporary_workspace() as workspace:
        proto = load(path, workspace).proto
        for _ in range(2):
            editor = Editor(model := normalise(proto, workspace), workspace)
            editor.move_before(model.graph[0])
            tracemalloc.start()
            result = editor.transposed(model.graph.initializers["w"])
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < w.nbytes / 4
            assert editor.transposed(model.graph.initializers["w"]) is result
            np.testing.assert_array_equal(read_weight(result), w.T, strict=True)
        assert sum(path.stat().st_size for path in workspace.folder.iterdir()) < 2.1 * w.nbytes
