"""Keeping the wanted workers running on a Ray cluster, and the router told of them."""

import logging
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import ray
from pydantic import SecretStr

from baton.client import GatewayClient
from baton.launch.local import plan_services, plan_store
from baton.launch.on_ray.bundles import plan_reservation
from baton.launch.on_ray.group import WorkerGroup
from baton.launch.on_ray.scaling import Member, plan_resize, read_wanted
from baton.launch.on_ray.worker import RayWorker
from baton.launch.process import stop_all
from baton.launch.supervisor import require_running, restart_exited
from baton.launch.topology import read_topology, worker_flags
from cluster_api.config import Config
from cluster_api.errors import UserError

_ROLES = ("prefill", "decode")
_RESIZE_SECONDS = 2.0
_WAIT_NOTICE_SECONDS = 5.0
_STOP_SECONDS = 8.0


class RayLauncher:
    """The gateway, the router and the store are this process's children; Ray has the workers.

    Call it from the main thread, and end with `stop`. It alone writes the file of addresses that
    the router follows. A worker that it drains is not restarted.
    """

    def __init__(self, config: Config, flags: Sequence[str], folder: Path) -> None:
        topologies = {role: read_topology(worker_flags(config, role, flags)) for role in _ROLES}
        config = _connect(config)
        most_gpus = max(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"])
        self._reservations = {
            role: plan_reservation(config.ray, role, topologies[role], most_gpus) for role in _ROLES
        }
        self._flags, self._folder, self._list = flags, folder, folder / "workers.txt"
        config, store = plan_store(config, folder, ray.util.get_node_ip_address())
        found_by = f"--set=discovery.file={self._list}"
        self.config, self.children = config, store + plan_services(config, flags, folder, found_by)
        self.num_engines = sum(
            getattr(config, role).count * topologies[role].data_parallel_size for role in _ROLES
        )
        self._workers: dict[str, RayWorker] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(count)
        self._resized_at = 0.0

    def start(self) -> list[str]:
        self._list.write_text("")
        for child in self.children:
            child.start()
        for role in _ROLES:
            for _ in range(getattr(self.config, role).count):
                self._add(role)
        return [*self._workers, *(child.name for child in self.children)]

    def watch_start(self) -> Iterator[str]:
        self._publish()
        require_running([*self.children, *self._workers.values()])
        yield from self._announce_waits()

    def repair(self, client: GatewayClient) -> Iterator[str]:
        self._publish()
        now = time.monotonic()
        kept = [worker for worker in self._workers.values() if not worker.group.draining.is_set()]
        yield from restart_exited([*self.children, *kept])
        for name, worker in list(self._workers.items()):
            if worker.group.draining.is_set() and worker.has_exited:
                del self._workers[name]
        yield from self._announce_waits()
        if self.config.autoscale.enabled and now - self._resized_at > _RESIZE_SECONDS:
            self._resized_at = now
            yield from self._resize(client)

    def stop(self) -> None:
        for group in self._groups:
            group.stopping.set()
        stop_all(self.children)
        deadline = time.monotonic() + _STOP_SECONDS
        for group in self._groups:
            group.join(max(0.0, deadline - time.monotonic()))
        ray.shutdown()

    @property
    def _groups(self) -> list[WorkerGroup]:
        return [worker.group for worker in self._workers.values()]

    def _add(self, role: str) -> str:
        name = f"{role}-{next(self._numbers[role])}"
        config = self.config.model_copy(update={"advertise_host": None})
        log = self._folder / f"{name}.log"
        make_group = partial(
            WorkerGroup, name, role, config, self._flags, self._reservations[role], log
        )
        worker = self._workers[name] = RayWorker(make_group)
        worker.start()
        return name

    def _publish(self) -> None:
        text = "".join(f"{one}\n" for group in self._groups for one in group.addresses)
        if text != self._list.read_text():
            draft = self._list.with_suffix(".new")
            draft.write_text(text)
            draft.replace(self._list)

    def _announce_waits(self) -> Iterator[str]:
        for name, worker in self._workers.items():
            is_late = time.monotonic() - worker.started_at > _WAIT_NOTICE_SECONDS
            if is_late and not worker.group.is_placed and not worker.has_announced_wait:
                worker.has_announced_wait = True
                bundles = worker.group.reservation.bundles
                yield f"{name} is waiting for Ray to find {len(bundles)} x {bundles[0]}"

    def _resize(self, client: GatewayClient) -> Iterator[str]:
        try:
            view = client.cluster()
            router = GatewayClient(view["metrics_urls"][0], timeout_seconds=2)
            wanted = read_wanted(router.send("GET", "").text)
        except UserError:
            return  # the router or the gateway is restarting
        roles = {w["address"]: w["role"] for w in view["workers"] if w["state"] == "ready"}
        members = []
        for group in self._groups:
            live = [roles[address] for address in group.addresses if address in roles]
            if not group.draining.is_set():
                members.append(Member(group.name, live[0] if live else group.role, bool(live)))
        resize = plan_resize(members, wanted)
        for role in resize.roles_to_start:
            yield f"Adding {self._add(role)}: the router wants {wanted[role]} in that pool"
        for name in resize.names_to_drain:
            self._workers[name].group.draining.set()
            yield f"Draining {name}: the router wants a smaller pool"


def _connect(config: Config) -> Config:
    """Also gives the configuration what workers on other machines need."""
    address = config.ray.address or "auto"
    if address != "auto":
        # Ray would retry for minutes.
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except (OSError, ValueError, OverflowError):
            raise UserError(
                f"no Ray cluster answers at {address}; give HOST:PORT or auto"
            ) from None
    try:
        context = ray.init(address, namespace=config.ray.namespace, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {error}") from None
    secret = config.security.cluster_secret or SecretStr(secrets.token_urlsafe(32))
    return config.model_copy(
        update={
            "ray": config.ray.model_copy(update={"address": context.address_info["gcs_address"]}),
            "security": config.security.model_copy(update={"cluster_secret": secret}),
        }
    )
