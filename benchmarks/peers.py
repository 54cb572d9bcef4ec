"""The benchmark models after other optimisers. Each step runs in a child process:

python -m benchmarks.peers STEP SOURCE RESULT
"""

from __future__ import annotations

import hashlib
import logging
import subprocess
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import onnx
import onnx_ir as ir

from models.fetch import cache_folder, fetch, options
from onnxweave.runtime.ort import ort

Chain = tuple[str, ...]

# The model type for ORT's transformers optimizer, or "cnn".
_FAMILIES = {
    **dict.fromkeys(("minilm", "minilm-fp16", "distilbert", "distilbert-torchscript"), "bert"),
    **dict.fromkeys(("distilgpt2", "smollm2"), "gpt2"),
    **dict.fromkeys(("resnet50", "inception", "densenet"), "cnn"),
    "vit": "vit",
    "whisper-encoder": "bart",
    "t5-encoder": "t5",
}
_SECONDS = 900
_PACKAGES = ("onnxruntime-gpu", "onnxscript", "onnxslim")


def peer_models(name: str) -> dict[Chain, Path]:
    """At fixed shapes, and kept in the cache. Results are not checked, which favours the peers."""
    if name not in _FAMILIES:
        return {}
    source, dims = fetch(name), options(name)["dims"]
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(repr((dims, list(map(version, _PACKAGES)))).encode())
    folder = cache_folder() / f"{name}-peers-{digest.hexdigest()[:16]}"
    files = {chain: folder / f"{'-'.join(chain)}.onnx" for chain in _chains(_FAMILIES[name])}
    files[()] = folder / "frozen.onnx"
    if not (done := folder / "done").exists():
        folder.mkdir(exist_ok=True)
        _freeze(source, dims, files[()])
        for chain in (chain for chain in files if chain and files[chain[:-1]].exists()):
            command = sys.executable, "-m", __name__, chain[-1], files[chain[:-1]], files[chain]
            try:
                subprocess.run(command, check=True, capture_output=True, timeout=_SECONDS)
            except subprocess.SubprocessError:
                print(f"{name}: failed: {', '.join(chain)}", file=sys.stderr)
                files[chain].unlink(missing_ok=True)
        done.touch()
    return {chain: path for chain, path in files.items() if path.exists()}


def _chains(family: str) -> list[Chain]:
    """Each comes after the chain that it extends."""
    if family == "cnn":
        return [("ort",)]
    last = ["onnxscript"], [f"transformers:{family}"], ["onnxscript", f"transformers:{family}"]
    return [("onnxslim",), *((*first, *rest) for first in ([], ["onnxslim"]) for rest in last)]


def _freeze(path: Path, dims: Mapping[str, int], target: Path) -> None:
    model = onnx.load(path)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in dims:
                dim.dim_value = dims[dim.dim_param]
    onnx.save(model, target)


def _onnxslim(source: Path, result: Path) -> None:
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), result)


def _onnxscript(source: Path, result: Path) -> None:
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    ir.save(optimize_for_ort(ir.load(source))[0], result)


def _transformers(source: Path, result: Path, model_type: str) -> None:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions(model_type)
    options.use_raw_attention_mask(True)  # The default is wrong under left padding.
    model = optimize_model(str(source), model_type, optimization_options=options, opt_level=0)
    model.save_model_to_file(str(result))


def _saved_by_ort(source: Path, result: Path) -> None:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(result)
    ort.InferenceSession(str(source), options, ["CPUExecutionProvider"])


def apply(step: str, source: Path, result: Path) -> None:
    """`step` is onnxslim, onnxscript, ort, or transformers:MODEL_TYPE."""
    name, _, model_type = step.partition(":")
    if name == "transformers":
        _transformers(source, result, model_type)
    else:
        {"onnxslim": _onnxslim, "onnxscript": _onnxscript, "ort": _saved_by_ort}[name](
            source, result
        )


if __name__ == "__main__":
    logging.disable()
    apply(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
