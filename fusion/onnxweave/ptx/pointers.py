"""Which of an entry's parameters each address was computed from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from onnxweave.ptx.instructions import describe, reads, writes
from onnxweave.ptx.ir import TYPE_BITS, Address, Function, Instruction, Name, names
from onnxweave.ptx.scopes import declarations

_UNKNOWN = -1  # In place of a parameter: a variable's address, or one that came out of memory.


class Pointers:
    """For a flat entry, whose parameters at the places `buffers` are addresses."""

    def __init__(self, entry: Function, buffers: Container[int]) -> None:
        self._sources = defaultdict[str, set[int]](set)
        places = {parameter.name: place for place, parameter in enumerate(entry.parameters)}
        declared, users = declarations(entry), defaultdict[str, list[str]](list)

        def bits(name: Name) -> int:
            found = declared.find(name.name)
            return TYPE_BITS[found[0].type] if found else 0

        def is_variable(name: Name) -> bool:
            found = declared.find(name.name)
            return found[0].space != "reg" if found else not name.name.startswith("%")

        for instruction in entry.instructions:
            given = reads(instruction)
            for result in (name for name in writes(instruction) if bits(name) > 1):
                if instruction.space == "param" and given[-1].name in places:
                    if (place := places[given[-1].name]) in buffers:
                        self._sources[result.name].add(place)
                elif not (describe(instruction).memory or any(map(is_variable, given))):
                    for source in given:
                        users[source.name].append(result.name)
                elif bits(result) >= 64:
                    self._sources[result.name].add(_UNKNOWN)
        pending = list(self._sources)
        while pending:
            name = pending.pop()
            for user in users[name]:
                if not self._sources[name] <= self._sources[user]:
                    self._sources[user] |= self._sources[name]
                    pending.append(user)

    def stays_within(self, instruction: Instruction, buffers: Container[int]) -> bool:
        """Whether its last address provably lies in the buffer of one of these parameters."""
        address = [operand for operand in instruction.operands if isinstance(operand, Address)][-1:]
        sources = set[int]().union(*(self._sources[name.name] for name in names(*address)))
        return bool(sources) and all(source in buffers for source in sources)
