"""The benchmark models after other optimisers, which run where exports do."""

from __future__ import annotations

import fcntl
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from models.fetch import cache_folder, fetch, options, run_with_export_extra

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
    key = source.st_size, source.st_mtime_ns, options(name)
    folder = cache_folder() / f"{name}-peers-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    folder.mkdir(exist_ok=True)
    return folder


def _graphs(name: str, chains: Sequence[Chain]) -> dict[Chain, Path]:
    folder = peer_folder(name)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return {chain: path for chain in chains if (path := _graph(name, chain, folder))}


def _graph(name: str, chain: Chain, folder: Path) -> Path | None:
    """None if an optimiser fails on the model, which is remembered too."""
    path = folder / f"{'-'.join(chain) or 'frozen'}.onnx"
    if not (path.exists() or path.with_suffix(".failed").exists()):
        if not chain:
            _freeze(fetch(name), options(name)["dims"], staged := folder / "staged.onnx")
            staged.replace(path)
        elif source := _graph(name, chain[:-1], folder):
            run_with_export_extra(name, "benchmarks.peer_steps", chain[-1], source, path)
    return path if path.exists() else None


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
    pairs = [(slim, script), (slim, quick), (script, quick)]
    return [*alone, *pairs, (slim, script, quick)]


def _freeze(path: Path, dims: Mapping[str, int], target: Path) -> None:
    model = onnx.load(path)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in dims:
                dim.dim_value = dims[dim.dim_param]
    onnx.save(model, target)
