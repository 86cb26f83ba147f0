"""A whole random kernel in the portable language, with its launch and its inputs, all made from one seed."""

import itertools
import math
from random import Random

import numpy as np

import gpucore
from support.programs import values as v
from support.programs.expressions import Helper, Level, Variable, is_scalar, parts
from support.programs.statements import ATOMICS, COUNTERS, TABLE, Context, Statements, declarator
from support.programs.values import FLOAT, INT, UINT, ULONG, Array, Struct

BLOCKS = [(1, 1, 1), (7, 1, 1), (32, 1, 1), (33, 1, 1), (64, 1, 1), (96, 1, 1), (100, 1, 1), (256, 1, 1)]
BLOCKS += [(16, 4, 1), (5, 7, 1), (32, 3, 1), (4, 4, 4), (3, 5, 3), (1, 9, 2), (24, 4, 1)]
GRIDS = [(1, 1, 1), (3, 1, 1), (5, 1, 1), (2, 3, 1), (2, 1, 2)]
CELLS = 3  # the elements of `cells` for each thread

# Names that mean something in OpenCL C or to a compiler, but that CUDA leaves to the user.
AWKWARD_NAMES = ["step", "global", "local", "kernel", "constant", "select", "length", "dot", "barrier", "cross"]

PRELUDE = """
template <typename T> __device__ T larger(T a, T b) { return a < b ? b : a; }
template <int BY> __device__ unsigned long long rotated(unsigned long long x) { return x << BY | x >> (64 - BY); }
template <typename T> __device__ void mix(unsigned long long& trace, T value) {
    trace = rotated<7>(trace) * 31 + (unsigned long long)value + sizeof(T);
}
// Adding zero drops the sign of a zero, which fmin and fmax may choose either way.
__device__ void mix(unsigned long long& trace, float value) { mix(trace, __float_as_uint(value + 0.0f)); }
__device__ void mix(unsigned long long& trace, double value) { mix(trace, __double_as_longlong(value + 0.0)); }
"""
POSITION = [
    "const int tid = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);",
    "const int warp = tid / 32;",
    "const unsigned lanes = warp < THREADS / 32 ? 0xffffffff : (1u << THREADS % 32) - 1;",
    "unsigned long long trace = 0;",
]


def dtype_of(type):
    if isinstance(type, Array):
        return np.dtype((dtype_of(type.element), type.length))
    if isinstance(type, Struct):
        return np.dtype([(name, dtype_of(field)) for name, field in type.fields], align=True)
    kind = "b" if type is v.BOOL else "f" if type.floating else "i" if type.low else "u"
    return np.dtype(f"{kind}{max(1, type.bits // 8)}")


def _filled(array, generator):
    for name in array.dtype.names or ():
        _filled(array[name], generator)
    if array.dtype.kind == "f":
        array[...] = generator.normal(0, 100, array.shape)
    elif array.dtype.kind == "b":
        array[...] = generator.random(array.shape) < 0.5
    elif not array.dtype.names:
        bits = generator.integers(-(2**63), 2**63 - 1, array.shape)
        array[...] = (bits >> generator.choice([0, 0, 48, 60], array.shape)).astype(array.dtype)
    return array


class Program:
    def __init__(self, seed, statements=36):
        self.seed = seed
        self.random = random = Random(seed)
        self.block, self.grid = random.choice(BLOCKS), random.choice(GRIDS)
        self.threads, self.total = math.prod(self.block), math.prod(self.block + self.grid)
        self.barriers, self.warps = random.random() < 0.55, random.random() < 0.4
        self.shared_bytes, self.helpers, self.structs = 0, [], []
        self.counters = Variable("bid", INT, writable=False, level=Level.BLOCK, bounds=(0, math.prod(self.grid) - 1))
        self._numbers, self._awkward = itertools.count(), random.sample(AWKWARD_NAMES, 3)
        self._lines = [f"#define THREADS {self.threads}", f"#define TOTAL {self.total}", PRELUDE]
        self._everywhere = self._positions()

        self._record = self._struct(vectors=False)  # which NumPy lays out alike
        self._struct(vectors=True)
        self._table()
        for _ in range(random.randint(1, 3)):
            self.statements_left = statements // 6
            self._helper()
        self.statements_left = statements
        self._kernel(np.random.default_rng(seed))
        self.source = "\n".join(self._lines) + "\n"

    def name(self):
        return self._awkward.pop() if self._awkward and self.random.random() < 0.1 else f"v{next(self._numbers)}"

    def any_type(self, arrays=True):
        draw = self.random.random()
        if draw < 0.25 and arrays:
            element = self.any_type(arrays=draw < 0.04)
            return Array(element, self.random.randint(2, 6 if is_scalar(element) else 3))
        if draw > 0.75:
            return self.random.choice(self.random.choice([self.structs, v.VECTORS]))
        return self.random.choice(v.SCALARS)

    def _positions(self):
        def position(text, count, level, type=UINT):
            return Variable(text, type, writable=False, level=level, bounds=(0, count - 1))

        found = [position("tid", self.threads, Level.THREAD, INT), position("warp", 8, Level.WARP, INT)]
        for axis, threads, blocks in zip("xyz", self.block, self.grid, strict=True):
            found += [position(f"threadIdx.{axis}", threads, Level.THREAD)] * (threads > 1)
            found += [position(f"blockIdx.{axis}", blocks, Level.BLOCK)] * (blocks > 1)
        return found

    def _struct(self, vectors):
        types = [self.random.choice(v.SCALARS) for _ in range(self.random.randint(1, 3))]
        types += [Array(self.random.choice(v.SCALARS), self.random.randint(1, 3))]
        types += [self.random.choice([*self.structs * 5, *v.VECTORS])] * vectors
        self.random.shuffle(types)
        struct = Struct(f"S{len(self.structs)}", tuple((self.name(), type) for type in types))
        fields = " ".join(f"{declarator(type, name)};" for name, type in struct.fields)
        self._lines.append(f"struct {struct.name} {{ {fields} }};")
        self.structs.append(struct)
        return struct

    def _table(self):
        type = Array(self.random.choice([v.UCHAR, v.SHORT, INT, ULONG, FLOAT]), self.random.randint(2, 9))
        numbers = ", ".join(str(self.random.randrange(256)) for _ in parts(type))
        self._lines.append(f"__constant__ const {declarator(type, 'table')} = {{{numbers}}};")
        self._everywhere.append(Variable("table", type, "constant", writable=False, level=Level.BLOCK))

    def _helper(self):
        random = self.random
        level = random.choice([Level.THREAD] * 2 + [Level.WARP] * self.warps + [Level.BLOCK] * self.barriers)
        passings = random.choice([[""], ["", "&", "*"]])
        parameters = [(self.any_type(arrays=False), random.choice(passings)) for _ in range(random.randint(1, 3))]
        result = random.choice([random.choice(v.INTEGERS), self.any_type(arrays=False)])
        helper, declared, variables = Helper(self.name(), result, parameters, level), [], []
        for type, passing in parameters:
            name = self.name()
            declared.append(f"{type.name}{passing} {name}")
            variables.append(Variable(f"(*{name})" if passing == "*" else name, type, name if passing else "private"))

        def leave(body):
            if result in v.INTEGERS:
                return f"return (trace ^ trace >> 32) + {body.make().integer(1).within(99)};"
            return f"return {body.make().argument(result)};"

        body = Statements(self, [*self._everywhere, *variables], leave)
        body.emit(*POSITION)
        body.declare()
        if level is Level.BLOCK:
            body.add_tile()
        body.some(Context(level, returns=level, depth=1), random.randint(2, 4))
        body.observe(body.variables)
        body.emit(leave(body))
        qualifier = random.choice(["__device__", "__device__ __forceinline__", "static __device__ inline"])
        self._lines += [f"{qualifier} {result.name} {helper.name}({', '.join(declared)}) {{", *body.lines, "}"]
        self.helpers.append(helper)

    def _kernel(self, generator):
        random, declared, variables = self.random, [], [*self._everywhere, self.counters]
        self.arguments, rows = [], []

        def parameter(declaration, type, shape):
            declared.append(declaration)
            self.arguments.append(_filled(np.zeros(shape, dtype_of(type)), generator)[()])

        cell = random.choice(v.SCALARS)
        parameter("unsigned long long* traces", ULONG, self.total)
        parameter(f"{cell.name}* cells", cell, CELLS * self.total)
        parameter("unsigned long long* counters", ULONG, len(ATOMICS) * COUNTERS)
        for kind, (name, type) in enumerate(ATOMICS):
            if type.floating or name in ("Inc", "Dec"):
                self.arguments[-1][kind * COUNTERS : (kind + 1) * COUNTERS] = 0
        layout = random.choice(["{} * TOTAL + gid", f"gid * {CELLS} + {{}}", "({} + 1) * TOTAL - 1 - gid"])
        variables += [Variable(f"cells[{layout.format(index)}]", cell, "global") for index in range(CELLS)]
        variables.append(Variable("gid", INT, writable=False, bounds=(0, self.total - 1)))
        for type in [self._record, INT, *random.sample(v.SCALARS, 2)]:
            array, scalar = self.name(), self.name()
            parameter(f"const {type.name}* __restrict__ {array}", type, TABLE + self.total)
            parameter(f"{type.name} {scalar}", type, ())
            rows.append(Variable(array, Array(type, TABLE + self.total)))
            variables += [
                Variable(array, Array(type, TABLE), "global", writable=False, level=Level.BLOCK),
                Variable(f"{array}[gid + {random.randrange(TABLE)}]", type, "global", writable=False),
                Variable(scalar, type, writable=False, level=Level.BLOCK),
            ]

        body = Statements(self, variables, lambda body: "{ traces[gid] = trace; return; }")
        body.rows = rows
        body.emit(*POSITION, "const int bid = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);")
        body.emit("const int gid = bid * THREADS + tid;")
        self._kernel_body(body)
        self._lines += [f'extern "C" __global__ void random_program({", ".join(declared)}) {{', *body.lines, "}"]

    def _kernel_body(self, body):
        for _ in range(5):
            body.declare()
        if self.barriers:
            body.add_tile()
            if self.random.random() < 0.5:
                body.add_tile(extern=True)
                self.shared_bytes = 160 * self.threads  # enough for the largest struct
            body.shared_counters = True
            body.emit(f"__shared__ unsigned long long block_counters[{COUNTERS}];")
            body.emit(f"for (int i = tid; i < {COUNTERS}; i += THREADS) block_counters[i] = 0;", "__syncthreads();")
            body.emit(f"atomicAdd(&block_counters[tid % {COUNTERS}], (unsigned long long)({body.make().integer()}));")
        while self.statements_left > 8:
            body.some(Context(Level.BLOCK, returns=Level.BLOCK), 1)
        if self.barriers:
            body.emit("__syncthreads();", f"mix(trace, block_counters[tid % {COUNTERS}]);")
            body.shared_counters = False
        body.observe(body.variables)
        while self.statements_left > 0:  # past the last barrier, a thread may return by itself
            body.some(Context(Level.THREAD, returns=Level.THREAD), 1)
        body.observe(body.variables)
        body.emit("traces[gid] = trace;")

    def run(self, device, checked=False):
        """The bytes that it leaves in `traces`, `cells` and `counters`."""
        arguments = [device.asarray(each.copy()) if each.ndim else each for each in self.arguments]
        kernel = gpucore.Kernel(self.source, checked=checked)
        kernel(*arguments, grid=self.grid, block=self.block, shared=self.shared_bytes)
        return comparable([tensor.numpy() for tensor in arguments[:3]])


def comparable(outputs):
    """As lists, in which zeros of either sign are equal."""
    return {name: array.tolist() for name, array in zip(["traces", "cells", "counters"], outputs, strict=True)}
