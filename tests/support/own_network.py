"""Running a test in a network of its own, from which nothing can be reached."""

import functools
import os
import subprocess
import sys

import pytest

from tests.support.programs import REPOSITORY, program

_INSIDE = "TEST_HAS_OWN_NETWORK"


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
        if subprocess.run([*unshare, "true"], capture_output=True).returncode:
            give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            give_up("this user may not make a network namespace")
        # pytest-xdist adds "@" and the test's group.
        name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0].partition("@")[0]
        options = [
            "-q",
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
