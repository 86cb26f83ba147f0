"""The loops around a kernel's body: over the blocks that a thread of the pool has claimed, and each block's gangs.

At a barrier a gang notes where to resume, and the next one runs. The block goes round its gangs until all have ended.

In a kernel that streams, a run of neighbouring blocks is done together: the first row of each, then the
second, and so on. A two-dimensional kernel then sweeps along its arrays instead of hopping from tile to tile.
"""

from collections.abc import Callable

from gpucore_cpu.kernels.arithmetic import convert, divide
from gpucore_cpu.kernels.barriers import save_across_barriers
from gpucore_cpu.kernels.frame import Header
from gpucore_cpu.kernels.lanes import Lanes, UniformLoop, known
from gpucore_cpu.kernels.ssa import Block, Name
from gpucore_cpu.kernels.values import FALSE, TRUE, Value, constant
from gpucore_cpu.kernels.variants import Traits, Variant

SIGNATURE = "void @entry(ptr %frame, i64 %start, i64 %stop, i64 %seat)"
_RESUME_BYTES = 4  # bytes of a context that say where its gang resumes
_ENDED = -1
_MAX_BLOCK, _MAX_GRID = {"x": 1024, "y": 1024, "z": 64}, {"x": 2**31 - 1, "y": 65535, "z": 65535}


class Schedule:
    """Call `begin`, write the body, and call `finish`."""

    def __init__(self, lanes: Lanes, variant: Variant, traits: Traits) -> None:
        self.in_runs = traits.rows and traits.streams and variant.rows != "folded"
        self.lanes, self.code, self.variant = lanes, lanes.code, variant
        workspace = lanes.reinterpret(self.word("workspace"), "ptr")
        self.shared = lanes.offset(workspace, lanes.binary("mul", Value("i64", "%seat"), self.word("seat_bytes")))
        self.positions: dict[str, Value] = {}
        self._axes = "yxz" if variant.transposed else "xyz"  # fastest first
        for axis in self._axes:
            block, grid = _MAX_BLOCK[axis], _MAX_GRID[axis]
            multiple = variant.width if axis == self._axes[0] and variant.rows == "whole" else 1
            self.positions[f"block_size_{axis}"] = known(
                lanes.resize(self.word(f"block_{axis}"), "i32"), multiple, block
            )
            self.positions[f"grid_size_{axis}"] = known(lanes.resize(self.word(f"grid_{axis}"), "i32"), 1, grid)

    def word(self, name: str) -> Value:
        """A field of the header."""
        return self._from_frame(8 * Header._fields.index(name), "i64")

    def argument(self, offset: int, kind: str) -> Value:
        """A scalar of the packed arguments."""
        return convert(
            self.lanes, self._from_frame(8 * len(Header._fields) + offset, "i8" if kind == "i1" else kind), kind
        )

    def _from_frame(self, offset: int, kind: str) -> Value:
        """Loaded once, before all the loops."""
        code = self.code
        block, code.block = code.block, code.blocks[0]
        value = Value(kind, code.load(kind, code.element("i8", "%frame", offset), "constant"))
        code.block = block
        return value

    def begin(self) -> Value:
        """Gives the mask of the lanes that have a thread."""
        lanes, code, width = self.lanes, self.code, self.variant.width
        rest, x = divide(lanes, Value("i64", "%start"), self.word(f"grid_{self._axes[0]}"), signed=False)
        z, y = divide(lanes, rest, self.word(f"grid_{self._axes[1]}"), signed=False)
        self._contexts = lanes.offset(self.shared, self.word("contexts_offset"))
        self._gangs = lanes.resize(self.word("gangs"), "i32")
        self._blocks = UniformLoop(code, Value("i64", "%start"), *(lanes.resize(each, "i32") for each in (x, y, z)))
        self.block_number = self._blocks.values[0]
        self._run = constant("i32", 1)  # blocks that are done together
        if self.in_runs:
            left = lanes.resize(
                self._least(lanes.binary("sub", Value("i64", "%stop"), self.block_number), self.word("run")), "i32"
            )
            self._run = self._least(left, lanes.binary("sub", self._sizes("grid_size")[0], self._blocks.values[1]))
        self._rounds = UniformLoop(code, TRUE)  # whether it is the first
        zero = constant("i32", 0)
        self._turns = UniformLoop(code, zero, self._contexts, FALSE, zero, zero, zero, zero)
        gang, self.context, _, x, in_run, y, z = self._turns.values
        self.first_thread = known(lanes.binary("mul", gang, width), width, 1024 - width)
        first, *others = self._blocks.values[1:]
        block = lanes.binary("add", first, in_run) if self.in_runs else first, *others
        for axis, position in zip(self._axes, block, strict=True):
            self.positions[f"block_{axis}"] = known(position, 1, _MAX_GRID[axis] - 1)
        size_x, size_y, size_z = self._sizes("block_size")
        if self.variant.rows == "folded":
            thread = lanes.binary("add", self.first_thread, lanes.index)
            rest, x = divide(lanes, thread, size_x, signed=False)
            z, y = divide(lanes, rest, size_y, signed=False)
            mask = lanes.compare("ult", thread, lanes.binary("mul", lanes.binary("mul", size_x, size_y), size_z))
        else:
            x = lanes.binary("add", known(x, width, 1024 - width), lanes.index)
            mask = TRUE if self.variant.rows == "whole" else lanes.compare("ult", x, size_x)
        for axis, position in zip(self._axes, (x, y, z), strict=True):
            self.positions[f"thread_{axis}"] = known(position, position.multiple, 1023)
        self.positions["lane"] = lanes.index  # a kernel that asks has gangs that are warps
        self.dispatch, self._body = code.block, len(code.blocks)
        code.block = code.new_block()
        return mask

    def barrier(self) -> None:
        before, self.code.block = self.code.block, self.code.new_block()
        before.jump(self.code.block)
        before.barrier = True

    def finish(self, context_bytes: int, end_round: Callable[[], None], end: Callable[[], None]) -> int:
        """Close the loops, given the bytes that variables take of a context. Returns all that a context takes."""
        lanes, code = self.lanes, self.code
        body, last = code.blocks[self._body :], code.block
        code.block = code.new_block()
        last.jump(code.block)
        self.dispatch.jump(body[0])
        gang, context, waiting, *thread = self._turns.values
        if stops := [block for block in body if block.barrier]:
            waiting = lanes.binary("or", waiting, self._suspend(stops, body[0], last))
            context = lanes.offset(context, self.word("context_bytes"))
        gang = lanes.binary("add", gang, 1)
        row, *sizes = self._sizes("block_size")
        thread = self._advance(thread, [row, self._run, *sizes], constant("i32", self.variant.width))
        gangs = lanes.binary("mul", self._gangs, self._run)
        self._turns.repeat(lanes.compare("ult", gang, gangs), gang, context, waiting, *thread)
        end_round()
        self._rounds.repeat(waiting if stops else FALSE, FALSE)
        index, *block = self._blocks.values
        index = lanes.binary("add", index, lanes.resize(self._run, "i64"))
        block = self._advance(block, self._sizes("grid_size"), self._run)
        self._blocks.repeat(lanes.compare("slt", index, Value("i64", "%stop")), index, *block)
        end()
        code.block.ending = "ret void"
        code.drop_unused(keep=str(self.context.scalar))
        if stops:
            context_bytes = save_across_barriers(
                code, body, str(self.context.scalar), max(context_bytes, _RESUME_BYTES)
            )
        return context_bytes + -context_bytes % 64

    def _suspend(self, stops: list[Block], first: Block, last: Block) -> Value:
        """Make each barrier end the gang's turn, and each turn start where the last ended. Gives whether it waits."""
        code, joint = self.code, self.code.block
        points: dict[Block, Name] = {stop: number for number, stop in enumerate(stops, 1)}
        for stop in stops:
            stop.ending = f"br label %{joint.name}"  # it keeps its successor, along which registers stay alive
        code.block = self.dispatch
        noted = Value("i32", code.load("i32", self.context.scalar, "context"))
        point = self.lanes.select(self._rounds.values[0], constant("i32", 0), noted)
        targets = enumerate([first, *(stop.successors[0] for stop in stops)])
        cases = " ".join(f"i32 {number}, label %{target.name}" for number, target in targets)
        code.block.ending = f"switch i32 {point.scalar}, label %{joint.name} [{cases}]"
        code.block = joint
        reached = code.phi(joint, "i32", points | {last: _ENDED, self.dispatch: _ENDED}).result
        code.store("i32", reached, self.context.scalar, "context")
        return self.lanes.compare("ne", Value("i32", reached), _ENDED)

    def _least(self, a: Value, b: Value) -> Value:
        return self.lanes.select(self.lanes.compare("ult", a, b), a, b)

    def _sizes(self, name: str) -> list[Value]:
        return [self.positions[f"{name}_{axis}"] for axis in self._axes]

    def _advance(self, position: list[Value], sizes: list[Value], step: Value) -> list[Value]:
        """The next position, whose first axis runs fastest."""
        lanes, carry, moved = self.lanes, step, []
        for place, size in zip(position, sizes, strict=True):
            if size.constant == 1:
                moved.append(place)
                continue
            place = lanes.binary("add", place, carry)
            over = lanes.compare("uge", place, size)
            moved.append(lanes.select(over, constant("i32", 0), place))
            carry = lanes.resize(over, "i32")
        return moved
