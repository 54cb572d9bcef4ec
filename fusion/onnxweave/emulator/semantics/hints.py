"""Instructions that bear only on speed, or on other launches (`fusion/emulator/overlap.h`)."""

from __future__ import annotations

from onnxweave.emulator.semantics.addresses import address_of, state_space
from onnxweave.emulator.semantics.memory import CACHING
from onnxweave.emulator.step import Handler, Step


def _advise_cache(step: Step) -> None:
    step.ignore(CACHING | {"L1", "L2"})
    address_of(step, step.operand(), state_space(step))  # A bad address is no fault.
    if step.opcode in ("applypriority", "discard"):
        step.source("u32")


def _create_policy(step: Step) -> None:
    step.choice(("range", "fractional", "cvt"), "kind")
    step.ignore(CACHING | {"global", "L2", "L2::evict_unchanged", "b64"})
    step.write(step.operand(), step.builder.constant("i64", 0))
    step.operands.clear()


def _count_event(step: Step) -> None:
    step.flag("mask")
    step.source("u32")


def _order_launches(step: Step) -> None:
    action = step.choice(("launch_dependents", "wait"), "action")
    step.builder.helper("void", action, step.frame.thread)


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "discard"), _advise_cache),
    "createpolicy": _create_policy,
    "pmevent": _count_event,
    "griddepcontrol": _order_launches,
}
