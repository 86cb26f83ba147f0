"""Gives the suite its options and its devices. Pytest loads this in every project, so it acts only when called for."""

import faulthandler
import os
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator

import pytest

import gpucore
from gpucore.core.queues import drain


def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    if any(argument.startswith("gpucore.testing") for argument in args):
        group = parser.getgroup("gpucore")
        group.addoption("--backend", metavar="NAME", help="the backend or device to test (default: every usable one)")
        group.addoption("--hang-timeout", type=float, default=120, metavar="SECONDS", help="the most for one test")
        early_config.pluginmanager.register(Suite())


class Suite:
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.terminal = os.dup(2)  # while a test runs, descriptor 2 is captured
        self.calls: Counter[str] = Counter()
        self.workloads: defaultdict[str, list[str]] = defaultdict(list)  # each device's lines in the summary
        choice = session.config.getoption("--backend")
        try:
            gpucore.pick(choice)
        except gpucore.Error as error:
            raise pytest.UsageError(str(error)) from None
        self.devices = [info.id for info in gpucore.devices(choice)]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "device" in metafunc.fixturenames:
            metafunc.parametrize("device", self.devices, indirect=True)

    @pytest.fixture
    def device(self, request: pytest.FixtureRequest) -> Iterator[gpucore.Device]:
        # Nothing can interrupt a hung driver call, so the run ends there, with every thread's stack.
        faulthandler.dump_traceback_later(request.config.getoption("--hang-timeout"), exit=True, file=self.terminal)
        device = gpucore.pick(request.param)
        yield device
        device.set_budget(None)
        drain(device)
        faulthandler.cancel_dump_traceback_later()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self.calls.update(str(status) for name, status in report.user_properties if name == "op call")
            for name, value in report.user_properties:
                if name == "workload":
                    device, _, line = str(value).partition(" ")
                    self.workloads[device].append(line)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # so that this comes after pytest's list of failures and skips
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        yield
        if self.calls:
            terminalreporter.write_line("op calls: " + ", ".join(f"{n} {status}" for status, n in self.calls.items()))
        for device, lines in self.workloads.items():
            terminalreporter.write_sep("=", f"workloads on {device}")
            terminalreporter.write_line("\n".join(lines))
