"""`gpucore doctor`. Whatever touches a driver runs in a child process, so that the report outlives it."""

import os
import platform
import re
import shlex
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import attrs
import click
import numpy as np

import gpucore
from gpucore import registry
from gpucore.cli.common import every_device_option, example, json_option, print_json
from gpucore.core import errors
from gpucore.registry import Backend, Verdict, installed
from gpucore.registry.isolation import ChildDied, ask_driver, call_in_child, probe_timeout
from gpucore.registry.plugins import describe, plugins

T = TypeVar("T")

_COMPILE_ALLOWANCE = 4  # times the deadline for listing devices
_FIXES: dict[type[errors.Error], str] = {
    errors.OutOfMemory: "stop the programs that hold the device's memory",
    errors.DeviceLost: "reboot, and if it comes back, update the driver",
}


@click.command(
    "doctor",
    short_help="Test every device, and give each failure its fix.",
    epilog=example("gpucore doctor --device cuda"),
)
@every_device_option
@click.option(
    "--env",
    "shell",
    type=click.Choice(["sh", "powershell", "cmd"], case_sensitive=False),
    is_flag=False,
    flag_value="powershell" if os.name == "nt" else "sh",
    help="Print only the settings for the best toolkit, for this shell.",
)
@json_option
def command(device: str | None, shell: str | None, as_json: bool) -> None:
    """Run a kernel on every device, and give each failure its cause and its fix."""
    backends = [plugin.backend for plugin in plugins() if plugin.backend]
    if shell:
        _print_settings(backends, shell, as_json)
        return

    verdicts = registry.explain(device)
    checks = [_try(verdict) if verdict.usable else verdict for verdict in verdicts]
    wanted = {verdict.backend for verdict in verdicts if not verdict.left_out}
    facts = {backend.name: _facts(backend) for backend in backends if backend.name in wanted}
    system = {"gpucore": gpucore.__version__, "Python": platform.python_version(), "system": platform.platform()}
    damage = installed.damage()
    if as_json:
        picked = verdicts.picked and verdicts.picked.id
        devices, damaged = [check.as_dict() for check in checks], [each._asdict() for each in damage]
        print_json({**system, "picked": picked, "backends": facts, "devices": devices, "damaged_packages": damaged})
    else:
        click.echo(", ".join(map(" ".join, system.items())))
        for name in dict.fromkeys(check.backend for check in checks):
            _print_backend(name, facts.get(name, {}), [check for check in checks if check.backend == name])
        _print_damage(damage)
        click.echo(f"\n{verdicts.picked.id if verdicts.picked else 'No device'} is picked.")

    if failed := [check.id for check in checks if _failed(check)]:
        raise errors.ValidationFailed(f"{', '.join(failed)} should work but cannot be used")
    if not verdicts.picked:
        raise errors.DeviceNotFound("no device is usable", verdicts)


def _print_backend(name: str, facts: dict[str, str], checks: list[Verdict]) -> None:
    click.secho(f"\n{name}", bold=True)
    for label, fact in facts.items():
        click.echo(f"  {label}: {fact}")
    for check in checks:
        subject = f"{check.id} ({check.info.name})" if check.info else check.id
        word, colour = ("ok", "green") if check.usable else ("FAILED", "red") if _failed(check) else ("unused", None)
        click.echo(f"  {click.style(word, colour)} {subject}: {check.reason or 'a kernel gave the right result'}")
        if check.fix:
            click.echo(f"    fix: {check.fix}")


def _print_damage(damage: list[installed.Damage]) -> None:
    if damage:
        click.secho("\ninstalled packages", bold=True)
    for path, problem, fix in damage:
        click.echo(f"  {click.style('damaged', 'yellow')} {click.format_filename(path)}: {problem}\n    fix: {fix}")


def _failed(check: Verdict) -> bool:
    return check.faulty or check.broken


def _ask(backend: Backend, question: Callable[[], T]) -> T:
    answer: T = ask_driver(backend.name, question) if backend.isolated else question()
    return answer


def _facts(backend: Backend) -> dict[str, str]:
    try:
        return _ask(backend, backend.diagnose)
    except Exception as error:
        return {"details": f"not available: {describe(error)}"}


def _try(verdict: Verdict) -> Verdict:
    reinstall = "update or reinstall the device's driver"
    try:
        reason, fix = call_in_child(partial(_run_kernel, verdict.id), _COMPILE_ALLOWANCE * probe_timeout())
    except ChildDied as death:
        reason, fix = f"{death} while running a kernel", ""
    except errors.Error as error:
        reason, fix = error.message, ""
    fix = f"{fix or reinstall}; to leave it out, set GPUCORE_BACKEND=-{verdict.id}"
    return attrs.evolve(verdict, reason=reason, fix=fix, faulty=True) if reason else verdict


def _run_kernel(name: str) -> tuple[str, str]:
    """What went wrong and its fix, or nothing."""
    try:
        device = gpucore.pick(name)
        device.health().check()
        values = np.arange(1001, dtype=np.float32)
        x = device.asarray(values)
        if gpucore.ops.add.explain(x, x).chosen and not np.array_equal(gpucore.ops.add(x, x).numpy(), 2 * values):
            raise errors.ValidationFailed("adding two vectors gave a wrong result")
    except errors.DeviceNotFound:
        verdict = next(verdict for verdict in registry.explain(name) if verdict.id == name or not verdict.info)
        return verdict.reason, verdict.fix
    except errors.Error as error:
        return str(error), _FIXES.get(type(error), "")
    return "", ""


def _print_settings(backends: list[Backend], shell: str, as_json: bool) -> None:
    settings: dict[str, Any] = {}
    for backend in backends:
        if type(backend).settings is not Backend.settings:  # spares the others a child process
            settings |= _ask(backend, backend.settings)
    if not settings:
        raise errors.DeviceNotFound("no toolkit here fits the driver and a card; gpucore doctor says what to install")
    if as_json:
        print_json(settings)
    else:
        click.echo("\n".join(assignment(shell, name, value) for name, value in settings.items()))


def assignment(shell: str, name: str, value: str | list[str]) -> str:
    """The line that sets a variable, or that puts a list of folders at its front."""
    prepend = isinstance(value, list)
    text = value if isinstance(value, str) else {"sh": ":", "cmd": ";"}.get(shell, os.pathsep).join(value)
    if shell == "sh":
        return f"export {name}={shlex.quote(text)}" + prepend * f'"${{{name}:+:${name}}}"'
    if shell == "powershell":
        quoted = re.sub("['‘’‚‛]", r"\g<0>\g<0>", text)  # it takes curly quotes for straight ones
        return f"$env:{name} = '{quoted}{prepend * os.pathsep}'" + prepend * f" + $env:{name}"
    return f'set "{name}={text.replace("%", "%%")}' + prepend * f";%{name}%" + '"'
