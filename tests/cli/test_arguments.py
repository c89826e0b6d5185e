"""One declaration gives both a public function's signature and its command line."""

import inspect
from unittest.mock import patch

import pytest
from typer.main import get_command

import ovdu
from ovdu.cli.app import app


@pytest.mark.parametrize("name", get_command(app).commands)
def test_every_argument_of_every_command_has_help(cli, name):
    assert all(each.help for each in get_command(app).commands[name].params)
    assert cli(name, "--help").exit_code == 0


def test_a_public_function_shows_its_arguments_and_names_a_wrong_one():
    parameters = inspect.signature(ovdu.check).parameters
    assert (next(iter(parameters)), parameters["max_missed"].default) == ("model", 5)
    with pytest.raises(ovdu.OvduError, match="Did you mean 'max_lost'"):
        ovdu.check("model", max_losst=1)
    with pytest.raises(ovdu.OvduError, match="Invalid value 0 for 'max_tokens'"):
        ovdu.ask("model", "picture", question="What?", max_tokens=0)


def test_only_what_was_typed_reaches_the_function(cli):
    typed = "audit RUN --domain a=x --domain b=y --forget a,b --forget c --no-pictures --column class=kind"
    with patch("ovdu.audit_model", side_effect=ovdu.OvduError("Stopped.")) as audit:
        assert cli(*typed.split()).exit_code == 2
    assert audit.call_args.kwargs == {
        "model": "RUN",
        "data": {"a": "x", "b": "y"},
        "forget": ["a", "b", "c"],
        "page_pictures": False,
        "columns": {"class": "kind"},
    }
