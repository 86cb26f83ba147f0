import json

from click.testing import CliRunner

from gpucore.cli import main
from gpucore_mock import simulate


def test_it_lists_the_usable_devices_and_the_reasons_of_the_rest():
    with simulate({"name": "[red]Big[/red]", "memory": "80GiB"}, {"name": "Small"}):
        arguments = ["devices", "--device", "mock", "--min-memory", "2GiB"]
        text = CliRunner().invoke(main, arguments).output
        verdicts = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).output)
    assert "mock:0  [red]Big[/red]  discrete  1.0    80 GiB" in text
    assert "mock:0 is picked." in text
    assert "mock:1 (Small): has 1 GiB of memory, below 2 GiB" in text
    assert [(verdict["id"], verdict["usable"]) for verdict in verdicts[:2]] == [("mock:0", True), ("mock:1", False)]


def test_an_error_is_printed_and_is_the_exit_code():
    result = CliRunner().invoke(main, ["devices", "--device", "cdua"])
    assert result.exit_code == 111
    assert result.stderr.startswith("[GPU-E111] DEVICE_NOT_FOUND: 'cdua': there is no backend")
