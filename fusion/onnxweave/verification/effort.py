"""Which of the typical sizes the whole model can be run at, in minutes on a CPU."""

from __future__ import annotations

from dataclasses import replace

from onnxweave.cost.gpus import Target
from onnxweave.forecast.step import microseconds
from onnxweave.forecast.timeline import Forecast
from onnxweave.model.decoder import Step
from onnxweave.model.input_shapes import Inputs, Shapes
from onnxweave.wording import shapes_text

_MOST_US = 2000  # How much longer than the first a further size may take on a GPU.
_MOST_TOKEN_BYTES = 2e10  # A prompt's tokens times the bytes of the weights.
_SHORT_PROMPT = 65


def affordable(
    inputs: Inputs, forecast: Forecast, target: Target, weight_bytes: int
) -> tuple[Inputs, list[str]]:
    """With a note for each size that is left out or shortened. The first always stays."""

    def is_slow(shapes: Shapes) -> bool:
        return microseconds(forecast.steps(shapes, target)) > longest

    longest = microseconds(forecast.steps(inputs.shapes, target)) + _MOST_US
    fits, notes = [inputs.fits[0]], []
    for fit in inputs.fits[1:]:
        shapes = fit.shapes
        step = inputs.decoder.step_of(shapes) if inputs.decoder else Step(1, 1, 0)
        is_long = step.new > _SHORT_PROMPT
        if not (is_slow(shapes) or (is_long and step.new * weight_bytes > _MOST_TOKEN_BYTES)):
            fits.append(fit)
            continue
        notes.append(f"the whole model is too slow to be run at {shapes_text(shapes)}")
        shorter = inputs.at_step(replace(step, new=_SHORT_PROMPT)) if is_long else None
        if shorter and not is_slow(shorter):
            fits.append(replace(fit, shapes=shorter))
            notes[-1] = f"the whole model was run on {_SHORT_PROMPT} tokens in place of {step.new}"
    return replace(inputs, fits=tuple(fits)), notes
