"""What a first-time user meets: the greeting, the commands, the errors and Ctrl-C."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from baton.launch import preflight
from baton.launch.process import is_alive
from baton.launch.vllm_adapter.preload import import_vllm
from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.exits import PARENT_VARIABLE
from tests.support.cluster import HOST, baton, component, free_port, wait_for

pytestmark = pytest.mark.engine


def test_the_greeting_has_a_curl_line_that_works(cluster):
    line = next(line for line in cluster.launcher.log.read_text().splitlines() if "curl" in line)
    reply = subprocess.run(line + " -sS --noproxy '*'", shell=True, capture_output=True, check=True)
    assert json.loads(reply.stdout)["choices"][0]["message"]["content"]


def test_the_openai_sdk_streams_an_answer_from_two_workers(cluster):
    from openai import OpenAI

    response = OpenAI(base_url=f"{cluster.url}/v1", api_key="none").chat.completions
    raw = response.with_raw_response.create(
        model=cluster.model,
        messages=[{"role": "user", "content": "Hello"}],
        max_tokens=12,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True, "chat_template_kwargs": {"thinking": False}},
        extra_headers={"x-baton-route": "disaggregated"},
    )
    *chunks, last = raw.parse()
    assert raw.headers["x-baton-prefill"] != raw.headers["x-baton-decode"]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert last.usage.completion_tokens == 12


def test_verify_passes_on_every_path(cluster):
    run = baton("verify", f"--url={cluster.url}", "--json", "--concurrency=4")
    result = json.loads(run.stdout)
    assert (run.returncode, result["ok"], result["tolerance"]) == (0, True, 1e-4), run.stdout
    assert {check["path"] for check in result["checks"]} == {"disaggregated", "cached", "next turn"}


def test_status_and_doctor_print_one_object(cluster):
    workers = json.loads(baton("status", f"--url={cluster.url}", "--json").stdout)["workers"]
    assert sorted(worker["role"] for worker in workers) == ["decode", "prefill"]
    assert json.loads(baton("doctor", "--json").stdout)["ok"]


def test_the_modules_that_are_loaded_before_a_fork_exist():
    import_vllm()  # a launcher hides the error, and only starts more slowly
    assert "vllm.v1.engine.core" in sys.modules


def assert_one_line(run, words):
    assert run.returncode != 0
    (line,) = run.stderr.splitlines()
    assert words in line


def test_a_port_in_use_gets_one_line():
    with socket.create_server((HOST, free_port())) as taken:
        port = taken.getsockname()[1]
        assert_one_line(baton("up", f"--port={port}"), f"port {port}: address already in use")


def test_a_missing_model_gets_one_line(tmp_path):
    run = baton("up", f"--port={free_port()}", f"--model={tmp_path}/none")
    assert_one_line(run, "does not exist")


def test_a_missing_library_gets_one_line(tmp_path, monkeypatch):
    (tmp_path / "mooncake.py").write_text("raise ImportError('libibverbs.so.1: no such file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert_one_line(baton("up", f"--port={free_port()}"), "missing library (libibverbs.so.1")


def test_too_little_memory_gets_one_line():
    assert_one_line(baton("up", f"--port={free_port()}", "--decode=100000"), "too little memory")


def test_a_cluster_that_is_not_there_gets_one_line():
    assert_one_line(baton("status", f"--url=http://{HOST}:{free_port()}"), HOST)


def test_a_model_that_needs_a_gpu_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "has_gpu", lambda: False)
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k3"}')
    with pytest.raises(UserError, match="needs a GPU"):
        preflight.check_device(Config(), tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_a_launcher_that_is_stopped_while_it_starts(tmp_path, number):
    with component(tmp_path, "up", "up", f"--port={free_port()}", f"--log-dir={tmp_path}") as up:
        launcher = psutil.Process(up.process.pid)
        wait_for((tmp_path / "gateway.log").exists, 60, "the last child")
        wait_for(lambda: len(launcher.children()) >= 4)
        started = launcher.children(recursive=True)
        launcher.send_signal(number)
        wait_for(lambda: not any(map(is_alive, started)), what="every process to end")


def test_a_child_whose_parent_has_already_ended_does_not_start():
    ended = baton("--help", env=os.environ | {PARENT_VARIABLE: str(os.getppid())})
    assert (ended.returncode, ended.stdout) == (1, "") and "has ended" in ended.stderr
