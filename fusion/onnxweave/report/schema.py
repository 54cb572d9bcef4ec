"""The report: one JSON document, described in docs/reference/report.md.

Fields are added, never removed.
"""

from __future__ import annotations

from typing import Literal, TypedDict

from onnxweave.measure.bench import Bench
from onnxweave.precision.records import Precision
from onnxweave.verification.records import Verification

REPORT_VERSION = 1


class Saved(TypedDict):
    """These add up to `before - after`."""

    rewrites: int
    producer_consumer: int
    horizontal: int


class Launches(TypedDict):
    before: int
    after: int
    saved: Saved
    basis: str  # "estimated": counted from the graph that ORT's optimiser leaves.


class LatencyCase(TypedDict):
    basis: str  # "estimated" or "measured".
    target: str
    shapes: dict[str, list[int]]
    before_us: float
    after_us: float
    floor_us: float  # The hardware's limit for this work.


class Remainder(TypedDict):
    """Launches of one kind in the fused model. Their time is an estimate."""

    what: str
    launches: int
    microseconds: float
    bound: str
    advice: str  # Empty if no option would help.


class Latency(LatencyCase):
    """The fields of a case are those of the first."""

    verdict: str
    cases: list[LatencyCase]
    other_targets: list[LatencyCase]
    remaining: list[Remainder]


class Launch(TypedDict):
    operator: str
    microseconds: float
    bound: str
    on_cpu: bool  # Then it stands for the copies around a node, and does not count as a launch.
    nodes: list[str]  # Names in `original` before, and in `graph` after.
    group: str | None


class Timeline(TypedDict):
    """An estimate, in running order."""

    target: str
    shapes: dict[str, list[int]]
    before: list[Launch]
    after: list[Launch]


class Matmul(TypedDict):
    """Whose kernels the MatMuls, Gemms and Convs have."""

    mode: str
    tf32: bool  # Whether any kernel of ours has a TF32 form, which a session may take.
    own: int
    library: int
    launches_with_own: int | None  # An estimate; None unless `auto` left some that `own` takes.
    advice: str


class Resources(TypedDict):
    registers: int
    spill_bytes: int
    shared_bytes: int


class Preemptible(TypedDict):
    """Both are estimates, for the group's best kernel."""

    check_every: int
    from_blocks: int  # A smaller launch takes the plain form.


class Group(TypedDict):
    name: str
    strategy: str
    reason: str
    nodes: list[str]
    operators: list[str]
    members: list[list[str]]  # The nodes of each independent kernel.
    launches_saved: int
    saved_us: float
    strategy_us: dict[str, float]  # Estimated, for each that could apply. Empty for one kernel.
    has_library_branch: bool  # Whether ORT's own operators take over at other sizes.
    prefetched_bytes: int  # Of the next launch's weights.
    starts_early: bool  # Whether it has programmatic dependent launch. False from `analyze`.
    kernel: int | None  # Its place in the report's `kernels`; None from `analyze`.
    resources: dict[str, Resources]  # By architecture; empty from `analyze`.
    preemptible: Preemptible | None  # None without that form, and from `analyze`.


class Kernel(TypedDict):
    ptx: str
    origins: list[int]  # For each line, the group's member that it came from, or -1.


class Rewrite(TypedDict):
    name: str
    kept: bool
    detail: str
    launches_saved: int
    saved_us: float


class Node(TypedDict):
    name: str
    operator: str
    group: str | None


class Graph(TypedDict):
    nodes: list[Node]
    edges: list[list[int]]


class OriginalNode(TypedDict):
    name: str
    operator: str
    fate: Literal["kept", "merged", "removed"]
    into: list[str]  # Names in `graph`.
    reason: str


class ModelInput(TypedDict):
    name: str
    kind: str  # "tensor", "optional", "sequence", "map" or "other".
    type: str
    dims: list[int | str | None]
    example: str  # A Python expression in `np` and `rng`.


class Skipped(TypedDict):
    node: str
    operator: str
    reason: str


class Measured(TypedDict):
    """One kernel, at the typical sizes."""

    groups: list[str]
    subject: str
    setting: dict[str, int]  # Empty for the default.
    tried: int
    median_us: float
    gain: float  # The default setting's time over this one's.
    rival: str
    rival_us: float | None
    from_database: bool


class Tuning(TypedDict):
    basis: str  # "measured" if any group was, and otherwise "estimated".
    statement: str
    gpu: str | None
    kept_original: bool  # Whether the output is the original, because fusing did not speed it up.
    kernels: list[Measured]


class Choice(TypedDict):
    """A size or a value that no option gave, and that is not the default one."""

    name: str  # Of a dimension; or else of an input, with `[axis]` if it is a size.
    value: int | float | list[int | float]
    reason: str


class Folder(TypedDict):
    reports: list[Report]  # Of the folder's further graphs.
    left: list[str]  # The graphs that were only copied.
    is_for_genai: bool


class Report(TypedDict):
    version: int
    model: str
    summary: str
    shapes: dict[str, list[int]]
    inputs: list[ModelInput]
    chosen: list[Choice]
    arch: list[str]
    preemptible: bool
    latency: Latency
    timelines: list[Timeline]
    launches: Launches
    precision: Precision | None  # None without that option.
    matmul: Matmul
    rewrites: list[Rewrite]
    groups: list[Group]
    skipped: list[Skipped]
    verification: Verification | None  # None from `analyze`.
    tuning: Tuning
    bench: Bench | None  # None without a GPU and ORT's CUDA provider.
    seconds: dict[str, float]  # Measured wall time of each stage.
    versions: dict[str, str]
    graph: Graph
    original: list[OriginalNode]
    kernels: list[Kernel]
    folder: Folder | None  # None unless a folder was written, and in its `reports`.
