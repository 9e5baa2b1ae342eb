"""A simulated worker, as the router sees one: commands in, reports out."""

from collections.abc import Callable
from functools import partial

from baton.simulation.clock import SimulatedClock
from baton.simulation.engine import SimulatedEngine
from baton.simulation.hardware import Machine
from baton.simulation.host_tier import SimulatedHostTier
from baton.simulation.job import Job
from baton.simulation.keys import LiveKeys
from baton.simulation.memory import SimulatedMemory
from baton.simulation.pool import SimulatedPool
from cluster_api.config import Config
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Command, Hello, Keep, PullResult, Report, Step, Submit
from engine_host.step_policy import StepPolicy
from kv_transfer.scheduler.cache import Match, Snapshot
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason, plan_cuts, plan_loose_rungs
from router.workers.fleet import Fleet, WorkerHandle


class SimulatedWorker:
    """Owns an engine, its two tiers, its one inbound link and the next report.

    The router calls `_obey`, and the engine the `on_` methods. A command is never answered from
    within `_obey`: as over a real connection, the answer comes in a later report. Leases pin no
    memory here.
    """

    def __init__(
        self,
        hello: Hello,
        machine: Machine,
        config: Config,
        policy: StepPolicy,
        clock: SimulatedClock,
        fleet: Fleet,
        pool: SimulatedPool,
        live_keys: LiveKeys,
    ) -> None:
        self.id, self.machine = hello.worker_id, machine
        retention = config.retention
        self.memory = SimulatedMemory(machine, retention.half_life)
        self.host = SimulatedHostTier(machine, self.memory, config, clock.time)
        self.engine = SimulatedEngine(machine, policy, clock, self.memory, self)
        self._retention, self._clock, self._fleet = retention, clock, fleet
        self._pool, self._live_keys, self._cache = pool, live_keys, self.memory.cache
        self._handle, self._report = WorkerHandle(self.id, hello, self._obey), Report(hello=hello)
        self._link_free_at = 0.0
        fleet.join(self._handle)
        self.send_report()

    # The router's commands.

    def _obey(self, command: Command) -> None:
        match command.WhichOneof("kind"):
            case "submit":
                self._submit(command.submit)
            case "abort":
                self.engine.abort(command.abort)
            case "export":
                export = command.export
                self._reload(export.key, partial(self._export, export.lease_id, export.key))
            case "offer":
                self._take_offer(command.offer)
            case "keep":
                self._keep(command.keep)
            case "reload":
                self._reload_ahead(command.reload)
            case "release":
                pass
            case kind:
                raise NotImplementedError(f"a simulated worker cannot {kind}")

    def _submit(self, submit: Submit) -> None:
        request = submit.request
        prompt_keys, keys = self._live_keys[request.request_id]
        length, is_prefill = len(prompt_keys), bool(submit.export_lease_id)
        given = self._retention.ladder_min_tokens
        ladder = self.machine.ladder_min_tokens if given is None else given
        # On a GPU a rung ends no chunk, since one more step would cost more than it saves.
        as_rungs, as_cuts = (ladder, 0) if self.machine.is_gpu else (0, ladder)
        snapshots = RequestSnapshotState(
            keys,
            plan_cuts(
                length, request.checkpoints, self._retention.interval_tokens, as_cuts, ladder
            ),
            plan_loose_rungs(length, as_rungs),
            submit.pull if submit.HasField("pull") else None,
            submit.export_lease_id,
        )
        sizes = (length - 1, 0) if is_prefill else (length, request.sampling.max_tokens)
        reserved = min(sum(sizes), self.machine.context_tokens)
        checkpoints = list(request.checkpoints)
        job = Job(submit.attempt_id, snapshots, *sizes, reserved, request.priority, checkpoints)
        if is_prefill and self._cache.get(key := keys.at(length - 1)):
            self._export(submit.export_lease_id, key)
            self.engine.after_steps(1, partial(self._skip_prefill, job))
            return
        if snapshots.pull and snapshots.pull.source == pb.Reuse.POOL:
            job.num_offered_rows = snapshots.pull.num_tokens
        self._resume_from(job, self._match(job))
        if job.position < submit.min_resumed_tokens:
            self._report.declined.append(job.id)
            self.engine.wake()
        else:
            self.engine.add(job)

    def _reload(self, key: bytes, then: Callable[[], None]) -> None:
        """If only the host tier has it."""

        def arrive(saved: Snapshot) -> None:
            self.host.reload(saved)
            then()
            self.make_room()

        if (saved := self.host.cache.get(key)) and not self._cache.get(key):
            self._after_reload(saved, partial(arrive, saved))
        else:
            then()

    def _reload_ahead(self, key: bytes) -> None:
        memory, saved = self.memory, self.host.cache.get(key)
        num_free = memory.capacity_bytes - memory.used_bytes
        if saved and memory.count_missing_bytes([], saved.num_tokens) <= num_free:
            self._reload(key, lambda: None)

    def _after_reload(self, saved: Snapshot, action: Callable[[], None]) -> None:
        seconds = self.host.reload_seconds(saved)
        self._clock.call_later(seconds, partial(self.engine.after_steps, 1, action))

    def _export(self, lease_id: str, key: bytes) -> None:
        offer = Offer(lease_id=lease_id, error="no such snapshot")
        if snapshot := self._cache.get(key):
            self._cache.use(snapshot)
            offer = Offer(lease_id=lease_id, end_row=snapshot.num_tokens)
        # Its checksums are computed with the next step.
        self.engine.after_steps(1, lambda: self._report.offers.append(offer))

    def _skip_prefill(self, job: Job) -> None:
        if job.snapshots.pull:
            self._end_pull(job, PullResult.UNNEEDED)
        reuse = pb.Reuse(num_cached_tokens=job.num_prompt_tokens)
        self._report.outputs.add(request_id=job.id, finish=pb.FINISH_LENGTH, reuse=reuse)

    def _take_offer(self, offer: Offer) -> None:
        job = self.engine.jobs.get(offer.lease_id)
        if job is None or job.snapshots.pull is None:
            return
        if offer.error:
            self._end_pull(job, PullResult.FAILED)
            if job.has_memory:
                self._start(job, self._count_resumable(self._match(job)))
            else:
                self._resume_from(job, self._match(job))
        else:
            job.num_offered_rows = offer.end_row
            job.num_part_rows = max(job.num_part_rows, offer.end_row - offer.first_row)
            if job.has_memory:
                self._pull_offered(job)
        self.engine.wake()

    def _keep(self, keep: Keep) -> None:
        for job in self.engine.jobs.values():
            is_ahead = job.position < keep.num_tokens <= job.num_prompt_tokens
            if is_ahead and job.snapshots.keys.at(keep.num_tokens) == keep.key:
                job.snapshots.cuts.setdefault(keep.num_tokens, Reason.SHARED_PREFIX)
                return
        self._report.not_kept.append(keep.key)
        self.engine.wake()

    # The engine's events.

    def on_admit(self, job: Job) -> None:
        if saved := self._find_reload(job, self._match(job)):
            self.host.reload(saved)
        snapshots, match = job.snapshots, self._match(job)
        keys, pull = snapshots.keys, snapshots.pull
        if pull and pull.num_tokens <= self._count_resumable(match):
            self._end_pull(job, PullResult.UNNEEDED)
        elif pull and pull.source == pb.Reuse.POOL and not self._pool.read(keys, pull.num_tokens):
            self._report.unpooled.append(keys.at(pull.num_tokens))
            self._end_pull(job, PullResult.FAILED)
        self._resume_from(job, match)
        job.pages = self.memory.reserve(job.pages, job.num_reserved_tokens)
        if job.is_pulling:
            job.num_held_rows = match.num_rows
            if saved:
                reloaded_at = self._clock.now + self.host.reload_seconds(saved)
                self._link_free_at = max(self._link_free_at, reloaded_at)
            self._pull_offered(job)
            return
        if match.resumable:
            self._cache.use(match.resumable)
        if saved:
            job.is_pulling = True
            self._after_reload(saved, partial(self._start, job, job.position))
        else:
            self._start(job, job.position)

    def park(self, job: Job, num_tokens: int, reason: Reason) -> None:
        if snapshot := self.memory.park(job.snapshots.keys, num_tokens, job.pages, reason):
            self.host.on_parked(snapshot)

    def make_room(self) -> None:
        self.host.save_ahead(self.engine.awaited_keys)
        self.memory.trim()

    def on_chunk(self, job: Job) -> None:
        snapshots = job.snapshots
        if lease_id := snapshots.export_lease_id:
            first, snapshots.next_offered_row = snapshots.next_offered_row, job.position
            self._report.offers.add(lease_id=lease_id, first_row=first, end_row=job.position)
        elif job.position == job.num_prompt_tokens:
            self._report.outputs.add(request_id=job.id, token_ids=[0], reuse=snapshots.reuse)

    def on_end(self, job: Job) -> None:
        """The tokens after the first are reported together."""
        output = self._report.outputs.add(request_id=job.id, finish=pb.FINISH_LENGTH)
        output.token_ids.extend([0] * (job.num_output_tokens - 1))
        if job.snapshots.export_lease_id:
            output.reuse.CopyFrom(job.snapshots.reuse)
        elif self._pool.capacity_bytes:
            keys, last = job.snapshots.keys, job.num_prompt_tokens - 1
            self._pool.supersede(keys, last - 1)
            for length in (*job.checkpoints, last, len(keys) - 1):
                self._report.pooled.extend(
                    self._pool.write(keys, length, length in job.checkpoints)
                )
            self._report.unpooled.extend(self._pool.take_removed())

    def send_offers(self) -> None:
        if self._report.offers:
            self.send_report()

    def send_report(self, step: Step | None = None) -> None:
        report, self._report = self._report, Report()
        if step:
            report.step.CopyFrom(step)
        self.host.describe_changes(report)
        load, memory = report.load, self.memory
        load.capacity_bytes = memory.capacity_bytes
        load.used_bytes, load.parked_bytes = memory.used_bytes, memory.parked_bytes
        self._fleet.on_report(self._handle, report)

    # Lookups and pulls.

    def _match(self, job: Job) -> Match:
        return self._cache.match(job.snapshots.keys, job.num_prompt_tokens - 1)

    def _find_reload(self, job: Job, match: Match) -> Snapshot | None:
        saved = self.host.find(job.snapshots.keys, job.num_prompt_tokens - 1)
        return saved if saved and saved.num_tokens > self._count_resumable(match) else None

    def _count_resumable(self, match: Match) -> int:
        return match.num_resumable_tokens if self.machine.state_bytes else match.num_rows

    def _resume_from(self, job: Job, match: Match) -> None:
        """Sets where the job would start, whether it pulls first, and the pages that it shares."""
        pull, own = job.snapshots.pull, self._count_resumable(match)
        saved = self._find_reload(job, match)
        job.position = max(own, pull.num_tokens if pull else 0, saved.num_tokens if saved else 0)
        job.is_pulling = job.position > own
        resumed = saved or match.resumable
        job.resume_key = resumed.key if resumed and resumed.num_tokens == job.position else b""
        if job.is_pulling or not self.machine.state_bytes:
            job.pages = self.memory.whole_pages(match.rows, min(match.num_rows, job.position))
        else:
            job.pages = self.memory.whole_pages(match.resumable, own)

    def _pull_offered(self, job: Job) -> None:
        """Rows move as they are offered, and the state with the last. Pulls share the link."""
        pull, reuse, machine = job.snapshots.pull, job.snapshots.reuse, self.machine
        assert pull is not None
        is_whole = job.num_offered_rows == pull.num_tokens
        num_rows = max(0, job.num_offered_rows - job.num_held_rows)
        num_bytes = num_rows * machine.row_bytes + is_whole * machine.state_bytes
        job.num_held_rows += num_rows
        reuse.moved_bytes += num_bytes
        link, now = machine.link(pull.source == pb.Reuse.POOL), self._clock.now
        self._link_free_at = max(now, self._link_free_at) + num_bytes * link.byte
        if is_whole:
            # A pull's order travels with one step, and its result with another.
            arrive = partial(self._on_pulled, job, link.seconds(reuse.moved_bytes))
            seconds = self._link_free_at + link.pull - now
            self._clock.call_later(seconds, partial(self.engine.after_steps, 2, arrive))

    def _on_pulled(self, job: Job, seconds: float) -> None:
        if job.id in self.engine.jobs:
            self._end_pull(job, PullResult.PULLED, seconds)
            self._start(job, job.position)

    def _end_pull(
        self, job: Job, outcome: "PullResult.Outcome.ValueType", seconds: float = 0.0
    ) -> None:
        pull, job.snapshots.pull = job.snapshots.pull, None
        assert pull is not None
        self._report.pulls.add(
            attempt_id=job.id,
            outcome=outcome,
            source=pull.source,
            moved_bytes=job.snapshots.reuse.moved_bytes,
            seconds=seconds,
        )

    def _start(self, job: Job, position: int) -> None:
        snapshots = job.snapshots
        job.position, job.is_pulling, snapshots.reuse.num_cached_tokens = position, False, position
        for cache in (self._cache, self.host.cache):
            snapshots.supersede_earlier(cache, position)
