"""Installed plugins, sound and broken, in real processes."""

import pytest

from support.machines import Machine

PLUGIN = """
from gpucore.plugin import Backend, DeviceInfo, hookimpl
from gpucore_cpu.device import CpuDevice

class Acme(Backend):
    name, priority, api_version = "acme", 50, 1

    def probe(self):
        return [DeviceInfo(backend=self.name, name="Acme", kind="discrete", memory=1 << 30, features={"host_view"})]

    def open(self, info):
        return CpuDevice(info)

@hookimpl
def gpucore_backend():
    return Acme()
"""

BROKEN = {
    "raises": ("raise OSError('libacme.so is missing')", "failed on import: OSError: libacme.so is missing"),
    "exits": ("import sys; sys.exit(3)", "failed on import: SystemExit: 3"),
    "newer": (PLUGIN.replace("50, 1", "50, 2"), "targets interface version 2, and this gpucore has version 1"),
    "repeats": (PLUGIN.replace('"acme"', '"cpu"'), "another plugin already has the backend name 'cpu'"),
    "mistyped": (PLUGIN.replace("gpucore_backend", "gpucore_backends"), "unknown hook 'gpucore_backends'"),
    "unmarked": (PLUGIN.replace("@hookimpl", ""), "implements no hook"),
    "classy": (PLUGIN.replace("return Acme()", "return Acme"), "not an instance of Backend"),
    "shouting": (PLUGIN.replace('"acme"', '"AC:ME"'), "is no backend name"),
}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_broken_plugin_alone_is_lost_and_asking_for_it_raises_its_cause(machine):
    for name, (source, _) in BROKEN.items():
        machine.install_plugin(name, source, package=f"a_{name}")
    machine.install_plugin("acme", PLUGIN)
    done = machine.python(f"""
        import pytest
        assert [info.id for info in gpucore.devices()] == ["acme:0", "cpu:0"]
        assert gpucore.pick().backend == "acme"
        assert gpucore.pick("cpu").name != "Acme"
        for name, cause in { {name: cause for name, (_, cause) in BROKEN.items()} }.items():
            assert not gpucore.is_available(name)
            with pytest.raises(gpucore.PluginError) as caught:
                gpucore.pick(name)
            assert cause in str(caught.value) and f"pip uninstall a_{{name}}" in str(caught.value), caught.value
    """)
    assert done.stderr == ""


def test_a_second_entry_point_of_the_same_name_is_reported(machine):
    machine.install_plugin("cpu", PLUGIN.replace('"acme"', '"cpu"'), package="a_rival")
    verdicts = machine.verdicts()
    assert verdicts["cpu:0"]["info"]["name"] != "Acme"
    assert "pip uninstall a_rival" in verdicts["cpu"]["fix"]


def test_an_isolated_plugin_is_probed_in_a_child(machine):
    source = PLUGIN.replace("50, 1", "50, 1\n    isolated = True").replace('name="Acme"', "name=str(os.getpid())")
    machine.install_plugin("acme", f"import os\n{source}")
    machine.python("import os; assert int(gpucore.pick().name) != os.getpid()")


def test_a_failing_ops_hook_warns_and_the_other_ops_still_run(machine):
    hook = "from gpucore.plugin import hookimpl\n@hookimpl\ndef gpucore_register_ops(ops):\n    raise KeyError('oops')"
    machine.install_plugin("tuned", hook)
    done = machine.python("""
        x = gpucore.pick().asarray([1.0])
        print(gpucore.ops.multiply(gpucore.ops.add(x, x), x).numpy())
    """)
    assert done.stdout.strip() == "[2.]"
    assert done.stderr.count("plugin 'tuned' failed in gpucore_register_ops: KeyError: 'oops'") == 1


def test_importing_loads_no_backend_and_naming_the_cpu_starts_no_process(tmp_path):
    machine = Machine(tmp_path, opencl=True)
    machine.install_nvidia_driver()
    program = """
        import sys
        assert not {"pluggy", "gpucore_cpu", "numba", "cupy", "pyopencl"} & set(sys.modules)
        events = set()
        sys.addaudithook(lambda event, _: events.add(event))
        assert [info.id for info in gpucore.devices()] == [gpucore.pick().info.id] == ["cpu:0"]
        assert not events & {"subprocess.Popen", "os.fork", "os.posix_spawn"}
    """
    machine.python(program, GPUCORE_BACKEND="cpu")
