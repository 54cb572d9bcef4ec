"""From a PTX address to a host pointer. Every access passes through here, and is checked."""

from __future__ import annotations

import ctypes

from onnxweave.emulator import abi
from onnxweave.emulator.step import Step
from onnxweave.emulator.values import Value
from onnxweave.errors import InvalidInput
from onnxweave.ptx import ir

SPACES = {
    **{space: space for space in abi.SPACES[1:]},
    "shared::cta": "shared",
    "param::entry": "param",
    "param::func": "param",
}


def state_space(step: Step) -> str:
    return SPACES.get(step.option(SPACES) or "", "generic")


def is_in(address: Value, space: str) -> Value:
    """Whether a generic address lies in the window of `space`."""
    return (address >> abi.WINDOW_SHIFT).compare("eq", abi.window(space) >> abi.WINDOW_SHIFT)


def address_of(step: Step, operand: ir.Operand, space: str) -> Value:
    match operand:
        case ir.Element():
            base, address = operand.array, step.read(operand, "u64")
        case ir.Address(None, offset, ()):
            return step.builder.constant("i64", offset)
        case ir.Address(ir.Name() as base, offset, ()):
            address = step.frame.value(base)[0]
            address = (address + offset if offset else address).resize(64)
        case _:
            raise InvalidInput("an operand is not an address")
    home = step.frame.declaration(base.name).space
    if home == "reg" or space in (home, "local" if home == "param" else home):
        return address
    if space != "generic":
        raise InvalidInput(f"{base.name} is in .{home} memory")
    moved = home == "param" and step.frame.function.kind != "entry"
    return address + abi.window("local" if moved else home)


def access(step: Step, operand: ir.Operand, space: str, size: int, writes: bool) -> Value:
    """A host pointer to `size` bytes. The code faults unless they are aligned and in bounds."""
    frame = step.frame
    if space == "param":
        if direct := _parameter(step, operand, size, writes):
            return direct
        space = "param" if frame.function.kind == "entry" else "local"
    return resolve(step, address_of(step, operand, space), space, size, writes)


def resolve(step: Step, address: Value, space: str, size: int, writes: bool) -> Value:
    """`access`, for an address that has been computed."""
    frame, builder = step.frame, step.builder
    site = frame.sites.at(frame.unit.site_count * ctypes.sizeof(abi.Site))
    frame.unit.site_count += 1

    offset = address - site.at(abi.Site.address.offset).load("i64")
    # The rotation turns a misaligned offset into a huge index: one comparison checks both.
    index = offset.intrinsic("fshr", offset, size.bit_length() - 1)
    missed = index.compare("uge", site.at(abi.Site.count.offset).load("i64"))
    if space == "local":
        host = frame.local_memory().at(site.at(abi.Site.host.offset).load("i64"))
    else:
        host = site.at(abi.Site.host.offset).load("ptr")
    lifted = abi.NON_COHERENT * ("nc" in step.instruction.modifiers or step.opcode == "ldu")
    kind = builder.word(_describe(size, space, writes) | lifted)
    arguments = frame.thread, site, address, kind, builder.word(step.line)
    pointer = builder.rare_helper(missed, host.at(offset), "resolve", *arguments)
    if frame.unit.traced and space in ("generic", "global", "shared"):
        _record(step, pointer, address, kind)
    return pointer


def resolve_start(step: Step, address: Value, size: int, touched: Value) -> Value:
    """For a load of global memory that is aligned to `size` but reads only `touched` bytes."""
    builder, no_site = step.builder, Value(step.builder, "ptr", "null")
    kind = touched << 16 | _describe(size, "global", writes=False)
    arguments = step.frame.thread, no_site, address, kind, builder.word(step.line)
    pointer = builder.saving_helper("ptr", "resolve", *arguments)
    if step.frame.unit.traced:
        _record(step, pointer, address, touched << 8 | _describe(0, "global", writes=False))
    return pointer


def _describe(size: int, space: str, writes: bool) -> int:
    return size << 8 | abi.SPACES.index(space) << 1 | writes


def _record(step: Step, pointer: Value, address: Value, kind: Value) -> None:
    """Under the newest site's number, and a hash of the trips of the loops around it."""
    frame, iteration = step.frame, step.builder.word(0)
    for loop, trips in frame.loops.items():
        if frame.position in loop:
            iteration = iteration * 0x9E3779B1 + trips.load("i32")
    arguments = pointer, address, kind, frame.unit.site_count, iteration, step.line
    step.builder.helper("void", "record", frame.thread, *arguments)


def _parameter(step: Step, operand: ir.Operand, size: int, writes: bool) -> Value | None:
    """A `.param` variable that is accessed by name can be checked now."""
    if not (isinstance(operand, ir.Address) and operand.base):
        return None
    frame = step.frame
    variable, offset = frame.declaration(operand.base.name), operand.offset
    if variable.space != "param":
        return None
    valid = 0 <= offset <= variable.size - size and not offset % size
    if frame.is_kernel_parameter(variable):
        aligned = not frame.place(variable).offset % size
        return frame.parameter(variable).at(offset) if valid and aligned and not writes else None
    if not valid:
        raise InvalidInput(
            f"{size} bytes at offset {offset} of {variable.name}, which holds {variable.size}, "
            "are out of bounds or misaligned"
        )
    return frame.parameter(variable).at(offset)
