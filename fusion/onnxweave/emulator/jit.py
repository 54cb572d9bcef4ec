"""LLVM IR to machine code, and machine code into this process. One thread at a time."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from onnxweave.emulator.native import has_fast_fibers, library
from onnxweave.emulator.values import STUB_ATTRIBUTES

_library_numbers = itertools.count()


@cache
def target() -> tuple[str, ...]:
    """Everything about the compiler and the host that machine code depends on."""
    return (
        str(llvm.llvm_version_info),
        str(has_fast_fibers()),
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    )


@cache
def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    *_, triple, cpu, features = target()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=1, reloc="pic", codemodel="small"
    )


@cache
def _engine() -> Any:
    return llvm.create_lljit_compiler(_machine(), use_jit_link=True, suppress_errors=True)


def compile_object(text: str) -> bytes:
    machine = _machine()
    header = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    # LLVM would end a stub with vzeroupper, which clears half of the vectors that it has restored.
    features = target()[-1] + ",-vzeroupper" * machine.triple.startswith("x86_64")
    attributes = f'noinline nounwind "target-features"="{features}"'
    header += f"attributes {STUB_ATTRIBUTES} = {{ {attributes} }}\n"
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        # The PTX is optimised already. More passes than these cost more time than they win back.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        passes.add_simplify_cfg_pass()
        with passes, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(1)) as builder:
            passes.run(module, builder)
        return bytes(machine.emit_object(module))


class Loaded:
    """Machine code whose `symbol` lies at `address` for as long as this object lives."""

    def __init__(self, code: bytes, symbol: str, helpers: Iterable[str]) -> None:
        linker = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in helpers:
            linker.import_symbol(name, ctypes.cast(library()[name], ctypes.c_void_p).value)
        name = f"kernel{next(_library_numbers)}"
        self._tracker = linker.export_symbol(symbol).link(_engine(), name)
        self.address: int = self._tracker[symbol]
