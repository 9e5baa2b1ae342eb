"""Starting engines and gateways from a process that has imported vLLM, which saves 10 s each.

The tests of installs, containers, Ray, partitions and an operator's terminal start theirs afresh.
"""

import multiprocessing
import os
import subprocess

from baton.launch.forking import become_command
from baton.launch.process import ChildProcess
from k3_cpu.plugin import has_gpu

FORKS = multiprocessing.get_context("spawn" if has_gpu() else "forkserver")
FORKS.set_forkserver_preload(["tests.support.preloaded"])


def use_environment(variables):
    """A fork has the variables of the test that started its server."""
    os.environ.clear()
    os.environ.update(variables)


class QuickChild(ChildProcess):
    def _create(self):
        is_slow = self.arguments[0] in ("up", "prefill", "decode", "gateway")
        if has_gpu() or not is_slow or any(each.startswith("--ray") for each in self.arguments):
            return super()._create()
        own = {name: str(value) for name, value in self.environment.items()}
        return _Forked(self.arguments, {**os.environ, **own}, self.log)


class _Forked:
    """Like a `subprocess.Popen`."""

    def __init__(self, arguments, environment, log):
        log.touch()
        self._process = FORKS.Process(target=_run, args=(arguments, environment, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("baton", timeout)
        return self.returncode


def _run(arguments, environment, log):
    use_environment(environment)
    become_command(arguments, {}, log)
