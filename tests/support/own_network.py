"""Running a test in a network of its own, from which nothing can be reached."""

import functools
import os
import subprocess
import sys

import pytest

from tests.support.programs import REPOSITORY, program, unavailable

_INSIDE = "TEST_HAS_OWN_NETWORK"


def require_namespaces(*command):
    """`command` makes the namespaces that the test needs, and tries what it will do in them."""
    trial = subprocess.run(command, capture_output=True, text=True)
    if trial.returncode:
        unavailable(f"this user may not set up a network namespace: {trial.stderr.strip()}")


def as_root(test):
    """For containers of several users, which a user namespace with one user cannot hold."""

    @functools.wraps(test)
    def run(**fixtures):
        if os.geteuid():
            unavailable("only root can run containers as several users")
        return test(**fixtures)

    return run


def in_own_network(test):
    """Runs the test again in new network and mount namespaces, with only a loopback device.

    Its fixtures are also set up outside, so keep them cheap.
    """

    @functools.wraps(test)
    def run(**fixtures):
        if _INSIDE in os.environ:
            subprocess.run([program("ip"), "link", "set", "lo", "up"], check=True)
            return test(**fixtures)
        unshare = [program("unshare"), "--net", "--mount", *(["-r"] if os.getuid() else [])]
        require_namespaces(*unshare, program("ip"), "link", "set", "lo", "up")
        # pytest-xdist adds "@" and the test's group.
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0].partition("@")[0]
        options = [
            "-qrs",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            f"--basetemp={fixtures['tmp_path'] / 'inside'}",
        ]
        inner = subprocess.run(
            [*unshare, sys.executable, "-m", "pytest", *options, name],
            cwd=REPOSITORY,
            env={**os.environ, _INSIDE: "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if "1 skipped" in inner.stdout:
            pytest.skip(inner.stdout)
        assert inner.returncode == 0, inner.stdout

    return pytest.mark.timeout(600)(pytest.mark.engine(run))
