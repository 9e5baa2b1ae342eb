"""One life of one worker: reserve, start an actor for each engine, watch, release."""

import secrets
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.launch.on_ray.actor import ActorAddress, ActorStatus, WorkerActor
from baton.launch.on_ray.bundles import Reservation
from baton.launch.ranks import choose_gpus
from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.ray_node import RAY_ENVIRONMENT

_POLL_SECONDS = 0.5
_STOP_SECONDS = 5.0


class _StoppedError(Exception):
    pass


class WorkerGroup(threading.Thread):
    """A thread, since Ray's calls block. It ends when the first of its engines fails.

    It owns the placement group and the actors, and frees them as it ends. The launcher's thread
    only reads its public fields and sets its two events.
    """

    def __init__(
        self,
        name: str,
        role: str,
        config: Config,
        flags: Sequence[str],
        reservation: Reservation,
        log: Path,
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.role, self.reservation = role, reservation
        self.addresses: list[str] = []
        self.is_placed = False
        self.exit_reason = f"{name} ended"
        self.draining, self.stopping = threading.Event(), threading.Event()
        self._config, self._flags, self._log = config, flags, log
        self._placement_name = f"{name}-{secrets.token_hex(4)}"

    def run(self) -> None:
        try:
            with suppress(_StoppedError), ExitStack() as cleanup:
                placement, actors = self._place(cleanup)
                self._launch(actors)
                self.exit_reason = f"{self._watch(placement, actors)} (log: {self._log})"
        except ray.exceptions.RayError as error:
            lines = str(error).strip().splitlines()
            self.exit_reason = f"{self.name} lost its actor: {lines[-1] if lines else 'no reason'}"
        finally:
            self.addresses = []

    def _place(self, cleanup: ExitStack) -> tuple[Any, list[Any]]:
        bundles, spans = self.reservation.bundles, self.reservation.uses_ray_executor
        placement = ray.util.placement_group(bundles, "PACK", name=self._placement_name)
        cleanup.callback(ray.util.remove_placement_group, placement)
        while not placement.wait(_POLL_SECONDS):
            if self.stopping.is_set() or self.draining.is_set():
                raise _StoppedError
        self.is_placed = True
        # vLLM's own actors take the GPUs of a spanning engine, which must still see them.
        unmasked = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        actors = [
            ray.remote(WorkerActor)
            .options(
                num_cpus=0,
                num_gpus=0 if spans else bundles[own[0]].get("GPU", 0),
                runtime_env=unmasked if spans else {},
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement, own[0]),
            )
            .remote()
            for own in self.reservation.engines
        ]
        cleanup.callback(_stop_actors, actors)
        return placement, actors

    def _launch(self, actors: list[Any]) -> None:
        seats: list[ActorAddress] = self._get([actor.find_seat.remote() for actor in actors])
        settings = self._config.dump_with_secrets()
        calls = []
        for rank, (actor, seat) in enumerate(zip(actors, seats, strict=True)):
            name = f"{self.name}-r{rank}" if len(actors) > 1 else self.name
            own = [f"--name={name}", f"--port={seat.port}", "--metrics-port=0"]
            # Ranks on other nodes read the same setting, so it cannot name this one.
            is_shared = self.reservation.uses_ray_executor and seat.host != "127.0.0.1"
            own.append(f"--host={'0.0.0.0' if is_shared else seat.host}")
            flags = list(self._flags)
            num_threads = max(1, int(self._config.ray.cpus_per_rank))
            environment = {"OMP_NUM_THREADS": str(num_threads), **RAY_ENVIRONMENT}
            if len(actors) > 1:
                flags.append(f"--data-parallel-rank={rank}")
                flags.append(f"--data-parallel-address={seats[0].host}")
                flags.append(f"--data-parallel-rpc-port={seats[0].rendezvous_port}")
            if len(actors) > 1 and seat.gpus and not self.reservation.uses_ray_executor:
                of_node = [gpu for each in seats if each.host == seat.host for gpu in each.gpus]
                visible, choice = choose_gpus(seat.gpus, of_node)
                environment, flags = environment | visible, flags + choice
            if self.reservation.uses_ray_executor:
                own.append(f"--set=ray.placement_group={self._placement_name}")
                flags.append("--distributed-executor-backend=ray")
                indices = ",".join(map(str, self.reservation.engines[rank]))
                environment["VLLM_RAY_BUNDLE_INDICES"] = indices
            arguments = [self.role, *own, "--", *flags]
            calls.append(actor.start.remote(name, arguments, settings, environment))
        self._get(calls)
        self.addresses = [join_address(seat.host, seat.port) for seat in seats]

    def _watch(self, placement: Any, actors: list[Any]) -> str:
        has_signalled = False
        while not self.stopping.wait(_POLL_SECONDS):
            if self.draining.is_set() and not has_signalled:
                self._get([actor.drain.remote() for actor in actors])
                has_signalled = True
            news: list[ActorStatus] = self._get([actor.poll.remote() for actor in actors])
            with self._log.open("ab") as log:
                log.writelines(one.log for one in news)
            reasons = [one.exit_reason for one in news if one.exit_reason]
            if len(reasons) >= (len(actors) if has_signalled else 1):
                return reasons[0]
            # Ray would try for ever to mend the group, and place no other meanwhile.
            if ray.util.placement_group_table(placement)["state"] == "RESCHEDULING":
                return f"{self.name} lost a node"
        raise _StoppedError

    def _get(self, calls: list[Any]) -> list[Any]:
        while not self.stopping.is_set():
            with suppress(ray.exceptions.GetTimeoutError):
                return list(ray.get(calls, timeout=_POLL_SECONDS))
        raise _StoppedError


def _stop_actors(actors: list[Any]) -> None:
    calls = [actor.stop.remote() for actor in actors]
    ray.wait(calls, num_returns=len(calls), timeout=_STOP_SECONDS)
    for actor in actors:
        ray.kill(actor)
