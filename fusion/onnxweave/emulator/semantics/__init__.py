"""What each instruction does, as LLVM IR. Each module here holds a table of handlers by opcode.

A new instruction needs a handler here, and a row in `ptx/instructions.py`. A warp-wide one also
needs a `Collective` in `abi.py` and `machine.h`, and its function in `collectives.c`. A new check
on memory belongs in `addresses.resolve`, which every access through an address passes.
"""

from onnxweave.emulator.semantics import (
    atomics,
    bits,
    calls,
    collectives,
    compare,
    control,
    convert,
    copies,
    floating,
    fragments,
    hints,
    integer,
    matrix,
    mbarriers,
    memory,
    stack,
    video,
)
from onnxweave.emulator.semantics.formats import FLOAT_TYPES
from onnxweave.emulator.step import Handler
from onnxweave.errors import Unsupported
from onnxweave.ptx import ir

HANDLERS = {
    **atomics.HANDLERS,
    **bits.HANDLERS,
    **calls.HANDLERS,
    **collectives.HANDLERS,
    **compare.HANDLERS,
    **control.HANDLERS,
    **convert.HANDLERS,
    **copies.HANDLERS,
    **fragments.HANDLERS,
    **hints.HANDLERS,
    **matrix.HANDLERS,
    **mbarriers.HANDLERS,
    **stack.HANDLERS,
    **video.HANDLERS,
    **floating.HANDLERS,
    **integer.HANDLERS,
    **memory.HANDLERS,
}


def handler_for(instruction: ir.Instruction) -> Handler:
    opcode = instruction.opcode
    if opcode in floating.HANDLERS and not FLOAT_TYPES.isdisjoint(instruction.modifiers):
        return floating.HANDLERS[opcode]
    if opcode not in HANDLERS:
        raise Unsupported("the emulator does not know this instruction")
    return HANDLERS[opcode]
