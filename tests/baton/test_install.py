"""Baton as a package: installed into a new environment, and run away from the checkout.

The new environment borrows this one's dependencies, so nothing is downloaded.
"""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from kv_transfer.mooncake.native import PRIVATE_LIBRARIES
from tests.support.cluster import HOST, START_SECONDS, free_port, wait_for
from tests.support.programs import REPOSITORY, program

pytestmark = pytest.mark.engine
ORIGINS = ("wheel", "git")
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, folder):
    result = subprocess.run(command, cwd=folder, env=OUTSIDE, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def uv(*arguments, folder):
    path = shutil.which("uv", path=REPOSITORY / ".tools" / "uv" / "bin") or program("uv")
    alone = "--offline", "--no-build-isolation", f"--cache-dir={folder / 'cache'}"
    run(path, *arguments, *alone, f"--python={folder / 'env/bin/python'}", folder=folder)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files that git tracks, as they are now."""
    folder = tmp_path_factory.mktemp("source")
    for name in run(program("git"), "ls-files", folder=REPOSITORY).splitlines():
        if os.path.lexists(REPOSITORY / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-nm", "Test"]):
        run("git", *step, folder=folder)
    return folder


def make_environment(folder):
    run(sys.executable, "-m", "venv", "--without-pip", "env", folder=folder)
    (packages,) = folder.glob("env/lib/python*/site-packages")
    # A path named here is searched, but its own .pth files, which lead to the checkout, are not.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "env" / "lib" / PRIVATE_LIBRARIES.name).symlink_to(PRIVATE_LIBRARIES)
    probe = "import importlib.util as u; print(u.find_spec('baton'))"
    assert run("env/bin/python", "-c", probe, folder=folder).strip() == "None"
    return packages


def install(origin, source, folder):
    packages = make_environment(folder)
    if origin == "wheel":
        uv("build", source, "--out-dir=dist", folder=folder)
        (target,) = folder.glob("dist/*.whl")
    else:
        target = f"baton-serve @ git+{source.as_uri()}"
    uv("pip", "install", "--no-deps", target, folder=folder)
    return packages


@pytest.fixture(scope="module")
def copies(source, tmp_path_factory):
    """Each origin's `baton up`. They start side by side, since a start uses only one core."""
    copies = {}
    with ExitStack() as running:
        for origin in ORIGINS:
            folder, port = tmp_path_factory.mktemp(origin), free_port()
            packages, log = install(origin, source, folder), folder / "up.log"
            command = ["env/bin/baton", "up", "--prefill=0", f"--port={port}", "--log-dir=logs"]
            with log.open("w") as out:
                up = subprocess.Popen(command, cwd=folder, env=OUTSIDE, stdout=out, stderr=out)
            running.callback(up.wait, 30)
            running.callback(up.send_signal, signal.SIGINT)
            copies[origin] = packages, up, port, log
        yield copies


@pytest.mark.parametrize("origin", ORIGINS)
def test_an_installed_copy_is_whole_and_serves(origin, source, copies):
    packages, up, port, log = copies[origin]
    project = tomllib.loads((source / "pyproject.toml").read_text())
    roots = project["tool"]["importlinter"]["root_packages"]
    tracked = run("git", "ls-files", *roots, folder=source).splitlines()
    assert [name for name in tracked if not Path(packages, name).exists()] == []

    wait_for(lambda: up.poll() is not None or "Ctrl-C" in log.read_text(), START_SECONDS)
    assert up.poll() is None, log.read_text()
    body = {"model": "k3-mini", "messages": [{"role": "user", "content": "Hello"}]}
    body |= {"max_tokens": 4, "ignore_eos": True}
    url = f"http://{HOST}:{port}/v1/chat/completions"
    answer = httpx.post(url, json=body, timeout=120, trust_env=False)
    assert answer.json()["usage"]["completion_tokens"] == 4
    up.send_signal(signal.SIGINT)
    assert up.wait(30) == 0
