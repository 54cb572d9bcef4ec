"""The control-flow graph of a flattened, verified function, and the analyses over it."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from onnxweave.ptx.instructions import Control, describe, reads, writes
from onnxweave.ptx.ir import Directive, Function, Instruction, Label, names

# The label of one of these names it, and is no place in the code. nvcc puts a prototype between a
# call and the stores of its arguments.
_NAMED = ("branchtargets", "calltargets", "callprototype")
# Any other pragma is left out: `used_bytes_mask` would apply to whichever load came next.
_NO_UNROLLING = Directive("pragma", ('"nounroll"',))


@dataclass(frozen=True)
class Block:
    """`successors` are the targets of `jump`, then the next block if control can fall through."""

    instructions: tuple[Instruction, ...]  # Without `jump`.
    jump: Instruction | None  # A branch, `ret` or `exit`.
    successors: tuple[int, ...]
    pragmas: tuple[Directive, ...] = ()  # Those about the block as a whole.


@dataclass(frozen=True)
class ControlFlow:
    """Block 0 is the entry. The last block is empty, and every way out leads to it.

    All others can be reached. A set of blocks is an int with one bit for each.
    """

    blocks: tuple[Block, ...]

    @property
    def exit(self) -> int:
        return len(self.blocks) - 1

    @cached_property
    def predecessors(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.blocks]
        for index, block in enumerate(self.blocks):
            for successor in block.successors:
                found[successor].append(index)
        return found

    @cached_property
    def order(self) -> list[int] | None:
        """A topological order, as close to the source's as can be. None if there is a loop."""
        order = _topological({i: block.successors for i, block in enumerate(self.blocks)})
        return order if len(order) == len(self.blocks) else None

    @cached_property
    def forward_order(self) -> list[int]:
        """The reachable blocks, each before its successors but for the edges that close a loop."""
        finished, seen, path = [], {0}, [(0, iter(self.blocks[0].successors))]
        while path:
            if (index := next((s for s in path[-1][1] if s not in seen), None)) is None:
                finished.append(path.pop()[0])
            else:
                seen.add(index)
                path.append((index, iter(self.blocks[index].successors)))
        return finished[::-1]

    @cached_property
    def dominators(self) -> list[int]:
        return _dominators(self.predecessors, range(len(self.blocks)))

    @cached_property
    def post_dominators(self) -> list[int]:
        return _dominators([b.successors for b in self.blocks], range(self.exit, -1, -1))

    @cached_property
    def reachable(self) -> list[int]:
        """For each block, those that can run after it."""
        sets, before = [0] * len(self.blocks), None
        while sets != before:
            before = sets.copy()
            for index in range(self.exit, -1, -1):
                for successor in self.blocks[index].successors:
                    sets[index] |= sets[successor] | 1 << successor
        return sets

    def runs_once(self, index: int) -> bool:
        """Whether every thread runs the block exactly once."""
        return bool((self.dominators[self.exit] & ~self.reachable[index]) >> index & 1)

    def components(self, nodes: Iterable[int], header: int | None = None) -> list[tuple[int, ...]]:
        """The strongly connected components among `nodes`, without the edges into `header`.

        They come in a topological order, as close to the source's as can be.
        """
        edges: dict[int, list[int]] = {node: [] for node in nodes}
        for node, targets in edges.items():
            targets += (s for s in self.blocks[node].successors if s in edges and s != header)
        leader = _leaders(edges)
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for node in sorted(edges):
            groups[leader[node]].append(node)
        leaving = {
            first: [leader[s] for node in group for s in edges[node] if leader[s] != first]
            for first, group in groups.items()
        }
        return [tuple(groups[first]) for first in _topological(leaving)]

    def is_loop(self, component: Sequence[int], header: int | None = None) -> bool:
        first = component[0]
        return len(component) > 1 or (first != header and first in self.blocks[first].successors)

    @cached_property
    def loops(self) -> list[tuple[int, ...]]:
        """The outermost loops, those with several ways in among them."""
        return [c for c in self.components(range(self.exit)) if self.is_loop(c)]

    def entries(self, component: Sequence[int]) -> list[int]:
        """The blocks at which a thread can come into `component`."""
        inside = set(component)
        return [n for n in component if n == 0 or not inside.issuperset(self.predecessors[n])]

    def until_rejoined(self, branch: int) -> set[int]:
        """The blocks that can run after `branch`, before all its paths have met again."""
        ends = self.reachable[branch] >> self.exit & 1
        meeting = self.post_dominators[branch] & ~(1 << branch) if ends else 0
        seen: set[int] = set()
        pending = list(self.blocks[branch].successors)
        while pending:
            index = pending.pop()
            if index not in seen and not meeting >> index & 1:
                seen.add(index)
                pending += self.blocks[index].successors
        return seen

    @cached_property
    def live_in(self) -> list[frozenset[str]]:
        """For each block, the names whose value on entry may still be read."""
        summaries = [_used_and_killed(block) for block in self.blocks]
        live, before = [frozenset[str]()] * len(self.blocks), None
        while live != before:
            before = live.copy()
            for index in reversed(self.order or range(len(self.blocks))):
                used, killed = summaries[index]
                after = frozenset[str]().union(*(live[s] for s in self.blocks[index].successors))
                live[index] = after - killed | used
        return live


def control_flow(function: Function) -> ControlFlow:
    body = function.body or ()
    tables = {
        label.name: table.arguments
        for label, table in pairwise(body)
        if isinstance(label, Label) and isinstance(table, Directive) and table.name in _NAMED
    }
    runs: list[list[Instruction]] = [[]]
    starts: dict[str, int] = {}
    pragmas: dict[int, tuple[Directive, ...]] = {}
    for statement in body:
        if isinstance(statement, Label) and statement.name not in tables:
            if runs[-1]:
                runs.append([])
            starts[statement.name] = len(runs) - 1
        elif isinstance(statement, Instruction):
            runs[-1].append(statement)
            if describe(statement).control in (Control.BRANCH, Control.RETURN, Control.EXIT):
                runs.append([])
        elif statement == _NO_UNROLLING:
            pragmas[len(runs) - 1] = (_NO_UNROLLING,)

    def block(index: int, run: list[Instruction]) -> Block:
        control = describe(run[-1]).control if run else Control.NONE
        if control is Control.BRANCH:
            label = next(names(run[-1].operands[-1])).name
            targets = tuple(starts[name] for name in tables.get(label, [label]))
        elif control in (Control.RETURN, Control.EXIT):
            targets = (len(runs),)
        else:
            return Block(tuple(run), None, (index + 1,))
        return Block(tuple(run[:-1]), run[-1], targets + (index + 1,) * bool(run[-1].guard))

    blocks = [replace(block(i, run), pragmas=pragmas.get(i, ())) for i, run in enumerate(runs)]
    return ControlFlow(_without_unreachable([*blocks, Block((), None, ())]))


def _without_unreachable(blocks: list[Block]) -> tuple[Block, ...]:
    seen, pending = {0, len(blocks) - 1}, [0]
    while pending:
        fresh = set(blocks[pending.pop()].successors) - seen
        seen |= fresh
        pending += fresh
    number = {old: new for new, old in enumerate(sorted(seen))}
    kept = (blocks[old] for old in number)
    return tuple(replace(b, successors=tuple(number[s] for s in b.successors)) for b in kept)


def _topological(edges: Mapping[int, Sequence[int]]) -> list[int]:
    """Lowest first wherever there is a choice. Nodes in or after a cycle are left out."""
    waiting = Counter(target for targets in edges.values() for target in targets)
    order, ready = [], sorted(node for node in edges if not waiting[node])
    while ready:
        order.append(heapq.heappop(ready))
        for target in edges[order[-1]]:
            waiting[target] -= 1
            if not waiting[target]:
                heapq.heappush(ready, target)
    return order


def _leaders(edges: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """For each node, the lowest one of its strongly connected component (Kosaraju)."""
    finished: list[int] = []
    seen: set[int] = set()
    path = [(-1, iter(edges.keys()))]
    while path:
        node = next((n for n in path[-1][1] if n not in seen), None)
        if node is None:
            finished.append(path.pop()[0])
        else:
            seen.add(node)
            path.append((node, iter(edges[node])))
    sources: defaultdict[int, list[int]] = defaultdict(list)
    for node, targets in edges.items():
        for target in targets:
            sources[target].append(node)
    leader: dict[int, int] = {}
    for root in reversed(finished[:-1]):
        group, pending = [], [root]
        while pending:
            if (node := pending.pop()) in seen:
                seen.remove(node)
                group.append(node)
                pending += sources[node]
        leader |= dict.fromkeys(group, min(group, default=root))
    return leader


def _dominators(incoming: Sequence[Sequence[int]], order: range) -> list[int]:
    everything = (1 << len(order)) - 1
    sets, before = [everything] * len(order), None
    sets[order[0]] = 1 << order[0]
    while sets != before:
        before = sets.copy()
        for index in order[1:]:
            common = everything
            for other in incoming[index]:
                common &= sets[other]
            sets[index] = common | 1 << index
    return sets


def _used_and_killed(block: Block) -> tuple[set[str], set[str]]:
    used: set[str] = set()
    killed: set[str] = set()
    for instruction in filter(None, (*block.instructions, block.jump)):
        used.update(name.name for name in reads(instruction) if name.name not in killed)
        if not instruction.guard:
            killed.update(name.name for name in writes(instruction) if not name.component)
    return used, killed
