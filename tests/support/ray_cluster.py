"""Ray nodes on loopback."""

import os
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without this, Ray swaps 127.0.0.1 for the machine's outside address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
}


class RayCluster:
    """Use it in a `with` block, `in_own_network`: it changes its process's environment for good.

    The first node added is the head.
    """

    def __enter__(self):
        assert "ray" not in sys.modules, "Ray reads its environment when it is imported"
        # Ray's socket paths must be short.
        self._home = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        # Unless this file names a provider, the head asks the clouds' metadata services.
        Path(self._home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ.update(_ENVIRONMENT, HOME=self._home.name, RAY_TMPDIR=self._home.name)
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        from ray.cluster_utils import Cluster

        self._cluster, self._nodes = Cluster(shutdown_at_exit=False), []
        return self

    def __exit__(self, *_):
        for node in self._nodes:
            self.kill(node)
        self._home.cleanup()

    @property
    def address(self):
        return self._cluster.address

    def add_node(self, cpus, gpus=0, **resources):
        node = self._cluster.add_node(
            node_ip_address="127.0.0.1",
            num_cpus=cpus,
            num_gpus=gpus,
            resources=resources,
            object_store_memory=80 << 20,
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
        )
        self._nodes.append(node)
        return node

    def processes(self, node):
        found = []
        for infos in node.all_processes.values():
            for info in infos:
                if info.process.poll() is None:
                    parent = psutil.Process(info.process.pid)
                    found += [parent, *parent.children(recursive=True)]
        return found

    def kill(self, node):
        """As a power cut would: every process at once."""
        for process in self.processes(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()
