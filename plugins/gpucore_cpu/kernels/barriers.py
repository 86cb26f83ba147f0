"""Keeps a gang's registers in its context while the other gangs of the block run."""

import re
from collections.abc import Iterable

from gpucore_cpu.kernels.ssa import REGISTER, Block, Code, Effect, Instruction
from gpucore_cpu.kernels.values import size_of

_MAX_REDONE = 8  # instructions that are sooner done again than saved and loaded
_VECTOR = re.compile(r"<(\d+) x (\w+)>")


def save_across_barriers(code: Code, body: list[Block], context: str, offset: int) -> int:
    """Store each register of `body` that outlives a barrier, and load it wherever another block uses it.

    They go into the context from `offset` on. Returns where they end.
    """
    definitions = {each.result: each for block in body for each in block.body if each.result}
    types = {name: each.type for name, each in definitions.items()}
    types |= {phi.result: phi.type for block in body for phi in block.phis}
    lasting = _lasting(body, set(types))
    costs: dict[str, int] = {}
    for name, each in definitions.items():
        inputs = (costs.get(used, _MAX_REDONE) for used in REGISTER.findall(each.text) if used in types)
        if each.effect is Effect.NONE and (cost := 1 + sum(inputs)) <= _MAX_REDONE and _is_cheap(each):
            costs[name] = cost
    offsets = {}
    for name in sorted(lasting - set(costs), key=lambda name: (-_size(types[name]), name)):
        offset += -offset % min(_size(types[name]), 64)
        offsets[name], offset = offset, offset + _size(types[name])

    def place(name: str) -> str:
        return code.element("i8", context, offsets[name])

    def redo(text: str) -> str:
        return REGISTER.sub(lambda found: fetch(found[0]) if found[0] in types else found[0], text)

    def fetch(name: str) -> str:
        if name in offsets:
            return code.load(types[name], place(name), "context")
        return code.emit(types[name], redo(definitions[name].text))

    def renew(text: str, own: set[str]) -> str:
        return REGISTER.sub(
            lambda found: fetch(found[0]) if found[0] in lasting and found[0] not in own else found[0], text
        )

    def save(names: Iterable[str]) -> None:
        for name in names:
            if name in offsets:
                code.store(types[name], name, place(name), "context")

    for block in body:
        code.block, instructions, block.body = block, block.body, []
        own = {phi.result for phi in block.phis} | {each.result for each in instructions}
        save(phi.result for phi in block.phis)
        for each in instructions:
            text = renew(each.text, own)
            block.body.append(each._replace(text=text))
            save([each.result])
        block.ending = renew(block.ending, own)
        for phi in (phi for successor in block.successors for phi in successor.phis if block in phi.sources):
            phi.sources[block] = renew(str(phi.sources[block]), own)
    return offset


def _lasting(body: list[Block], registers: set[str]) -> set[str]:
    """The registers that are live at some barrier."""
    defined, live = {}, {}
    for block in body:
        sources = (phi.sources.get(block, "") for successor in block.successors for phi in successor.phis)
        text = " ".join([block.ending, *(each.text for each in block.body), *map(str, sources)])
        defined[block] = {phi.result for phi in block.phis} | {each.result for each in block.body}
        live[block] = registers.intersection(REGISTER.findall(text)) - defined[block]
    changed = True
    while changed:
        changed = False
        for block in reversed(body):
            count = len(live[block])
            for successor in block.successors:
                live[block] |= live.get(successor, set()) - defined[block]
            changed |= len(live[block]) != count
    return {name for block in body if block.barrier for name in live[block.successors[0]]}


def _is_cheap(instruction: Instruction) -> bool:
    return not instruction.text.startswith(("call", "sdiv", "udiv", "fdiv", "freeze"))


def _size(type: str) -> int:
    if not (vector := _VECTOR.fullmatch(type)):
        return size_of(type) if type[0] != "i" else -(-int(type[1:]) // 8)
    count, kind = int(vector[1]), vector[2]
    return -(-count // 8) if kind == "i1" else count * size_of(kind)
