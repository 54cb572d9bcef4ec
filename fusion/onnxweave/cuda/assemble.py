"""PTX to a cubin through nvJitLink, with the resources that each kernel uses."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cuda.bindings import nvjitlink

from onnxweave.cache import cached
from onnxweave.cuda import turing
from onnxweave.errors import Error


@dataclass(frozen=True)
class Resources:
    registers: int
    spill_bytes: int
    shared_bytes: int  # From sm_90 on, with the 1 KB that the system reserves in a block.


@dataclass(frozen=True)
class Cubin:
    arch: str
    image: bytes = field(repr=False)  # What the driver loads. If the PTX was lowered, that text.
    resources: Mapping[str, Resources]  # By entry name.


def nvjitlink_version() -> str:
    return ".".join(map(str, nvjitlink.version()))


def assemble(ptx: str, arch: str) -> Cubin:
    if turing.needs_lowering(ptx, arch):  # It ships as text, which the emulator can run too.
        text = turing.lowered(ptx)
        return replace(assemble(text, arch), image=text.encode())
    stored = cached("cubin", (nvjitlink_version(), arch, ptx), lambda: _link(ptx, arch))
    log, _, image = stored.partition(b"\0")
    return Cubin(arch, image, _resources(log.decode(errors="replace")))


def _link(ptx: str, arch: str) -> bytes:
    """The assembler's log, a zero byte, and the cubin."""
    # A hit in nvJitLink's own cache would leave the resources out of the log.
    options = [f"-arch={arch}", "-no-cache", "-verbose", "-Xptxas=-v"]
    handle = nvjitlink.create(len(options), options)
    try:
        text = ptx.encode() + b"\0"
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, text, len(text), "kernel.ptx")
        nvjitlink.complete(handle)
        image = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, image)
        log = bytearray(nvjitlink.get_info_log_size(handle) + 1)
        nvjitlink.get_info_log(handle, log)
        return bytes(log.replace(b"\0", b"") + b"\0" + image)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(handle) + 1)
        nvjitlink.get_error_log(handle, log)
        reason = log.replace(b"\0", b"").decode(errors="replace").strip() or error
        raise Error(f"ptxas refused a kernel for {arch}: {reason}") from None
    finally:
        nvjitlink.destroy(handle)


def _resources(log: str) -> dict[str, Resources]:
    def number(pattern: str, text: str) -> int:
        match = re.search(pattern, text)
        return int(match[1]) if match else 0

    # Only the linker's figures count the shared variables that are declared outside a kernel.
    linked = dict(re.findall(r"properties for '(.+?)':\s*info\s*: (used [^\n]*)", log))
    compiled = re.findall(r"Compiling entry function '(.+?)'(.*?)Used \d+ reg", log, re.S)
    return {
        name: Resources(
            registers=number(r"used (\d+) registers", linked[name]),
            spill_bytes=number(r"(\d+) bytes spill stores", text),
            shared_bytes=number(r"(\d+) bytes smem", linked[name]),
        )
        for name, text in compiled
    }
