"""A model's inputs at their typical sizes, and at others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from onnxweave.model.decoder import Axis, Decoder, Step
from onnxweave.model.fitting import Arrays, Fit, Fitter
from onnxweave.model.fitting import Shapes as Shapes
from onnxweave.model.input_arrays import Input

_FAR_BATCHES = (1, 8, 64, 512, 4096, 65536)
_FAR_LENGTHS = (None, 1, 512, 4095)


@dataclass(frozen=True)
class Inputs:
    """The inputs that a caller must feed."""

    fed: tuple[Input, ...]
    fits: tuple[Fit, ...]  # The typical sizes. The first leads.
    fitter: Fitter
    asked: frozenset[Axis]  # Those whose size the model declares, or the options give.
    given: Arrays  # The samples of the option `inputs`.
    found: Arrays  # Values that the model ran on, when it refused the usual ones.
    tried: frozenset[Axis]  # Those whose size was found in the same way.
    obstacle: str  # If the types of its inputs or outputs keep us from running the model.
    static: bool  # Whether these are the only shapes that the result must take.
    decoder: Decoder | None = None
    caches: Arrays = field(default_factory=dict)  # Filled by the decoder.
    refusal: str = ""  # If nothing was found that the model runs on.

    @property
    def cases(self) -> tuple[Shapes, ...]:
        return tuple(fit.shapes for fit in self.fits)

    @property
    def shapes(self) -> Shapes:
        return self.fits[0].shapes

    @property
    def open_axes(self) -> list[tuple[Input, int]]:
        """Those that may have another size than the typical one."""
        fed = (each for each in self.fed if not (self.static or each.name in self.fits[0].values))
        return [(each, axis) for each in fed for axis in each.dynamic_axes]

    def near(self, change: Mapping[Axis, int], insists: bool = False) -> Fit:
        """As close to these sizes as the graph allows. If it `insists`, only others give way."""
        axes = {(each.name, axis) for each in self.fed for axis in each.dynamic_axes}
        kept = axes - {(each.name, axis) for each, axis in self.open_axes}
        kept |= change.keys() if insists else set()
        return self.fitter.near(self.changed(change), self.fits[0], kept)

    def changed(self, change: Mapping[Axis, int]) -> Shapes:
        return {
            name: tuple(change.get((name, axis), size) for axis, size in enumerate(shape))
            for name, shape in self.shapes.items()
        }

    def far_cases(self) -> Iterator[Iterable[Shapes]]:
        """Sizes that are far from the typical ones, in lists with a growing batch."""
        if self.decoder:
            for steps in self.decoder.far_steps(_FAR_BATCHES):
                yield [shapes for step in steps if (shapes := self.at_step(step))]
        else:
            for length in _FAR_LENGTHS:
                yield (self.near(self._resized(batch, length)).shapes for batch in _FAR_BATCHES)

    def at_step(self, step: Step) -> Shapes | None:
        """Those of a decoder. None if it cannot take that step, or its sizes are fixed."""
        if not (self.decoder and self.decoder.takes(step)):
            return None
        sizes, roles = self.decoder.sizes(step), self.decoder.roles
        change = {
            (name, axis): size
            for (name, axis), size in sizes.items()
            if not isinstance(roles[name, axis], int) and size != self.shapes[name][axis]
        }
        can_change = change.keys() <= {(each.name, axis) for each, axis in self.open_axes}
        return self.changed(change) if can_change else None

    def _resized(self, batch: int, length: int | None) -> dict[Axis, int]:
        """Unequal lengths grow by one whole factor, so that sums still hold. None keeps them.

        A first axis is the batch, unless its name is also that of a later one that is no batch.
        """
        axes = [(each, axis) for each, axis in self.open_axes if each.is_tensor]
        is_late = {(each.name, a): bool(a) and not each.is_batch(a) for each, a in axes}
        later = {each.shared_label(a) for each, a in axes if is_late[each.name, a]} - {""}
        is_length = {
            (each.name, a): is_late[each.name, a] or each.shared_label(a) in later
            for each, a in axes
        }
        old = {self.shapes[name][axis] for (name, axis), is_it in is_length.items() if is_it}
        factor = max((length or 0) // max([1, *old]), 1)
        new = {size: length if length and len(old) == 1 else size * factor for size in old}
        return {
            (name, axis): new[self.shapes[name][axis]] if is_it else batch
            for (name, axis), is_it in is_length.items()
        }
