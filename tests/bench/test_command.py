import json
import os
import signal
import sys
import threading

import pytest
import typer
from aiohttp import web
from typer.testing import CliRunner

from baton.commands.bench import register
from cluster_api.errors import UserError
from tests.support.cluster import baton, free_port, wait_for

SMALL = "--scale=0.01", "--sessions=2", "--turns=3", "--time-scale=0"


def bench(url, *arguments):
    register(app := typer.Typer())
    given = [f"--url={url}", *SMALL, *map(str, arguments)]
    return CliRunner().invoke(app, given, catch_exceptions=False, env={"COLUMNS": "200"})


def test_json_is_one_object_and_the_folder_holds_turns_and_plots(server, tmp_path):
    run = bench(f"{server.url}/v1/", "--json", "--out", tmp_path / "new")
    result = json.loads(run.stdout)
    assert (run.exit_code, result["ok"], result["num_turns"]) == (0, True, 6)
    assert result["model"] == server.requests[0]["model"] == "stand-in"
    assert json.loads((tmp_path / "new/summary.json").read_text()) == result
    assert len((tmp_path / "new/turns.jsonl").read_text().splitlines()) == 6
    assert (tmp_path / "new/plots.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_turn_fails_the_command_and_its_error_stays_text(server):
    server.faults = [web.Response(status=500, text="[bold]lost[/red]\x1b[2J")]
    run = bench(server.url)
    assert run.exit_code == 1
    assert "1 failed" in run.stdout and "HTTP 500: [bold]lost[/red] [2J" in run.stdout


def test_a_second_run_is_cold_unless_it_is_given_the_same_seed(server):
    for seed in ([], [], ["--seed=7"], ["--seed=7"]):
        bench(server.url, "--sessions=1", "--turns=1", *seed)
    first, second, third, fourth = (request["prompt"] for request in server.requests)
    assert first != second and third == fourth


def test_headers_and_body_fields_reach_the_server(server):
    body = '--extra-body={"ignore_eos": null, "priority": 2}'
    bench(server.url, "--api-key=secret", "--header=X-Baton-Route: local", body)
    assert server.headers[0]["authorization"] == "Bearer secret"
    assert server.headers[0]["x-baton-route"] == "local"
    assert server.requests[0]["priority"] == 2 and "ignore_eos" not in server.requests[0]


def test_turns_beyond_the_context_are_left_out_and_counted(server):
    server.context = 340
    result = json.loads(bench(server.url, "--json").stdout)
    assert (result["num_turns"], result["num_turns_left_out"]) == (4, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="sends a signal")
def test_ctrl_c_reports_the_turns_that_had_ended(server):
    def interrupt():
        wait_for(lambda: len(server.requests) == 2)
        os.kill(os.getpid(), signal.SIGINT)

    server.faults = [None, web.Response(status=429, headers={"retry-after": "60"})]
    threading.Thread(target=interrupt).start()
    run = bench(server.url, "--sessions=1", "--json")
    result = json.loads(run.stdout)
    assert (run.exit_code, result["interrupted"], result["num_turns"]) == (1, True, 1)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--scale=0", "--scale must be"),
        ("--time-scale=nan", "--time-scale must be"),
        ("--concurrency=-1", "--concurrency must be"),
        ("--scale=1", "no turn fits the model's 4,096 tokens"),
        ("--header=no colon", "NAME:VALUE"),
        ("--header=a: b\r\nc: d", "NAME:VALUE"),
        ("--extra-body=[]", "a JSON object"),
        ("--extra-body={", "not JSON"),
        ("--trace=missing.jsonl", "cannot read missing.jsonl"),
        (f"--out={__file__}", "cannot write in"),
        ("--url=http://127.0.0.1:99999", "no answer from"),
    ],
)
def test_bad_input_is_refused_before_any_turn_is_sent(server, argument, message):
    with pytest.raises(UserError, match=message):
        bench(server.url, argument)
    assert not server.requests


def test_the_time_limit_ends_a_run_that_hangs(server):
    server.delay_seconds = 60
    with pytest.raises(UserError, match="no turn ended in time"):
        bench(server.url, "--max-seconds=0.05")


def test_no_server_is_one_line_without_the_password():
    port = free_port()
    with pytest.raises(UserError, match=f"^no answer from http://127.0.0.1:{port}: "):
        bench(f"me:secret@127.0.0.1:{port}")


def test_a_real_cluster_computes_no_history_twice(cluster):
    small = "--scale=0.02", "--sessions=1", "--turns=5", "--time-scale=0.1"
    run = baton("bench", f"--url={cluster.url}", *small, "--json")
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert result["num_turns"] == 5 and result["reuse"]["has_real_answers"]
    assert result["reuse"]["computed_over_ideal"] == pytest.approx(1, abs=0.05)
    assert result["reuse"]["exact_prediction_share"] == 1
    assert result["moved_bytes"] is not None
