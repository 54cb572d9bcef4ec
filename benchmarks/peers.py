"""The benchmark models after other optimisers. Each step runs in a child process:

python -m benchmarks.peers STEP SOURCE RESULT
"""

from __future__ import annotations

import fcntl
import hashlib
import logging
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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
    **dict.fromkeys(("resnet50", "inception", "densenet", "detector"), "cnn"),
    "bert": "bert",
    "unet": "unet",
    "vit": "vit",
    "whisper-encoder": "bart",
    "t5-encoder": "t5",
}
_SECONDS = 900
_PACKAGES = ("onnxruntime-gpu", "onnxscript", "onnxslim")


def peer_models(name: str) -> dict[Chain, Path]:
    """At fixed shapes, and kept in the cache. Results are not checked, which favours the peers."""
    return _graphs(name, [*_chains(_FAMILIES[name]), ()]) if name in _FAMILIES else {}


def half_peer_models(name: str) -> dict[Chain, Path]:
    """Those that someone who counts microseconds would try. Like graphs appear once."""
    family, distinct = _FAMILIES[name], dict[frozenset[tuple[str, int]], Chain]()
    for chain, path in _graphs(name, _quick_chains(family)).items():
        counts = Counter(node.op_type for node in onnx.load(path).graph.node)
        distinct.setdefault(frozenset(counts.items()), chain)
    halves = [(*chain, "fp16") for chain in distinct.values()]
    # CUDA's FusedConv has no fp16 form, so in TF32 it may still be ahead.
    return _graphs(name, halves + [("ort",)] * (family == "cnn"))


def peer_folder(name: str) -> Path:
    source = fetch(name).stat()
    key = source.st_size, source.st_mtime_ns, options(name), list(map(version, _PACKAGES))
    folder = cache_folder() / f"{name}-peers-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    folder.mkdir(exist_ok=True)
    return folder


def _graphs(name: str, chains: Sequence[Chain]) -> dict[Chain, Path]:
    folder = peer_folder(name)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return {chain: path for chain in chains if (path := _graph(name, chain, folder))}


def _graph(name: str, chain: Chain, folder: Path) -> Path | None:
    """None if a step fails. That is remembered too, in a file with the step's output."""
    path = folder / f"{'-'.join(chain) or 'frozen'}.onnx"
    staged, failure = path.with_suffix(".new.onnx"), path.with_suffix(".failed")
    if path.exists() or failure.exists():
        return path if path.exists() else None
    if not chain:
        _freeze(fetch(name), options(name)["dims"], staged)
    elif source := _graph(name, chain[:-1], folder):
        command = sys.executable, "-m", __name__, chain[-1], source, staged
        try:
            subprocess.run(command, check=True, capture_output=True, timeout=_SECONDS)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            print(f"{name}: failed: {', '.join(chain)}", file=sys.stderr)
            failure.write_bytes(error.stderr or b"")
            return None
    else:
        return None
    return staged.replace(path)


def _chains(family: str) -> list[Chain]:
    if family == "cnn":
        return [("ort",)]
    last = ["onnxscript"], [f"transformers:{family}"], ["onnxscript", f"transformers:{family}"]
    return [("onnxslim",), *((*first, *rest) for first in ([], ["onnxslim"]) for rest in last)]


def _quick_chains(family: str) -> list[Chain]:
    if family == "cnn":
        return [(), ("onnxslim",)]
    quick, slim, script = f"quick-transformers:{family}", "onnxslim", "onnxscript"
    alone: list[Chain] = [(slim,), (script,), (quick,)]
    pairs = [(slim, script), (slim, quick), (slim, f"transformers:{family}"), (script, quick)]
    return [*alone, *pairs, (slim, script, quick)]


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


def _quick_transformers(source: Path, result: Path, model_type: str) -> None:
    """As ORT's own scripts have it. BERT's mask becomes a length, which a fused kernel can take."""
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions(model_type)
    options.use_multi_head_attention = model_type == "bart"
    level = 0 if model_type == "unet" else None
    model = optimize_model(str(source), model_type, optimization_options=options, opt_level=level)
    model.save_model_to_file(str(result))


def _fp16(source: Path, result: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(result))


def _saved_by_ort(source: Path, result: Path) -> None:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(result)
    ort.InferenceSession(str(source), options, ["CPUExecutionProvider"])


_STEPS: Mapping[str, Callable[..., None]] = {
    "onnxslim": _onnxslim,
    "onnxscript": _onnxscript,
    "transformers": _transformers,
    "quick-transformers": _quick_transformers,
    "fp16": _fp16,
    "ort": _saved_by_ort,
}


def apply(step: str, source: Path, result: Path) -> None:
    """The transformers optimizer's steps end in a colon and the model type."""
    name, *model_type = step.split(":")
    _STEPS[name](source, result, *model_type)


if __name__ == "__main__":
    logging.disable()
    apply(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
