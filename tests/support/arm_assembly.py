"""The Arm instructions that the CPU backend would run, made on any machine."""

import contextlib
import re
from unittest import mock

import llvmlite.binding as llvm

from gpucore_cpu.kernels import launcher
from gpucore_cpu.native import bridge, compiler, machine, tasks, use_form
from gpucore_cpu.native.forms import FORMS


@contextlib.contextmanager
def compiling_for(name):
    """Tasks and kernels compile for this form, and do not run. Gives a list that gains the assembly of each."""
    (form,) = (each for each in FORMS if each.name == name)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with mock.patch.object(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu"):
        target = machine.target_machine(form)
    listings, compiled = [], set()

    def emit_assembly(module):
        module.triple, module.data_layout = target.triple, str(target.target_data)
        listings.append(target.emit_assembly(module))

    def entry_point(function, arguments, form):
        if (function, arguments) not in compiled:
            compiled.add((function, arguments))
            compiler._compile(function, arguments, form)
        return 0

    target.emit_object = emit_assembly
    patches = [
        (bridge._optimiser(), "_tm", target),
        (machine, "target_machine", lambda form: target),
        (machine, "cached", lambda build, *inputs: build()),
        (machine, "load", lambda code, form: mock.Mock(get_function_address=lambda name: 0)),
        (tasks, "entry_point", entry_point),
        (tasks, "run", mock.Mock()),
        (launcher, "run", mock.Mock()),
    ]
    with use_form(form), contextlib.ExitStack() as undo:
        for patch in patches:
            undo.enter_context(mock.patch.object(*patch))
        yield listings


def loops(listing):
    """The instructions of each loop that has no other label or branch in it."""
    for label, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", listing, re.MULTILINE):
        instructions = [" ".join(line.split()) for line in body.splitlines() if not line.startswith("\t.")]
        branch = next((index for index, line in enumerate(instructions) if ".LBB" in line), None)
        if branch is not None and instructions[branch].endswith(label):
            yield instructions[: branch + 1]
