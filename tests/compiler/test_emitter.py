"""Backends of other makers: one that emits a language of its own from the tree, and one that takes text."""

import ctypes
import itertools
import struct

import numpy as np
import pytest

import gpucore
from gpucore import Feature, Kernel
from gpucore.plugin import Backend, DeviceInfo, Emitter, HostDevice, Launcher, Toolchain, hookimpl, tree

SOURCE = """
template <typename T> __device__ void add_to(T* total, T value) { total[0] += value; }
extern "C" __global__ void triangle(int* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    for (int k = 1; i < n && k <= i; k++) add_to(x + i, k);
}"""


class ToPython(Emitter):
    """Kernels on 32-bit integers, as Python. A pointer is an address."""

    language, target, version = "python", "cpython", "1"

    def emit(self, module):
        lines = []
        for function in tree.functions(*module.kernels):
            parameters = ", ".join(["at", *map(self.text, function.parameters)])
            lines += [f"def {function.name}({parameters}):", *self.block(function.body)]
        return "\n".join(lines)

    def compile(self, source, options):
        return source.encode()

    def block(self, body):
        return ["    " + line for statement in body for line in self.lines(statement)] or ["    pass"]

    def lines(self, node):
        match node:
            case tree.Declare(variable=place, value=value) | tree.Assign(place=place, value=value):
                return [f"{self.text(place)} = {self.text(value)}"]
            case tree.Call():
                return [f"{node.function.name}(at, {', '.join(map(self.text, node.arguments))})"]
            case tree.Loop():
                return [f"while {self.text(node.condition)}:", *self.block(node.body + node.step)]
        raise gpucore.CompileFailed(f"{node.line}: Python cannot do {type(node).__name__}")

    def text(self, node):
        match node:
            case tree.Variable():
                return f"v{id(node)}"
            case tree.Constant():
                return str(node.value)
            case tree.Binary():
                return f"({self.text(node.left)} {node.operator} {self.text(node.right)})"
            case tree.Convert():
                return self.text(node.operand)
            case tree.Offset():
                return f"({self.text(node.pointer)} + {node.type.target.size} * {self.text(node.index)})"
            case tree.Deref():
                return f"c_int32.from_address({self.text(node.pointer)}).value"
        return f"at[{node.name!r}]"


class Interpreted(Launcher):
    max_threads = 64

    def __init__(self, binary, entry):
        exec(binary, names := {"c_int32": ctypes.c_int32})
        self.function, self.parameters = names[entry.name], entry.parameters

    def launch(self, geometry, arguments, leases):
        values = [
            struct.unpack_from("Q" if each.pointer else "i", arguments, each.offset)[0] for each in self.parameters
        ]
        for block, thread in itertools.product(range(geometry[0]), range(geometry[3])):
            self.function({"block_x": block, "block_size_x": geometry[3], "thread_x": thread}, *values)


class PythonDevice(HostDevice):
    toolchain = ToPython()

    def raw_load(self, binary, entry):
        return Interpreted(binary, entry)


class PythonBackend(Backend):
    name, priority, api_version = "python", 0, 1

    def probe(self):
        features = {Feature.HOST_VIEW, Feature.KERNELS}
        return [DeviceInfo(backend=self.name, name="Interpreter", kind="cpu", memory="1GiB", features=features)]

    def open(self, info):
        return PythonDevice(info)

    @hookimpl
    def gpucore_backend(self):
        return self


def test_a_plugin_emits_its_own_language_from_the_tree(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCORE_CACHE_DIR", str(tmp_path))
    gpucore.register(plugin := PythonBackend())
    try:
        x = gpucore.pick("python").zeros(8, np.int32)
        Kernel(SOURCE)(x[1:], 6, threads=6, block=4)
        assert x.numpy().tolist() == [0, 0, 1, 3, 6, 10, 15, 0]
        with pytest.raises(gpucore.CompileFailed, match="source, line 2: Python cannot do Effect"):
            Kernel("KERNEL void wait() {\n__syncthreads(); }").load(x.device)
    finally:
        gpucore.unregister(plugin)


@pytest.mark.parametrize(("language", "wanted"), [("cuda", "total[0] += value;"), ("opencl", "__kernel void")])
def test_a_toolchain_that_takes_text_gets_its_dialect_and_its_options(language, wanted, tmp_path, monkeypatch):
    class Text(Toolchain):
        target, version = "theirs", "1"

        def compile(self, source, options):
            return f"{source} {options}".encode()

    monkeypatch.setenv("GPUCORE_CACHE_DIR", str(tmp_path))
    Text.language = language
    text = Kernel(SOURCE, options=["-fast"]).program.binary(Text()).decode()
    assert wanted in text and text.endswith("('-fast',)")
