"""The front end by itself: its stages, what it refuses, and source that is merely noise."""

import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import gpucore
from gpucore import Kernel
from gpucore.compiler import ahead, lowering, tree
from gpucore.compiler.language import syntax
from gpucore.compiler.language.front import Translation, _instantiate, _plain
from gpucore.compiler.language.library import _index, library_for
from gpucore.compiler.language.scope import Unit
from gpucore.compiler.language.statements import Checker
from gpucore.compiler.language.tokens import spell
from gpucore.compiler.passes.divergence import needs_lockstep
from gpucore.compiler.printers.cuda import CudaPrinter
from gpucore.compiler.source import PORTABLE_KERNELS
from gpucore.plugin import Toolchain


@pytest.mark.parametrize(
    ("source", "expanded"),
    [
        ("#define A A + B\n#define B A\nA B", "A + A A + B"),
        ("#define F(x) #x x\n#define N 1\nF(N  +N)", '"N +N" 1 +1'),
        ("#define J(a, b) a##b\nJ(x, 1) J(, y) J(<, <) J(J, )(1, 2)", "x1 y << J(1, 2)"),
        ("#define P(f, ...) p(f, ##__VA_ARGS__)\nP(a) P(a, (b, c),\nd)", "p(a) p(a, (b, c), d)"),
        ("#define F(x) x G\n#define G(x) F(x)\nF(1)(2) F", "1 2 G F"),
        ("#define LONG a \\\n b /* c\n */ d\nLONG __LINE__ // \\\ne", "a b d 4"),
        ("#if -1 < 0u\na\n#elif defined X || !defined(Y) && 1 << 40 > 0\nb\n#else\nc\n#endif", "b"),
        ("#if 0\n#if 1 / 0 don't\n#else\na\n#endif\n#elif 1 || 1 / 0\nb\n#endif", "b"),
    ],
)
def test_the_preprocessor(source, expanded):
    assert spell(Translation(source).tokens) == expanded


def test_options_define_macros_and_find_headers(tmp_path):
    (tmp_path / "mine.h").write_text("#define C 3")
    options = ["-DA", "-D", "B=2", f"-I{tmp_path}", "--use_fast_math"]
    assert spell(Translation("#include <mine.h>\n#include <math.h>\nA B C", options=options).tokens) == "1 2 3"


def test_the_tree_leaves_nothing_implicit():
    source = """__device__ float first(const float* p) { return *p; }
    __global__ void k(float* x, short n) {
        __shared__ float s[4];
        x[n] = n > 0 && first(s) > first(x);
    }"""
    module = Translation(source).module()
    *helpers, kernel = tree.functions(*module.kernels)
    assert [each.parameters[0].type.space for each in helpers] == ["shared", "global"]
    assert [(type(each).__name__, each.line.number) for each in kernel.body] == [
        ("Declare", 4),
        ("If", 4),
        ("Assign", 4),
    ]
    assert "_x[((int)v7_n)] = ((float)v8);" in CudaPrinter().module(module)


# What stands before the kernel, its body, and the reason.
REFUSED = [
    ("", "goto in; while (n--) { in: x[n] = 0; }", "a `goto` into a loop, a branch or another case is outside"),
    ("", "n = ({ 1; });", "a statement within an expression is outside"),
    ("", "x[0] = clamp(x[0], 0, 1);", "`clamp` is not defined"),
    ("", "float* p = new float;", "`new` is outside"),
    ("", "auto f = [] { return 1; };", "a lambda is outside"),
    ("", 'asm("exit;");', "`asm` is outside .* HAS_PTX"),
    ("", "float a[n];", "the length of an array must be an integer constant"),
    ("", "x[0] = tex1D<float>(n, 1);", "the template `tex1D` is not defined"),
    ("", "long double d;", "the type `long double` is outside"),
    ("", "curandState state;", "the type `curandState` is not defined"),
    ("", "float a[2]; for (float v : a) {}", "a `for` over a range is outside"),
    ("", "float (*f)(float);", "a pointer to a function is outside"),
    ("", "struct Bits { int a : 3; };", "a bit field is outside"),
    ("", "static int calls;", "`calls`, a variable that outlasts a launch"),
    ("", "__shared__ float s[1]; float* p = n ? s : x;", "one pointer into both shared and global memory"),
    ("", "int own; atomicAdd(&own, 1);", "atomics are for global and shared memory"),
    ("", 'printf("%d", 1.5);', "printf cannot write double with `%d`"),
    ("", "const int c = n; c = 1;", "it is const"),
    ("", "(n ? x[0] : x[1]) = 1;", "cannot be assigned"),
    ("", "int* p = x;", r"float\* does not convert to int\*"),
    ("", "float4 v = {}; v.xy = 1;", "float4 has no field `xy`"),
    ("", "float4 v = {}; v = v + v;", r"`\+` does not take float4 and float4"),
    ("", "x[0] = 1", "expected `;`"),
    ("", "static_assert(sizeof(int) == 2);", "static_assert.* fails"),
    ("DEVICE int f(int);", "f(1);", "`f` is declared, but has no body"),
    ("DEVICE void f(long) {} DEVICE void f(float) {}", "f(1);", r"more than one `f` fits \(int\)"),
]


@pytest.mark.parametrize(("before", "body", "reason"), REFUSED)
def test_each_device_refuses_the_same_by_name_and_line(kernel_device, before, body, reason):
    with pytest.raises(gpucore.CompileFailed, match=f"source, line 3: .*\n.*{reason}"):
        Kernel(f"{before}\nKERNEL void k(float* x, int n) {{\n{body}\n}}").load(kernel_device)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("DEVICE int f(int n) { return n ? f(n - 1) : 0; }", "recursion, as of `f`, is outside"),
        ("__device__ int total; DEVICE int f() { return total; }", "`total`, a variable that outlasts a launch"),
        ("__constant__ int t[4]; DEVICE int f() { return t[0]; }", "`t`, a constant that the host fills"),
        ("struct A {}; struct B : A {};", "inheritance is outside"),
        ("namespace a { DEVICE void f(int) {} } DEVICE void f(float) {}", "`f`, for functions in two namespaces"),
        ("#pragma pack(1)", "`#pragma pack` is outside"),
        ('#define HAS_PTX 1\n#if HAS_PTX\nDEVICE void f() { asm("exit;"); }\n#endif', "`asm` is outside"),
        ("#if WARP == 32\n#define T int\n#else\n#define T char\n#endif\nKERNEL void j(T x) {}", "depend on the device"),
    ],
)
def test_declarations_that_are_refused(source, reason):
    with pytest.raises(gpucore.CompileFailed, match=reason):
        Kernel(f"{source}\nKERNEL void k() {{}}", "k").load("cpu")


def test_with_ptx_the_prelude_supplies_every_function_of_warps():
    class Nvidia(Toolchain):
        language, prelude, compile = "opencl", "#define WARP 32\n#define HAS_PTX 900", None

    source = "KERNEL void k() { volatile __shared__ int s[1]; s[0] = __shfl(__ballot(1), 0); __syncwarp(); }"
    text = lowering.text(Kernel(source).program, Nvidia(), False)
    assert all(word in text for word in ["shfl.sync", "vote.sync", "bar.warp.sync"]) and "barrier(" not in text


def test_a_call_sees_only_the_overloads_before_it():
    source = (
        "DEVICE int f(double) { return 1; } KERNEL void k(int* x) { *x = f(1.0f); } DEVICE int f(float) { return 2; }"
    )
    helper, _ = tree.functions(*Translation(source).module().kernels)
    assert helper.parameters[0].type is tree.FLOAT64


@pytest.mark.parametrize(
    ("body", "needed"),
    [
        ("if (threadIdx.x < n) x[0] = 1; __syncthreads();", False),
        ("if (blockIdx.x > n) return; for (int i = 0; i < x[0]; i++) __syncthreads();", False),
        ("__syncthreads(); if (threadIdx.x) return; x[0] = 1;", False),
        ("if (threadIdx.x) return; __syncthreads();", True),
        ("if (threadIdx.x) n = 0; while (n--) __syncthreads();", True),
        ("for (int i = 0; i < n; i++) { __syncthreads(); if (x[threadIdx.x]) break; }", True),
        ("__syncwarp();", True),
    ],
)
def test_only_kernels_whose_threads_may_part_ways_run_in_lockstep(body, needed):
    [kernel] = Translation(f"KERNEL void k(int* x, int n) {{ {body} }}").module().kernels
    assert needs_lockstep(kernel) == needed


def test_our_own_kernels_are_in_the_language_and_read_alike_without_the_front_end():
    def essentials(parameters):
        return [attrs.evolve(each, declared="", lanes=1) for each in parameters]

    programs = [next(ahead.programs_in(path, {})) for path in PORTABLE_KERNELS.rglob("*.cu")]
    assert len(programs) > 20
    for program in programs:
        lowering.verify(program)
        for name, parameters in lowering.interface(program).kernels.items():
            assert essentials(program.parameters(name)) == essentials(parameters), program.source.label


def test_every_function_of_the_library_is_found_and_well_typed():
    """Templates are left to the tests that use them."""
    library, unit = library_for("#define WARP 32"), Unit({}, {})
    checker = Checker(unit, library.install(unit))
    files = [path.name for path in (PORTABLE_KERNELS / "library").glob("*.cuh")]
    declared = [each for file in files for each in library._read(file) if isinstance(each, syntax.Function)]
    plain = [each for each in declared if not each.template and each.name.isidentifier() and "as_" not in each.name[:3]]
    assert len(plain) > 500
    for declaration in plain:
        assert declaration.name in _index()[0], declaration.name
        [overload] = [each for each in unit.library.find(declaration.name) if each.declaration is declaration]
        _instantiate(checker, _plain(checker, overload))


def test_noise_gets_compile_failed_within_a_cap_on_memory_and_time():
    pytest.importorskip("resource")
    script = Path(__file__).with_name("fuzz.py")
    done = subprocess.run([sys.executable, "-P", script, "0", "600"], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    accepted, refused = map(int, done.stdout.split())
    assert accepted > 20 and refused > 200
