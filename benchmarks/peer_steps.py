"""One step of another optimiser: python -m benchmarks.peer_steps STEP SOURCE RESULT

It needs the `export` extra, and nothing of onnxweave. If the optimiser fails on the model, its
error is left in place of RESULT, with the suffix .failed.
"""

from __future__ import annotations

import importlib
import logging
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir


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
    # At fixed sizes, the folding of a higher level would hide attention's pattern from it.
    model = optimize_model(str(source), model_type, optimization_options=options, opt_level=0)
    model.save_model_to_file(str(result))


def _mend_unet_heads() -> None:
    """ORT 1.32 calls int() on an array of one element, which NumPy 2.4 refuses."""
    importlib.import_module("onnxruntime.transformers.optimizer")  # It imports by bare names.
    fusion = sys.modules["fusion_attention_unet"].FusionAttentionUnet
    given = fusion.get_num_heads

    def heads(self: Any, reshape: onnx.NodeProto, is_torch2: bool = False) -> Any:
        try:
            return given(self, reshape, is_torch2)
        except TypeError:
            return self.model.get_constant_value(self.model.get_parent(reshape, 1).input[2]).item()

    fusion.get_num_heads = heads


def _fp16(source: Path, result: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(result))


def _saved_by_ort(source: Path, result: Path) -> None:
    import onnxruntime as ort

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
    if model_type == ["unet"]:
        _mend_unet_heads()
    # ORT's tools leave files in the current folder.
    with tempfile.TemporaryDirectory(dir=result.parent) as folder, chdir(folder):
        try:
            _STEPS[name](source, made := Path(folder, result.name), *model_type)
            made.replace(result)
        except (ImportError, OSError):
            raise
        except Exception:
            result.with_suffix(".failed").write_text(traceback.format_exc())


if __name__ == "__main__":
    logging.disable()
    apply(sys.argv[1], Path(sys.argv[2]).resolve(), Path(sys.argv[3]).resolve())
