import os
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
from click.testing import CliRunner

import gpucore
from gpucore import Kernel
from gpucore.cli import main
from gpucore.compiler import ahead, bundle, cache
from gpucore.core.files import DRAFT
from gpucore.plugin import Toolchain


class Counting(Toolchain):
    """A compiler that notes each call. Every instance is new to the process, so only the disk can help it."""

    language = "cuda"

    def __init__(self, target="t", version="1"):
        self.target, self.version, self.calls = target, version, 0

    def compile(self, source, options):
        self.calls += 1
        return source.encode()[-1000:]


def compiles(kernel, **settings):
    kernel.program.binary(toolchain := Counting(**settings))
    return toolchain.calls


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(bundle, "_binaries", {})
    monkeypatch.setattr(bundle, "_formats", set())
    (tmp_path / "part.cuh").write_text("#ifndef N\n#define N 8\n#endif\n")
    (tmp_path / "a.cu").write_text('// variants: N=1,2\n#include "part.cuh"\nKERNEL void a(GLOBAL int* x) { *x = N; }')
    (tmp_path / "b.cu").write_text("// targets: sm_80+\nKERNEL void b() {}")
    return tmp_path


def test_whatever_shapes_a_binary_is_in_its_key(folder):
    a = Kernel.from_file(folder / "a.cu")
    assert [compiles(a), compiles(a)] == [1, 0]
    assert compiles(a.specialize(N=1)) == compiles(a, target="u") == compiles(a, version="2") == 1
    assert compiles(Kernel.from_file(folder / "a.cu", options=["-O1"])) == 1


def test_editing_an_include_rebuilds_only_its_users(folder):
    other = Kernel("KERNEL void other() {}")
    assert compiles(Kernel.from_file(folder / "a.cu")) == compiles(other) == 1
    (folder / "part.cuh").write_text("#define N 9\n")
    assert [compiles(Kernel.from_file(folder / "a.cu")), compiles(other)] == [1, 0]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:50] + b"?" + data[51:]]
)
def test_a_damaged_entry_is_a_miss_and_is_mended(folder, damage):
    a = Kernel.from_file(folder / "a.cu")
    compiles(a)
    for entry in (folder / "cache" / "kernels").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(a), compiles(a)] == [1, 0]


def test_the_cap_drops_the_least_recently_used_and_only_our_own(folder, monkeypatch):
    monkeypatch.setenv("GPUCORE_CACHE_SIZE", "2500")
    first, second, third = map(cache.fingerprint, "abc")
    cache.store(first, bytes(1000))
    (stranger := folder / "cache" / "kernels" / "notes.txt").write_bytes(bytes(9000))
    cache.store(second, bytes(1000))
    (abandoned := stranger.with_name(DRAFT.format("0"))).write_bytes(bytes(1000))
    for old in (stranger.with_name(second), abandoned):
        os.utime(old, (1, 1))
    cache.store(third, bytes(1000))
    assert [bool(cache.fetch(key)) for key in (first, second, third)] == [True, False, True]
    assert stranger.exists() and not abandoned.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX owners")
def test_another_users_cache_is_neither_run_nor_written(folder, monkeypatch):
    first, second = map(cache.fingerprint, "ab")
    cache.store(first, b"code")
    assert cache.fetch(first) == b"code"
    kernels = folder / "cache" / "kernels"
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        for path in (kernels, kernels / first):
            os.chown(path, 12345, -1)
    cache.store(second, b"code")
    assert cache.fetch(first) is None and not (kernels / second).exists()


def test_a_cap_that_is_no_size_is_named(folder, monkeypatch):
    monkeypatch.setenv("GPUCORE_CACHE_SIZE", "lots")
    with pytest.raises(gpucore.InvalidArgument, match="GPUCORE_CACHE_SIZE: 'lots' is not a size"):
        compiles(Kernel.from_file(folder / "a.cu"))


def test_a_cache_that_cannot_be_written_only_costs_time(folder, monkeypatch):
    monkeypatch.setenv("GPUCORE_CACHE_DIR", str(folder / "a.cu" / "impossible"))
    a = Kernel.from_file(folder / "a.cu")
    assert [compiles(a), compiles(a)] == [1, 1]


def compile_command(*arguments):
    pytest.importorskip("cuda.bindings.nvrtc")
    return CliRunner().invoke(main, ["compile", *map(str, arguments)])


def test_the_help_says_what_each_path_is():
    text = compile_command("--help").output
    assert "--output FILE" in text and "-I FOLDER" in text


def test_each_card_takes_its_own_binary_from_a_bundle_and_compiles_nothing(folder, monkeypatch):
    from gpucore_cuda.toolchain import Nvrtc

    done = compile_command(folder / "a.cu", folder / "b.cu", "--arch", "SM_75, sm_80,sm_90", "-o", folder / "k.zip")
    assert "Wrote 11 binaries" in done.output
    a, b = Kernel.from_file(folder / "a.cu", constants={"N": 2}).program, Kernel.from_file(folder / "b.cu").program
    own = {target: a.build(Nvrtc(target)) for target in ("sm_75", "sm_80", "sm_90")}
    monkeypatch.setenv("GPUCORE_CACHE_DIR", str(folder / "empty"))
    monkeypatch.setenv("GPUCORE_BUNDLE", str(folder / "k.zip"))
    monkeypatch.setattr(Nvrtc, "compile", None)
    assert {target: a.binary(Nvrtc(target)) for target in own} == own
    assert a.binary(Nvrtc("sm_86")) == own["sm_80"]
    assert b".target sm_90" in a.binary(Nvrtc("sm_120"))
    with pytest.raises(gpucore.FeatureNotSupported, match=r"sm_80\+"):
        b.binary(Nvrtc("sm_75"))


def test_a_log_of_the_kernels_used_builds_for_another_target(folder, monkeypatch):
    from gpucore_cuda.toolchain import Nvrtc

    monkeypatch.setenv("GPUCORE_KERNEL_LOG", str(folder / "used.jsonl"))
    compiles(a := Kernel.from_file(folder / "a.cu", constants={"N": 77}))
    assert compile_command(folder / "used.jsonl", "--arch", "sm_89", "-o", folder / "k.zip").exit_code == 0
    gpucore.load_bundle(folder / "k.zip")
    assert bundle.find(a.program.key(Nvrtc("sm_89")), Nvrtc("sm_89"))


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"], ids=["machine code", "PTX"])
def test_a_bundle_runs_with_no_compiler(cuda, folder, monkeypatch, arch):
    compile_command(folder / "a.cu", "--arch", arch, "-o", folder / "k.zip")
    gpucore.load_bundle(folder / "k.zip")
    monkeypatch.setattr(type(cuda.toolchain), "version", property(None))
    Kernel.from_file(folder / "a.cu", constants={"N": 2})(x := cuda.zeros(1, "int32"), threads=1)
    assert x.numpy() == 2


def test_bad_requests_to_compile_say_why_and_lose_nothing(folder):
    source = folder / "b.cu"
    assert "not a CUDA target" in compile_command(source, "--arch", "hopper").output
    assert "none of these" in compile_command(source, "--arch", "sm_75").output
    for kept in (source, folder / "a.cu"):  # as `-o *.cu` would have it
        assert "overwrite" in compile_command(source, "--arch", "sm_90", "-o", kept).output
    assert "cannot be written" in compile_command(source, "--arch", "sm_90", "-o", folder / "no" / "k.zip").output
    with pytest.raises(gpucore.FileFormat, match=r"b\.cu"):
        gpucore.load_bundle(source)


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and pipes")
def test_a_bundle_follows_a_link_and_takes_the_place_of_no_pipe(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    (folder / "link").symlink_to("k.zip")
    os.mkfifo(folder / "pipe")
    assert compile_command("~/b.cu", "--arch", "sm_90", "--output=~/link").exit_code == 0
    gpucore.load_bundle("~/k.zip")
    assert "not a regular file" in compile_command("~/b.cu", "--arch", "sm_90", "-o", folder / "pipe").output
    assert (folder / "pipe").is_fifo()


def test_numbers_on_the_command_line_mean_what_they_do_in_python(folder):
    [program] = ahead.programs_in(folder / "b.cu", {"A": "0.5", "B": "-3", "C": "1e-3", "D": "010", "T": "half"})
    constants = {"A": 0.5, "B": -3, "C": 0.001, "D": "010", "T": "half"}
    assert program == Kernel.from_file(folder / "b.cu", constants=constants).program


def test_only_a_first_run_on_a_terminal_says_that_it_compiles(tmp_path):
    def notices(terminal, cache):
        ours, theirs = pytest.importorskip("pty").openpty() if terminal else os.pipe()
        environment = os.environ | {"GPUCORE_CACHE_DIR": str(tmp_path / cache), "GPUCORE_BACKEND": "cpu"}
        subprocess.run([sys.executable, "-c", code], stderr=theirs, env=environment, check=True)
        os.write(theirs, b"the end\n")
        with os.fdopen(ours, "rb") as errors, os.fdopen(theirs, "wb"):
            return sum(b"Compiling kernels" in line for line in takewhile(lambda line: b"the end" not in line, errors))

    code = "import gpucore as g; x = g.pick().zeros((2, 64)); g.ops.norm(x, g.ops.Norm(x[0])); g.ops.softmax(x)"
    assert [notices(True, "a"), notices(True, "a"), notices(False, "b")] == [1, 0, 0]


FORMAT_1 = Path(__file__).with_name("bundle1")  # built with `--arch sm_90 -D BY=3`; format1.zip by gpucore 0.1.0


@pytest.mark.parametrize("name", ["scale", "native"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_bundle_still_serves_its_source(folder, name, version):
    gpucore.load_bundle(FORMAT_1 / f"format{version}.zip")
    kernel, toolchain = Kernel.from_file(FORMAT_1 / f"{name}.cu", constants={"BY": 3}), Counting("sm_90")
    binary = kernel.program.binary(toolchain)
    assert (binary[:4], toolchain.calls, kernel.program.symbol(name, binary, toolchain)) == (b"\x7fELF", 0, name)
    assert compiles(kernel.specialize(BY=4), target="sm_90") == 1


def test_a_bundle_of_format_1_runs(cuda, folder, monkeypatch):
    gpucore.load_bundle(FORMAT_1 / "format1.zip")
    if cuda.level < (9, 0):
        pytest.skip("it was built for sm_90")
    monkeypatch.setattr(type(cuda.toolchain), "compile", None)
    Kernel.from_file(FORMAT_1 / "scale.cu", constants={"BY": 3})(x := cuda.asarray([2.0], "float32"), grid=1, block=1)
    assert x.numpy() == 6


@pytest.mark.parametrize("checked", [False, True])
def test_what_gpucore_prints_for_cuda_compiles(checked):
    pytest.importorskip("cuda.bindings.nvrtc")
    from gpucore_cuda.toolchain import Nvrtc

    text = "#include <stdio.h>\n" + Path(__file__).with_name("sources").joinpath("language.cu").read_text()
    assert b"gpucore_structs" in Kernel(text, "structs").program.binary(Nvrtc("sm_90"), checked)
