"""The GPU architectures that kernels can be assembled for."""

import re

from onnxweave.errors import InvalidInput

ARCHITECTURES = tuple(f"sm_{n}" for n in (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121))
DEFAULT_ARCHITECTURES = ("sm_75", "sm_80", "sm_90")  # Later GPUs compile the PTX.

# The driver compiles PTX for any later GPU, so the PTX that ships is written for the oldest.
PTX_ARCHITECTURE = ARCHITECTURES[0]
TENSOR_ARCHITECTURE = "sm_80"  # The first with cp.async, and the mma shapes of the matrix kernels.


def check_arch(text: str) -> str:
    """The architecture that `text` names: `sm_90`, `SM90`, `90` and `9.0` are all `sm_90`."""
    match = re.fullmatch(r"(?:sm|compute)?[_-]?(\d+)\.?(\d)", str(text).strip().lower())
    if not match or (arch := f"sm_{match[1]}{match[2]}") not in ARCHITECTURES:
        raise InvalidInput(f"unknown arch {text!r}: choose from {', '.join(ARCHITECTURES)}")
    return arch


def capability(arch: str) -> int:
    """90 for `sm_90`."""
    return int(arch.removeprefix("sm_"))
