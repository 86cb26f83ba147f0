"""The library as a guest in another's process, and the command that builds it."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import gpucore
from gpucore.capi import library
from support.c_programs import compile_c

HERE = Path(__file__).parent


def test_signals_locale_and_streams_stay_as_they_were(run, program, device, tmp_path):
    caches = dict.fromkeys(["GPUCORE_CACHE_DIR", "POCL_CACHE_DIR"] if device.backend != "cpu" else [], tmp_path)
    variables = {"DEVICE": device.id, "LC_ALL": "C.UTF-8", "GPUCORE_COLOUR": "gives a warning"}
    output = run(program("host"), "undisturbed", stdin="and unread", **variables, **caches)
    assert output == "written first, still in C's buffer, and unread"


def test_the_host_s_rounding_mode_changes_no_result_and_is_kept(run, program):
    assert run(program("host"), "arithmetic") == ""


def test_the_host_may_exit_with_work_in_flight(run, program, device):
    assert run(program("host"), "exiting", DEVICE=device.id) == "cleaned up\n"


@pytest.mark.parametrize("scenario", ["file_limit", "forking", "interrupted"])
def test_what_would_kill_or_hang_the_host_is_an_error(run, program, scenario):
    assert run(program("host"), scenario) == ""


def test_it_needs_no_variables(run, program):
    assert run(program("host"), "starting", inherit=False).startswith("0 0 ")


def test_another_python_s_variables_and_the_working_folder_mislead_neither_it_nor_its_probes(run, program, tmp_path):
    for module in ("numpy", "gpucore", "pickle", "sitecustomize"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('the wrong module')")
    output = run(program("host"), "starting", PYTHONHOME=tmp_path, PYTHONPATH=tmp_path, PYTHONVERBOSE=1)
    assert output == f"0 0 {len(gpucore.devices())} "


def test_it_can_be_opened_privately_and_closed(run, sdk, tmp_path):
    subprocess.run(["cc", HERE / "plugin_host.c", "-ldl", "-o", tmp_path / "host"], check=True)
    assert run(tmp_path / "host", sdk / "lib/libgpucore.so") == ""


def test_a_failure_to_start_is_an_error_of_each_call(run, tmp_path, monkeypatch):
    (modules := tmp_path / 'a "földer"').mkdir()
    (python := modules / "python").symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(sys, "path", [str(modules), str(modules), *sys.path])
    library.build(tmp_path)
    host = compile_c(HERE / "host.c", tmp_path, tmp_path / "host")

    (modules / "gpucore.py").write_text("raise SystemExit('it gave up')")
    assert re.match(r"123 123 0 \[GPU-E123\].*földer.*it gave up.*gpucore c-api", run(host, "starting"))
    python.unlink()
    assert re.match(r"123 123 0 \[GPU-E123\].*No such file", run(host, "starting"))


def test_a_process_that_runs_python_already_is_refused(run, sdk):
    code = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).gpucore_cancel(None))"
    assert run(sys.executable, "-c", code, sdk / "lib/libgpucore.so") == "123\n"


@pytest.mark.parametrize("compiler", [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]], ids=["C99", "C++"])
def test_the_header_is_strictly_standard(run, sdk, tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    (source := tmp_path / "main").write_text("#include <gpucore.h>\nint main(void) { return *gpucore_last_error(); }\n")
    assert (
        run(compile_c(source, sdk, tmp_path / "out", *compiler[1:], "-pedantic", "-Wextra", compiler=compiler[0])) == ""
    )


def test_the_header_has_the_code_of_every_error():
    declared = {name: int(code) for name, code in re.findall(r"GPUCORE_(\w+) = (\d+)", library.HEADER.read_text())}
    public = [getattr(gpucore, name) for name in gpucore.__all__]
    errors = [each for each in public if isinstance(each, type) and issubclass(each, gpucore.Error)]
    assert declared == {"OK": 0} | {error.name: error.code for error in errors}


def test_the_command_says_what_it_lacks(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(gpucore.FileFormat, match="cannot write"):
        library.build(tmp_path / "file")
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(gpucore.FeatureNotSupported, match="no no-such-cc"):
        library.build(tmp_path)
    monkeypatch.setitem(sysconfig.get_config_vars(), "LDVERSION", "3.0")
    with pytest.raises(gpucore.FeatureNotSupported, match="--enable-shared"):
        library.build(tmp_path)
