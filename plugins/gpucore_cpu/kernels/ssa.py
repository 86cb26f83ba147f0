"""An LLVM function under construction, as text.

Unlike llvmlite's builder it can take back what it wrote, and lets a later pass see who uses which register.
"""

import enum
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs

Name: TypeAlias = str | int  # a register or a constant, as LLVM writes it
Typed: TypeAlias = tuple[str, Name]

REGISTER = re.compile(r"%v\d+")
# Memory of one kind never overlaps that of another. A context holds what a gang keeps across barriers.
_MEMORIES = ("global", "shared", "private", "constant", "context")
ALIASING = {memory: f"!tbaa !{2 * index + 3}" for index, memory in enumerate(_MEMORIES)}
_METADATA = ['!0 = !{!"branch_weights", i32 1000, i32 1}', '!1 = !{!"memory"}']
for _index, _memory in enumerate(_MEMORIES, 1):
    _METADATA.append(f'!{2 * _index} = !{{!"{_memory}", !1, i64 0}}')
    _METADATA.append(f"!{2 * _index + 1} = !{{!{2 * _index}, !{2 * _index}, i64 0}}")


class Effect(enum.Enum):
    NONE = enum.auto()  # may be dropped, or done again elsewhere
    READS = enum.auto()  # may be dropped
    WRITES = enum.auto()


class Instruction(NamedTuple):
    result: str  # empty if it has none
    type: str
    text: str
    effect: Effect


@attrs.define(eq=False)
class Phi:
    result: str
    type: str
    sources: "dict[Block, Name]" = attrs.Factory(dict)


@attrs.define(eq=False, repr=False)
class Block:
    name: str
    depth: int  # of the kernel's own loops
    scattered: int = 0  # accesses that start here and go lane by lane
    phis: list[Phi] = attrs.Factory(list)
    body: list[Instruction] = attrs.Factory(list)
    ending: str = "unreachable"
    successors: "Sequence[Block]" = ()
    barrier: bool = False  # the other gangs of the thread block run between it and its successor

    def jump(self, target: "Block") -> None:
        self.ending, self.successors = f"br label %{target.name}", [target]

    def branch(self, condition: Name, yes: "Block", no: "Block", *, likely: bool = False) -> None:
        self.ending = f"br i1 {condition}, label %{yes.name}, label %{no.name}" + ", !prof !0" * likely
        self.successors = [yes, no]

    def lines(self) -> Iterator[str]:
        yield f"{self.name}:"
        for phi in self.phis:
            sources = ", ".join(f"[{name}, %{block.name}]" for block, name in phi.sources.items())
            yield f"  {phi.result} = phi {phi.type} {sources}"
        yield from (f"  {each.result} = {each.text}" if each.result else f"  {each.text}" for each in self.body)
        yield f"  {self.ending}"


class Code:
    """Instructions go to the end of `block`."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._slots: dict[object, str] = {}
        self.depth = 0
        self.blocks: list[Block] = []
        self.globals: dict[str, str] = {}  # declarations and constants, by name
        self.block = self.new_block()

    def new_block(self) -> Block:
        self.blocks.append(Block(f"b{next(self._numbers)}", self.depth))
        return self.blocks[-1]

    def new_register(self) -> str:
        return f"%v{next(self._numbers)}"

    def emit(self, type: str, text: str, effect: Effect = Effect.NONE) -> str:
        result = self.new_register()
        self.block.body.append(Instruction(result, type, text, effect))
        return result

    def do(self, text: str) -> None:
        self.block.body.append(Instruction("", "void", text, Effect.WRITES))

    def call(self, type: str, name: str, *arguments: Typed, effect: Effect = Effect.NONE, memory: str = "") -> str:
        self.globals[name] = f"declare {type} @{name}({', '.join(kind for kind, _ in arguments)})"
        text = f"call {type} @{name}({', '.join(f'{kind} {value}' for kind, value in arguments)}){_tag(memory)}"
        if type != "void":
            return self.emit(type, text, effect)
        self.do(text)
        return ""

    def load(self, type: str, address: Name, memory: str = "") -> str:
        return self.emit(type, f"load {type}, ptr {address}, align 1{_tag(memory)}", Effect.READS)

    def store(self, type: str, value: Name, address: Name, memory: str = "") -> None:
        self.do(f"store {type} {value}, ptr {address}, align 1{_tag(memory)}")

    def element(self, type: str, address: Name, index: Name) -> str:
        return self.emit("ptr", f"getelementptr {type}, ptr {address}, i64 {index}")

    def phi(self, block: Block, type: str, sources: "dict[Block, Name] | None" = None) -> Phi:
        block.phis.append(Phi(self.new_register(), type, sources or {}))
        return block.phis[-1]

    def slot(self, key: object, size: int) -> str:
        """Room on the stack, which is the same for the same key."""
        if key not in self._slots:
            self._slots[key] = self.new_register()
            self.allocate(self._slots[key], size)
        return self._slots[key]

    def allocate(self, register: str, size: int) -> None:
        """First of all, where LLVM is sure to take it for part of the frame."""
        self.blocks[0].body.insert(0, Instruction(register, "ptr", f"alloca [{size} x i8], align 64", Effect.READS))

    def either(
        self, condition: Name, type: str, usual: Callable[[], Name | None], rare: Callable[[], Name | None]
    ) -> str:
        """What `usual` gives where the condition holds, and `rare` elsewhere."""
        if isinstance(condition, int):
            return str(usual() if condition else rare())
        starts = self.new_block(), self.new_block()
        self.block.branch(condition, *starts, likely=True)
        sources: dict[Block, Name] = {}
        for self.block, write in zip(starts, (usual, rare), strict=True):
            result = write()
            sources[self.block] = "" if result is None else result
        self.block = self.new_block()
        for source in sources:
            source.jump(self.block)
        return "" if type == "void" else self.phi(self.block, type, sources).result

    def drop_unused(self, keep: str) -> None:
        """Remove what no effect depends on: most values are written in two forms, of which one is wanted."""
        inputs: dict[str, str] = {}
        roots = [keep, *(block.ending for block in self.blocks)]
        for block in self.blocks:
            inputs |= {phi.result: " ".join(map(str, phi.sources.values())) for phi in block.phis}
            inputs |= {each.result: each.text for each in block.body}
            roots += [f"{each.result} {each.text}" for each in block.body if each.effect is Effect.WRITES]
        used, pending = {""}, REGISTER.findall(" ".join(roots))
        while pending:
            if (register := pending.pop()) not in used:
                used.add(register)
                pending += REGISTER.findall(inputs[register])
        for block in self.blocks:
            block.phis = [phi for phi in block.phis if phi.result in used]
            block.body = [each for each in block.body if each.result in used]

    def size(self) -> int:
        return sum(len(block.body) for block in self.blocks)

    def module(self, signature: str) -> str:
        body = (line for block in self.blocks for line in block.lines())
        return "\n".join([f"define {signature} nounwind {{", *body, "}", *self.globals.values(), *_METADATA])


def _tag(memory: str) -> str:
    return memory and f", {ALIASING[memory]}"
