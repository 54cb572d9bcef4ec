"""Each guide, against the real framework.

There is no GPU, so the CPU provider takes the place of CUDA's, and our kernels run in the emulator.
"""

import re

import numpy as np
import onnx
import pytest

from benchmarks.launch_count.standins import environment
from tests.guides.helpers import TOOLS, Machine, assert_quotes, blocks, steps, without_gpu

pytestmark = [pytest.mark.frameworks, without_gpu]

ON_CPU = {"CUDAExecutionProvider": "CPUExecutionProvider"}
UNFUSED = {"onnxweave.session_options()": "None"}
MINILM = "Xenova/all-MiniLM-L6-v2"
CALL_MAIN = """
import ctypes
libc = ctypes.CDLL(None)
libc.freopen(b"out", b"w", ctypes.c_void_p.in_dll(libc, "stdout"))
assert ctypes.CDLL("./embed.so").main() == 0
libc.fflush(None)
"""
TINY_T5 = """
import torch, transformers
torch.manual_seed(0)
sizes = dict(d_model=32, d_kv=8, d_ff=64, num_heads=4, num_layers=1, num_decoder_layers=1)
config = transformers.AutoConfig.from_pretrained("google-t5/t5-small", **sizes)
config.tie_word_embeddings = False  # With random weights, it would repeat its first token.
transformers.T5ForConditionalGeneration(config).save_pretrained("tiny")
transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained("tiny")
"""


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    machine = Machine("optimum", tmp_path_factory.mktemp("minilm"))
    (command,) = blocks("sentence-transformers.md", "sh")
    assert "Optimised onnx/model.onnx." in machine.shell(command)
    machine.shell(
        f"cp -rL $(python -c 'import onnxweave; print(onnxweave.fetch(\"{MINILM}\"))') old"
    )
    machine.shell("cp -r minilm whole")
    machine.spoil("minilm")
    return machine


def test_sentence_transformers_gives_the_originals_embeddings(minilm):
    def embeddings(changes, **how):
        _, code, quoted = steps("sentence-transformers.md", ON_CPU | changes)[-1]
        return minilm.python(code, "embeddings", quoted=quoted, **how)

    expected = embeddings(UNFUSED | {'"minilm"': '"old"'})
    similarity = expected @ expected[0]
    assert expected.shape == (3, 384) and similarity[1] > 0.5 > 0.1 > similarity[2]
    np.testing.assert_allclose(embeddings({}, with_gpu=True), expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose(embeddings({'"minilm"': '"whole"'}), expected, rtol=0, atol=1e-6)


def test_the_cpp_program_gives_the_originals_state(minilm):
    optimize, build = blocks("cpp.md", "sh")
    assert [optimize] == blocks("sentence-transformers.md", "sh")
    (ort := minilm.folder / "ort").mkdir()
    (ort / "include").symlink_to(TOOLS / "cpp/include/onnxruntime/core/session")
    (ort / "lib").mkdir()
    for library in TOOLS.glob("optimum/lib/*/site-packages/onnxruntime/capi/libonnxruntime*"):
        (ort / "lib" / library.name).symlink_to(library)
        if library.name.startswith("libonnxruntime.so."):
            for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
                (ort / "lib" / name).symlink_to(library)

    def write(changes):
        (minilm.folder / "embed.cpp").write_text(*blocks("cpp.md", "cpp", changes))

    quietly = f"{build.rstrip()} 2>log"
    write({})  # As it is, on the real CUDA provider, whose stand-ins compute nothing.
    assert len(minilm.shell(quietly, ORT=str(ort), **environment()).split()) == 8

    on_cpu = {"options.AppendExecutionProvider_CUDA": "//"}
    write(on_cpu | {"minilm/onnx": "old/onnx", "options.RegisterCustomOps": "//"})
    expected = np.array(minilm.shell(quietly, ORT=str(ort)).split(), float)
    assert_quotes(steps("cpp.md")[-1][2], " ".join(map(str, expected)))
    write(on_cpu)  # The emulator lives in a Python process, so the program is loaded into one.
    minilm.shell(build.splitlines()[0] + ".so -shared -fPIC", ORT=str(ort))
    found = minilm.python(CALL_MAIN, "numpy.loadtxt('out')", with_gpu=True)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    assert expected.std() > 0.05


def test_tritons_configuration_describes_the_folder(minilm):
    """Triton itself is not run."""
    (config,) = blocks("triton.md", "protobuf")
    folder = minilm.folder / "whole"
    assert (
        folder / re.search(r'op_library_filename: "/models/minilm/1/(.+)"', config)[1]
    ).is_file()
    graph = onnx.load(folder / re.search(r'default_model_filename: "(.+)"', config)[1]).graph
    types = {onnx.TensorProto.INT64: "INT64", onnx.TensorProto.FLOAT: "FP32"}
    tensors = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
    assert re.findall(r'name: "(\w+)", data_type: TYPE_(\w+), dims: (\[.+\])', config) == [
        (name, types[kind.elem_type], str([dim.dim_value or -1 for dim in kind.shape.dim[1:]]))
        for name, kind in tensors.items()
    ]


def test_optimum_generates_with_a_fused_encoder_and_decoder(tmp_path):
    machine = Machine("optimum", tmp_path)
    machine.python(TINY_T5, "0")
    small = {"--model google-t5/t5-small": "--model tiny --task text2text-generation-with-past"}
    said = machine.shell(*blocks("optimum.md", "sh", small))
    assert re.search(r"Optimised decoder_model\.onnx, .*merged.*with_past.*, encoder_model", said)
    machine.spoil("t5-fused")

    def logits(changes, **how):
        (code,) = blocks("optimum.md", "python", ON_CPU | changes)
        wanted = "output_logits=True, return_dict_in_generate=True"
        again = f"model.generate(**inputs, max_new_tokens=12, {wanted})"
        return machine.python(code, f"numpy.stack({again}.logits)", **how)

    expected = logits(UNFUSED | {'"t5-fused"': '"t5"'})
    assert len(expected) == 12 and len({*expected.argmax(-1).ravel()}) > 2
    np.testing.assert_allclose(
        logits({}, with_gpu=True), expected, rtol=0, atol=1e-4 * expected.std()
    )


def test_a_language_model_generates_the_originals_tokens(tmp_path):
    machine = Machine("genai", tmp_path)
    on_cpu = {'set_provider_option("cuda", "enable_cuda_graph", "1")': "clear_providers()"}
    machine.follow(steps("language-model.md", on_cpu))
    machine.spoil("smollm2-fused")

    def tokens(changes, **how):
        (code,) = blocks("language-model.md", "python", on_cpu | changes)
        return machine.python(code, "tokens", **how).tolist()

    expected = tokens({'"smollm2-fused"': '"smollm2"'})
    assert tokens({}, with_gpu=True) == expected and len(expected) == 16
