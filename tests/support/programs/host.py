"""Runs a random program through g++, which shares nothing with gpucore's front end and stops at undefined behaviour."""

import re
import subprocess
from pathlib import Path

import numpy as np

from support.programs.program import comparable

OPTIONS = ["-std=c++20", "-w", "-fno-strict-aliasing", "-fsanitize=undefined,float-cast-overflow"]
MAIN = """
#include <cstdio>
template <typename T> T from(char* bytes, T*) {{ return *(T*)bytes; }}
template <typename T> T* from(char* bytes, T**) {{ return (T*)bytes; }}
alignas(16) char memory[{size}];
template <typename... Parameters> void call(void (*kernel)(Parameters...)) {{
    [&](auto... offsets) {{ kernel(from(memory + offsets, (Parameters*)0)...); }}({offsets});
}}
int main() {{
    fread(memory, 1, sizeof memory, stdin);
    if (!host::launch([] {{ call(random_program); }}, {{{grid}}}, {{{block}}})) return fputs("deadlock", stderr), 1;
    fwrite(memory, 1, sizeof memory, stdout);
}}
"""


def run_on_host(program, folder):
    """What `program.run` should give."""
    memory, offsets = b"", []
    for argument in program.arguments:
        offsets.append(len(memory))
        memory += argument.tobytes() + bytes(-argument.nbytes % 16)
    source = re.sub(r"extern (__shared__ .*)\[\]", r"\1[THREADS]", program.source)
    numbers = {"offsets": offsets, "grid": program.grid, "block": program.block}
    source += MAIN.format(size=len(memory), **{name: ", ".join(map(str, each)) for name, each in numbers.items()})

    header, executable = Path(__file__).with_suffix(".hpp"), folder / "program"
    command = ["g++", *OPTIONS, "-fno-sanitize-recover=all", "-include", header, "-o", executable, "-x", "c++", "-"]
    subprocess.run(command, input=source.encode(), check=True)
    memory = subprocess.run([executable], input=memory, stdout=subprocess.PIPE, check=True).stdout
    outputs = zip(program.arguments[:3], offsets, strict=False)
    return comparable([np.frombuffer(memory, each.dtype, each.size, offset) for each, offset in outputs])
