import pytest
from typer.testing import CliRunner

from baton.cli import build_app


def test_the_version_is_printed():
    assert CliRunner().invoke(build_app(), ["--version"]).output.startswith("baton 0.")


def test_every_command_is_in_a_group_of_the_help():
    commands = build_app().registered_commands
    assert all(isinstance(command.rich_help_panel, str) for command in commands)


@pytest.mark.engine
def test_an_engine_leaves_the_frontends_flags_to_the_gateway_and_refuses_others():
    from engine_host.vllm_adapter.config import _without_frontend_flags

    flags = ["--tool-call-parser", "hermes", "--enable-auto-tool-choice", "--typo", "--port=1"]
    assert sorted(_without_frontend_flags(flags)) == ["--port=1", "--typo"]
