"""`python -P fuzz.py FIRST LAST` damages good source, once for each seed, and takes it through every stage.

It prints how many were accepted and refused. Any error but CompileFailed, and any case over the caps, ends it.
"""

import os
import random
import re
import resource
import signal
import sys
import tempfile
from pathlib import Path

import gpucore
from gpucore.plugin import Toolchain

MEMORY, SECONDS = 2 << 30, 20  # of the process, and of the processor for each case
HERE = Path(__file__).parent
WORDS = re.compile(r"\w+|[ \t]+|.", re.DOTALL)


def kernel(body, before=""):
    return f"{before}\nKERNEL void k(int* x) {{ {body} }}"


def doubling(line, count):
    return "\n".join(line.format(this=i + 1, last=i) for i in range(count))


# Short sources that ask for a great deal.
BOMBS = [
    kernel("*x = A60;", "#define A0 1\n" + doubling("#define A{this} A{last} + A{last}", 60)),
    kernel("*x = " + "D(" * 60 + "1" + ")" * 60 + ";", "#define D(a) a + a"),
    kernel("S(" * 60 + "1" + ")" * 60, "#define Q(a) #a\n#define S(a) Q(a a)"),
    kernel("D(" * 60 + "a" + ")" * 60, "#define J(a) a##a\n#define D(a) J(a)"),
    kernel("*x = f<0>();", "template <int N> DEVICE int f() { return f<2 * N + 1>() + f<2 * N + 2>(); }"),
    kernel(
        "*x = f<30, 0>();",
        "template <int D, int N> DEVICE int f() { if constexpr (D) return f<D - 1, 2 * N>() + f<D - 1, 2 * N + 1>(); }",
    ),
    kernel(
        "*x = f40(1);",
        "DEVICE int f0(int a) { return a; }\n"
        + doubling("DEVICE int f{this}(int a) {{ return f{last}(f{last}(a)); }}", 40),
    ),
    kernel(
        "",
        "struct S0 { char a; };\n" + doubling("struct S{this} {{ S{last} a, b; }};", 28) + "KERNEL void j(S28* s) {}",
    ),
    kernel("S28 s;", "struct S0 { char a; };\n" + doubling("struct S{this} {{ S{last} a, b; }};", 28)),
    kernel("int a[1 << 28][1 << 28];"),
    kernel("*x = " + "(" * 5000 + "1" + ")" * 5000 + ";"),
    kernel("{" * 5000 + "}" * 5000),
    kernel("*x = " + "-" * 5000 + "9" * 5000 + ";"),
    kernel("*x = 1 << 4000000000;", "#if 1 << 4000000000\n#endif"),
    kernel("", "/* " * 30_000),
    kernel("", '"\\' * 30_000),
    kernel("", "__global__ " + "f(a) " * 10_000),
    kernel("", "KERNEL void f(" * 3000),
    kernel("", "\n" * 100_000 + " " * 100_000),
]


def damaged(seed, sources):
    chance = random.Random(seed)
    words = WORDS.findall(chance.choice(sources))
    solid = [at for at, word in enumerate(words) if word.strip()]
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at = chance.choice(solid)
        alike = [word for word in words if word[:1].isalpha() == words[at][:1].isalpha() and word.strip()]
        start = chance.choice(solid)
        others = [
            "",
            chr(chance.randrange(300)),
            "".join(words[start : start + chance.randrange(12)]),
            f"{words[at]} " * 2,
        ]
        words[at] = chance.choice([*others, *chance.choices(alike, k=6)])
    return "".join(words)


def good_sources():
    """Each kernel of language.cu, with what stands between it and the one before, and each of subset.cu."""
    head, *parts = (HERE / "sources/language.cu").read_text().split("\n\n", 1)
    pieces = re.findall(r'.*?extern "C".*?\n}\n', parts[0], re.DOTALL)
    enums = "enum { BLUE = 6 };\n"
    subset = re.findall(r"^KERNEL.*?}\n(?=\n|\Z)", (HERE / "subset.cu").read_text(), re.DOTALL | re.MULTILINE)
    swap = "template <typename T> __device__ void swap(T& a, T& b) { T c = a; a = b, b = c; }\n"
    return [f"{head}\n{enums * (i == 1)}{swap * (i == 3)}{piece}" for i, piece in enumerate(pieces)] + subset[1:]


class Text(Toolchain):
    language, target, version = "opencl", "text", "1"

    def compile(self, source, options):
        return source.encode()


def accepts(source, checked):
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        program = gpucore.Kernel(source, "k").program
        program.binary(Text(), checked)
        for name in program.interface().kernels:
            program.parameters(name)
        gpucore.Kernel(source)
    except gpucore.CompileFailed:
        return False
    except gpucore.InvalidArgument as error:
        assert "choose one" in error.message
    except gpucore.FeatureNotSupported as error:  # it has lost its KERNEL
        assert "OpenCL C" in error.message
        return False
    return True


def main(first, last):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    sources, results = good_sources(), []
    assert all(accepts(source, True) for source in sources)
    cases = {f"bomb {index}": source for index, source in enumerate(BOMBS * (first == 0))}
    for name, source in (cases | {f"seed {seed}": damaged(seed, sources) for seed in range(first, last)}).items():
        try:
            results.append(accepts(source, len(results) % 2 == 0))
        except Exception as error:
            error.add_note(f"in {name}")
            raise
    print(sum(results), len(results) - sum(results))


def out_of_time(*_):
    raise TimeoutError


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, out_of_time)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPUCORE_CACHE_DIR"] = folder
        main(*map(int, sys.argv[1:]))
