import inspect

import pytest
from medosjepa.cli.app import app

import medosjepa

COMMANDS = {each.callback.__name__: each.callback for each in app.registered_commands}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_flags_are_its_functions_parameters(name):
    flags = set(inspect.signature(COMMANDS[name]).parameters) - {"as_json", "devices"}
    flags = {"settings" if flag == "assignments" else flag for flag in flags}
    assert flags == set(inspect.signature(getattr(medosjepa, name)).parameters) - {"observer"}
