"""Each command's help has a whole summary, and an example that the command accepts."""

import shlex

import click
import pytest
from click.testing import CliRunner

from gpucore.cli import COMMANDS, main


def help_of(*command):
    return CliRunner().invoke(main, [*command, "--help"], terminal_width=78).output


@pytest.mark.parametrize("name", COMMANDS)
def test_the_summary_is_a_whole_sentence_on_one_line(name):
    (line,) = [line for line in help_of().partition("Commands:")[2].splitlines() if line.split()[:1] == [name]]
    assert line.endswith(".") and not line.endswith("...")


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_use_only_what_the_command_takes(name):
    examples = [shlex.split(line) for line in help_of(name).partition("Example:\n")[2].splitlines()]
    assert examples
    command = main.get_command(None, name)
    context = click.Context(command)
    for words in examples:
        assert words[:2] == ["gpucore", name]
        _, left_over, _ = command.make_parser(context).parse_args(words[2:])
        assert not left_over
