import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from baton.cli import build_app
from cluster_api.config.load import load_config
from tests.support.certificates import write_certificate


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


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(503)
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": self.headers["authorization"]}}).encode())

    do_POST = do_GET


@pytest.fixture(scope="module")
def private_gateway(tmp_path_factory):
    """The variables for a server under its own authority, which answers with the key it got."""
    files = write_certificate(tmp_path_factory.mktemp("tls"))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(files["cert_file"], files["key_file"])
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield {
            "BATON_URL": f"https://localhost:{server.server_port}",
            "BATON_CA_FILE": files["cert_file"],
            "BATON_SERVER_NAME": "127.0.0.1",
            "BATON_API_KEY": "tenant",
            "BATON_ADMIN_KEY": "admin",
        }
        server.shutdown()


@pytest.mark.parametrize(
    ("command", "key"),
    [
        *((each, "tenant") for each in ("status", "demo", "verify")),
        *((each, "admin") for each in ("drain w", "purge", "rollout", "doctor --fabric")),
        ("status --watch", "admin"),
    ],
)
def test_a_command_trusts_a_private_authority_and_repeats_a_refusal(private_gateway, command, key):
    error = CliRunner().invoke(build_app(), command, env=private_gateway).exception
    assert str(error).endswith(f"answered 503: Bearer {key}")


def test_the_commands_variables_are_not_taken_for_settings(private_gateway):
    assert load_config(environment=private_gateway) == load_config(environment={})
