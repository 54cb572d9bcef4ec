"""Finds each kernel's fastest setting on the GPU, and holds it against its rival."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import onnx

from onnxweave.build import compiled
from onnxweave.build.compiled import BuiltCall
from onnxweave.cuda.driver import raise_if_gpu_failed
from onnxweave.errors import Error
from onnxweave.measure.candidates import Candidates
from onnxweave.measure.gpu_process import GpuProcess
from onnxweave.measure.measurements import Measurements
from onnxweave.measure.programs import Program
from onnxweave.measure.rivals import Rival
from onnxweave.measure.timing import Timing
from onnxweave.measure.trials import Trial, trials_of
from onnxweave.model.workspace import Workspace
from onnxweave.options import Options
from onnxweave.planner.plan import Plan
from onnxweave.planner.policy import Rejections
from onnxweave.planner.regions import Setting, Site, lift
from onnxweave.progress import Stages
from onnxweave.tuning import search
from onnxweave.tuning.records import Record
from onnxweave.verification.runner import RunFailed
from onnxweave.verification.samples import Feeds

_MOST_CANDIDATES = 100  # Of one kernel.
_RANKED = 3  # The default, and the next that the analytical model favours.
# While products may yet go back to the library, time is kept for the groups that would then form.
_SHARE_WITH_PRODUCTS = 0.8


@dataclass
class _Entry:
    trial: Trial
    default: Program
    timing: Timing
    count: int  # Of the groups that have this kernel.
    ratios: dict[bytes, float] = field(default_factory=dict)  # To the default, by code.

    @property
    def weight(self) -> float:
        return self.timing.median * self.count


class Tuner:
    """What it finds goes into `measurements`."""

    def __init__(
        self,
        process: GpuProcess,
        rival: Rival,
        measurements: Measurements,
        options: Options,
        workspace: Workspace,
    ) -> None:
        self.process, self.rival, self._measurements = process, rival, measurements
        self._options, self._workspace = options, workspace
        self._seconds_left = float(options.tune_seconds)
        self._seen: set[str] = set()

    def unmeasured(self, plan: Plan) -> list[Site]:
        """The first site of each kind that is all of a call at the typical sizes."""
        return list({s.kind: s for s in reversed(_main_sites(plan)) if self._is_new(s)}.values())

    def measure(
        self, plan: Plan, model: onnx.ModelProto, feeds: Feeds | None, stage: Stages
    ) -> Rejections:
        """Rejects each group whose default kernel does not work."""
        sites = _main_sites(plan)
        counts = Counter(site.kind for site in sites)
        new = {site.kind: lift(site.group, plan.facts) for site in self.unmeasured(plan)}
        trials = trials_of(new.values(), model, plan.facts, feeds, self.process, self._workspace)
        entries, faults = [], {}
        for trial in stage.each(trials, 10 * len(new)):
            try:
                entries.append(self._enter(trial, counts[trial.site.kind]))
            except RunFailed:
                pass  # Verification will say that it has no inputs.
            except Error as error:
                raise_if_gpu_failed(error)
                faults[trial.site.kind] = error
            finally:
                trial.rest()
        self._seen.update(new.keys() - faults.keys())
        may_regroup = any(entry.trial.site.region.has_products for entry in entries)
        kept = self._seconds_left * (1 - _SHARE_WITH_PRODUCTS) * may_regroup
        entries.sort(key=lambda entry: -entry.weight)
        for number, entry in enumerate(stage.each(entries, len(entries))):
            share = entry.weight / (sum(other.weight for other in entries[number:]) or 1)
            self._measurements.add(self._settle(entry, share * (self._seconds_left - kept)))
            entry.trial.rest()
        failed = (site for site in sites if site.kind in faults)
        return Rejections.joined(Rejections.of_fault(s.group.nodes, faults[s.kind]) for s in failed)

    def _is_new(self, site: Site) -> bool:
        """An earlier job's record serves, unless it had less time or no time of this rival."""
        record = self._measurements.find(site.kind)
        return site.kind not in self._seen and not (
            record
            and (record.rival, record.wins is None) == (self.rival.name, False)
            and record.tune_seconds >= self._options.tune_seconds
        )

    def _enter(self, trial: Trial, count: int) -> _Entry:
        trial.check(default := trial.program(self._call(trial, {})))
        return _Entry(trial, default, trial.times(default)[0], count)

    def _settle(self, entry: _Entry, seconds: float) -> Record:
        trial = entry.trial
        with self._spending():
            setting, tried = self._search(entry, seconds)
        setting, ours, default = self._confirmed(entry, setting)
        rival: Timing | None = None
        try:
            contested, rival = self.rival.contest(trial, self._call(trial, setting), ours.median)
            name, wins = self.rival.name, contested.beats(rival)
        except Error as error:
            name, wins = f"none could be timed: {self._workspace.tidy(error)}", None
        return Record(
            **self._measurements.heading(trial.site),
            is_hardware=self.process.setup.is_hardware,
            setting=dict(setting),
            tried=tried,
            tune_seconds=self._options.tune_seconds,
            median_us=(contested if rival else ours).median,
            gain=default.median / ours.median if ours.median else 1.0,
            rival=name,
            rival_us=rival.median if rival else None,
            wins=wins,
        )

    def _search(self, entry: _Entry, seconds: float) -> tuple[Setting, int]:
        """The best setting, and how many were tried."""
        trial, deadline, tried = entry.trial, time.monotonic() + seconds, 1

        def ratio(setting: Setting) -> float | None:
            """Timed in turn with the default, so that a drifting clock rate does not count."""
            nonlocal tried
            if setting == candidates.settings[0]:
                return 1.0
            tried += 1
            try:
                call = self._call(trial, setting)
                if call.code.image not in entry.ratios:  # Settings can come to the same kernel.
                    trial.check(program := trial.program(call))
                    theirs, default = trial.times(program, entry.default)
                    entry.ratios[call.code.image] = theirs.median / default.median
            except Error:
                return None
            return entry.ratios[call.code.image]

        if seconds <= 0:
            return {}, tried
        candidates = Candidates(trial.site.region, self._options.strategy, self.process.setup.gpu)
        best = search(
            candidates.settings,
            ratio,
            _MOST_CANDIDATES,
            features=candidates.features,
            deadline=deadline,
            ranked=_RANKED,
        )
        return {} if best in (None, candidates.settings[0]) else best or {}, tried

    def _confirmed(self, entry: _Entry, setting: Setting) -> tuple[Setting, Timing, Timing]:
        """The setting to keep, its time and the default's. A search's best may be luck."""
        trial = entry.trial
        try:
            if setting:
                program = trial.program(self._call(trial, setting))
                tuned, default = trial.times(program, entry.default)
                if tuned.beats(default):
                    return setting, tuned, default
        except Error:
            pass
        return {}, entry.timing, entry.timing

    def _call(self, trial: Trial, setting: Setting) -> BuiltCall:
        return compiled.typical_call(
            trial.site, trial.facts, setting, self._options.strategy, self.process.setup.gpu.arch
        )

    @contextmanager
    def _spending(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds_left -= time.monotonic() - start


def _main_sites(plan: Plan) -> list[Site]:
    """Not those of an attention operator, whose inputs no run of the model would show."""
    found = (call.sites[0] for call in plan.calls if call.sites[0].group.nodes == call.nodes)
    return [site for site in found if site.region.steps]
