"""Random statements. Every loop ends, no two threads race, and threads reach each barrier or shuffle together.

Every value that a program makes is mixed into `trace`, so that a wrong one shows in the result.
"""

from typing import NamedTuple

from support.programs import values as v
from support.programs.expressions import Expressions, Level, Variable, is_scalar, parts
from support.programs.values import BOOL, DOUBLE, FLOAT, INT, LONG, UINT, ULONG, Array, Struct, Value

# Each of these has counters of its own, whose final values do not depend on the order of the threads.
ATOMICS = [
    *[(name, type) for name in ("Add", "Min", "Max", "And", "Or", "Xor") for type in (INT, UINT, ULONG)],
    *[("Min", LONG), ("Max", LONG), ("Sub", INT), ("Inc", UINT), ("Dec", UINT), ("Add", FLOAT), ("Add", DOUBLE)],
]
TABLE = 64  # the elements of each input that threads index at will
COUNTERS = 4  # for each atomic, in 64-bit slots


class Context(NamedTuple):
    """Who runs a statement together, and who must make each kind of jump together; None forbids the jump."""

    level: Level
    returns: Level | None
    breaks: Level | None = None
    continues: Level | None = None
    gotos: tuple[tuple[str, Level], ...] = ()
    depth: int = 0

    def inside(self, level, **jumps):
        return self._replace(level=level, depth=self.depth + 1, **jumps)


def declarator(type, name):
    return declarator(type.element, f"{name}[{type.length}]") if isinstance(type, Array) else f"{type.name} {name}"


def scalars(text, type):
    return [text] if is_scalar(type) else [each for name, part in parts(type) for each in scalars(text + name, part)]


class Statements:
    """Writes the body of one function of `program`. `leave` makes its return statement."""

    def __init__(self, program, variables, leave):
        self.program, self.random, self.leave = program, program.random, leave
        self.variables, self.lines, self._indent = list(variables), [], 1
        self.tiles = []  # arrays in shared memory, with an element for each thread
        self.rows = []  # inputs that `stencil` reads
        self.shared_counters = False

    def emit(self, *lines):
        self.lines += ["    " * self._indent + line for line in lines]

    def make(self, level=Level.THREAD):
        return Expressions(self.random, self.variables, self.program.helpers, level)

    def observe(self, variables):
        for variable in variables:
            if variable.writable:
                found = scalars(variable.text, variable.type)
                self.emit(*(f"mix(trace, {each});" for each in self.random.sample(found, min(len(found), 4))))

    def block(self, head, context, *variables, first=(), tail="}"):
        self.emit(f"{head} {{".strip())
        self._indent += 1
        outer = len(self.variables)
        self.variables += variables
        self.emit(*first)
        self.some(context, self.random.randint(1, 3))
        self.observe(self.variables[outer:])
        del self.variables[outer:]
        self._indent -= 1
        self.emit(tail)

    def some(self, context, count):
        for _ in range(count):
            self.program.statements_left -= 1
            makers = {self.assign: 8, self.declare: 2, self.point: 1.5, self.copy: 1, self.call: 3, self.atomic: 1}
            makers |= {self.jump: 4 * (context.depth > 0), self.effects: 1.5}
            makers |= {self.stencil: 3 * bool(self.rows)}
            if context.depth < 3 and self.program.statements_left > 0:
                makers |= {self.branch: 5, self.loop: 5, self.switch: 1.5, self.walk: 0.7, self.labelled: 1.5}
            if context.level >= Level.WARP and self.program.warps:
                makers |= {self.shuffle: 3, self.vote: 2}
            if context.level is Level.BLOCK and self.program.barriers:
                makers |= {self.exchange: 6}
            self.random.choices([*makers], [*makers.values()])[0](context)

    # Data

    def declare(self, context=None, type=None):
        type, name = type or self.program.any_type(), self.program.name()
        make = self.make(self.random.choice([*Level, Level.THREAD]))  # what starts alike may come to differ
        self.emit(f"{declarator(type, name)} = {make.of(type) if is_scalar(type) else make.initializer(type)};")
        self.variables.append(Variable(name, type))

    def _assignment(self, depth=2):
        make = self.make(self.random.choice([Level.THREAD] * 3 + [Level.BLOCK]))
        place = self.make().place(writable=True)
        type, draw = place.type, self.random.random()
        wraps = type is not BOOL and (type.bits < 32 or type.low == 0)
        if draw < 0.4 or type is BOOL:
            return f"{place.text} = {make.of(type, depth)}"
        if type.floating:
            return f"{place.text} {self.random.choice('+-')}= {v.cast(make.scalar(depth), v.SHORT)}"
        if draw < 0.5 and wraps:
            return self.random.choice(["{}++", "{}--", "++{}", "--{}"]).format(place.text)
        if draw < 0.75 and wraps:
            operand = make.integer(depth)
            if v.common(type, operand.type).low < 0:
                operand = v.cast(operand, v.CHAR)
            return f"{place.text} {self.random.choice('++-*')}= {operand}"
        if draw < 0.8:
            return f"{place.text} {self.random.choice('/%')}= {make.divisor(depth)}"
        if draw < 0.85:
            return f"{place.text} {'<<' if type.low == 0 and draw < 0.82 else '>>'}= {v.below(make.integer(1), 8)}"
        return f"{place.text} {self.random.choice('^^^|&')}= {make.integer(depth)}"

    def assign(self, context):
        self.emit(f"{self._assignment(self.random.randint(1, 3))};")

    def _linear(self):
        """An index as kernels usually make them, which a compiler may turn into one load for many threads."""
        small = [each for each in self.variables if each.bounds]
        index = v.number(self.random.randint(-9, 9))
        for each in self.random.sample(small, self.random.randint(1, 3)):
            term = Value(each.text, each.type, *each.bounds)
            if symbol := self.random.choice(["", "", "", "*", "*", "/", "%", ">>", "<<", "&", "^"]):
                term = v.binary(symbol, term, v.number(self.random.choice([1, 2, 3, 4, 8, 16])))
            index = v.binary(self.random.choice("+++-"), *self.random.sample([index, term], 2))
        return index

    def stencil(self, context):
        """Reads at an index that may wrap in its type, and that a test or a clamp keeps in bounds."""
        row, name = self.random.choice(self.rows), self.program.name()
        type, last = self.random.choice([INT, INT, *v.INTEGERS]), row.type.length - 1
        self.emit(f"const {type.name} {name} = {self._linear()};")
        element, index = row.type.element, v.any_of(type, name)
        otherwise = v.cast(v.number(0), element) if is_scalar(element) else f"{row.text}[0]"
        reads = [
            f"{name} >= 0 && {name} <= {last} ? {row.text}[{name}] : {otherwise}",
            f"{row.text}[min(max((int){name}, 0), {last})]",
            f"{row.text}[{name} < 0 ? 0 : {name} > {last} ? {last} : {name}]",
            f"{row.text}[{v.below(index, self.random.choice([TABLE, last]))}]",
        ]
        self._keep(element, self.random.choice(reads))

    def copy(self, context):
        make = self.make()
        if place := make.place(lambda type: isinstance(type, Struct), writable=True):
            source = make.argument(place.type)
            if self.random.random() < 0.4:
                source = f"{make.condition(1).within(1)} ? {source} : {make.argument(place.type)}"
            self.emit(f"{place.text} = {source};")

    def _effect(self, depth):
        """A condition that assigns to variables, in an order that the language fixes."""
        if depth == 0:
            return f"({self._assignment(1)}, {self.make().condition(1)})"
        first, second, third = (self._effect(self.random.randrange(depth)) for _ in range(3))
        return self.random.choice(
            [f"({first} && {second})", f"({first} || {second})", f"({first} ? {second} : {third})"]
        )

    def effects(self, context):
        self.emit(f"if {self._effect(self.random.randint(1, 2))} trace += 7;")

    def point(self, context):
        make, name = self.make(), self.program.name()
        wanted = self.random.choice([is_scalar, is_scalar, lambda type: isinstance(type, Struct)])
        if not (place := make.place(wanted, writable=True)):
            return
        other = make.place(place.type.__eq__, writable=True, space=place.space)
        if self.random.random() < 0.3:
            self.emit(f"{place.type.name}& {name} = {place.text};")
            self.variables.append(place._replace(text=name))
            return
        self.emit(f"{place.type.name}* {name} = &{place.text};")
        if self.random.random() < 0.6:
            self.emit(f"if ({make.condition(1)}) {name} = &{other.text};")
        self.variables.append(place._replace(text=self.random.choice([f"(*{name})", f"{name}[0]"])))

    def call(self, context):
        helpers = [helper for helper in self.program.helpers if helper.level <= context.level]
        if not helpers:
            return
        helper, arguments = self.random.choice(helpers), []
        for type, passing in helper.parameters:
            if passing and not self.make().place(type.__eq__, writable=True):
                self.declare(type=type)
            place = passing and self.make().place(type.__eq__, writable=True)
            arguments.append("&" * (passing == "*") + place.text if place else self.make().argument(type))
        self._keep(helper.result, f"{helper.name}({', '.join(arguments)})")

    def _keep(self, type, text, level=Level.THREAD):
        name = self.program.name()
        self.emit(f"{self.random.choice([type.name, 'auto'])} {name} = {text};")
        self.observe([Variable(name, type)])
        self.variables.append(Variable(name, type, writable=level is Level.THREAD, level=level))

    # Control

    def _level(self, context):
        """Who runs a nested statement together."""
        level = self.random.choice([Level.THREAD, context.level, self.random.choice([*Level])])
        return min(level, context.level)

    def branch(self, context):
        level = self._level(context)
        self.block(f"if ({self.make(level).condition()})", context.inside(level))
        if self.random.random() < 0.4:
            head = self.random.choice(["else", f"else if ({self.make(level).condition()})"])
            self.block(head, context.inside(level))

    def jump(self, context):
        jumps = [("break;", context.breaks), ("continue;", context.continues), (None, context.returns)]
        jumps = [
            (text, level) for text, level in [*jumps, *context.gotos] if level is not None and level <= context.level
        ]
        if jumps:
            text, level = self.random.choice([jump for jump in jumps for _ in range(3 if jump[0] else 1)])
            condition = self.make(level).condition(1)
            if not text:  # seldom, or little else would run
                condition = v.binary("&&", condition, self.make(level).condition(0))
            self.emit(f"if ({condition}) {text or self.leave(self)}")

    def loop(self, context):
        level, name = self._level(context), self.program.name()
        inner, make = context.inside(level, breaks=level, continues=level), self.make(level)
        type = self.random.choice([INT, INT, UINT, LONG, v.UCHAR])
        count = self.random.choice([v.number(self.random.randint(1, 4)), v.below(make.integer(1), 6)])
        counter = Variable(name, type, writable=False, level=level, bounds=(0, 6))
        match self.random.randrange(6):
            case 0 | 1:
                self.emit(*["#pragma unroll"] * (self.random.random() < 0.2))
                self.block(f"for ({type.name} {name} = 0; {name} < ({count}); {name}++)", inner, counter)
            case 2:
                self.block(f"for ({type.name} {name} = {count}; {name} > 0; --{name})", inner, counter)
            case 3:
                self.emit(f"{type.name} {name} = 0;")
                self.block(f"while ({name}++ < ({count}))", inner, counter)
                self.emit(f"mix(trace, {name});")
            case 4:
                self.emit(f"{type.name} {name} = 0;")
                self.block("do", inner, counter, tail=f"}} while (++{name} < ({count}));")
                self.variables.append(counter)
            case 5:
                self.emit(f"{type.name} {name} = 0;")
                self.block("for (;;)", inner, counter, first=[f"if (++{name} > ({count})) break;"])
                self.variables.append(counter)

    def labelled(self, context):
        """A block that `goto` leaves early, and may run again."""
        level, name = self._level(context), self.program.name()
        inner = context.inside(level, gotos=(*context.gotos, (f"goto after_{name};", level)))
        self.emit(f"int {name} = 0;", f"before_{name}:")
        self.block("", inner)
        self.emit(f"after_{name}:", f"mix(trace, ++{name});")
        if self.random.random() < 0.4:
            self.emit(f"if ({name} < ({v.below(self.make(level).integer(1), 4)})) goto before_{name};")

    def walk(self, context):
        """Over an array, by a pointer."""
        make, name = self.make(), self.program.name()
        array = make.place(lambda type: isinstance(type, Array) and not isinstance(type.element, Array), depth=0)
        if array:
            element, count = array.type.element, min(array.type.length, 5)
            start = f"{'const ' * (not array.writable)}{element.name}* {name} = {array.text}"
            start += f" + ({v.below(make.integer(1), count)})"
            inner = context.inside(Level.THREAD, breaks=Level.THREAD, continues=Level.THREAD)
            each = Variable(f"(*{name})", element, array.space, array.writable)
            distance = Variable(f"(int)({name} - {array.text})", INT, writable=False, bounds=(0, count))
            self.block(f"for ({start}; {name} < {array.text} + {count}; {name}++)", inner, each, distance)

    def switch(self, context):
        level = self._level(context)
        inner = context.inside(level, breaks=level)
        self.emit(f"switch ({v.binary('%', v.cast(self.make(level).integer(), INT), v.number(5))}) {{")
        labels = [*(f"case {value}:" for value in range(-1, 5)), "default:"]
        for label in self.random.sample(labels, self.random.randint(2, 4)):
            if self.random.random() < 0.2:
                self.emit(label)
            else:
                self.block(label, inner, tail=self.random.choice(["} break;", "} break;", "}"]))
        self.emit("break;", "}")

    # Between threads

    def atomic(self, context):
        make = self.make()
        if self.random.random() < 0.3:
            self._atomic_alone()
        elif self.program.counters in self.variables:
            kind = self.random.randrange(len(ATOMICS))
            name, type = ATOMICS[kind]
            counters = self.random.choice(["counters", "block_counters" if self.shared_counters else "counters"])
            if name in ("Inc", "Dec"):
                counters, operand = "counters", 37
            elif type.floating:
                counters, operand = "counters", v.cast(v.below(make.integer(), 4), type)
            else:
                counters, operand = counters if name == "Add" and type is ULONG else "counters", make.integer()
            slot = f"{counters} + {kind * COUNTERS * (counters == 'counters')} + ({v.below(make.integer(1), COUNTERS)})"
            self.emit(f"atomic{name}(({type.name}*)({slot}), ({type.name})({operand}));")

    def _atomic_alone(self):
        """On memory that only this thread uses, so that the old value is certain."""
        make, space = self.make(), self.random.choice(["global", "shared"])
        if place := make.place([INT, UINT, ULONG].__contains__, writable=True, space=space):
            name = self.random.choice(["Add", "Min", "Max", "And", "Or", "Xor", "Exch", "CAS"])
            operand = v.cast(make.integer(), place.type).text
            if name == "CAS":
                operand = f"{self.random.choice([place.text, f'({place.type.name})1'])}, {operand}"
            self._keep(place.type, f"atomic{name}(&{place.text}, {operand})")

    def add_tile(self, extern=False):
        type, name = self.program.any_type(arrays=False), self.program.name()
        self.emit(f"extern __shared__ {type.name} {name}[];" if extern else f"__shared__ {type.name} {name}[THREADS];")
        self.emit(f"{name}[tid] = {self.make().argument(type)};")
        self.tiles.append((name, type))
        self.variables.append(Variable(f"{name}[tid]", type, "shared"))

    def exchange(self, context):
        """Between barriers a thread uses only its own element of a tile, except here."""
        if self.random.random() < 0.15 or not self.tiles:
            vote = self.random.choice(["count", "or", "and"])
            condition = v.cast(self.make().condition(), BOOL)
            self._keep(
                INT, f"(int)(__syncthreads_{vote}({condition}){'' if vote == 'count' else ' != 0'})", Level.BLOCK
            )
            return
        name, type = self.random.choice(self.tiles)
        level = self.random.choice([Level.THREAD, Level.THREAD, Level.BLOCK])
        neighbour = Value(f"(tid + {self.random.randint(1, 40)})", INT, 0, 2000)
        index = self.make(level).integer(1) if level or self.random.random() < 0.5 else neighbour
        self.emit("__syncthreads();")
        self._keep(type, f"{name}[{v.below(index, self.program.threads)}]", level)
        self.emit("__syncthreads();")

    def shuffle(self, context):
        """`lanes` has a bit for each thread of the warp. Only those may be read from."""
        make, type = self.make(), self.random.choice([*v.WORDS, FLOAT, DOUBLE])
        value, width = v.cast(make.of(type), type), self.random.choice([32, 32, 16, 4])
        kind = self.random.choice(["", "_up", "_down", "_xor"])
        if kind == "_up":
            source = f"{v.below(make.integer(1), 5)}, {width}"
        elif self.program.threads % 32 == 0:
            source = f"{v.below(make.integer(1), 32)}, {width}"
        else:
            kind, source = "", f"{v.cast(make.integer(1), UINT)} % __popc(lanes)"
        self._keep(type, f"__shfl{kind}_sync(lanes, {value}, {source})")

    def vote(self, context):
        make = self.make()
        condition, kind = v.cast(make.condition(), BOOL), self.random.choice(["ballot", "any", "all", "some"])
        if kind == "ballot":
            self._keep(UINT, f"__ballot_sync(lanes, {condition})", Level.WARP)
        elif kind != "some":
            self._keep(BOOL, f"__{kind}_sync(lanes, {condition}) != 0", Level.WARP)
        else:  # the lanes that take a branch go on among themselves
            mask = self.program.name()
            first = [
                f"mix(trace, __shfl_sync({mask}, {v.cast(make.integer(), INT)}, __ffs({mask}) - 1));",
                f"mix(trace, __ballot_sync({mask}, {v.cast(make.condition(1), BOOL)}));",
            ]
            self.emit(f"unsigned {mask} = __ballot_sync(lanes, {condition});")
            self.block(f"if ({mask} >> tid % 32 & 1)", context.inside(Level.THREAD), first=first)
