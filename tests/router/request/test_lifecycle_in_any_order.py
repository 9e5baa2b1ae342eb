"""A request's life under arbitrary orders of messages, faults and placements."""

from itertools import count

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Report
from router.request.lifecycle import RequestState
from tests.support.scripted import Stage, right_answer

PICK = st.integers(0, 5)


def pick(items, index):
    return list(items)[index % len(items)] if items else None


class Lives(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stage, self.clients, self.names = Stage(), [], map("w{}".format, count())
        for _ in range(3):
            self.add_worker()

    def add_worker(self):
        return self.stage.add(next(self.names))

    @initialize(decode=PICK, prefill=PICK, source=PICK)
    def begin(self, decode, prefill, source):
        self.arrive(6, 0, 100)
        self.place(decode, prefill, source)

    @rule(
        length=st.integers(1, 6), timeout=st.sampled_from([0, 0, 3]), size=st.sampled_from([2, 100])
    )
    def arrive(self, length, timeout, size):
        self.clients.append(self.stage.ask(length, [1] * size, timeout_seconds=timeout))

    @rule(decode=PICK, prefill=PICK, source=PICK)
    def place(self, decode, prefill, source):
        serving = [worker.id for worker in self.stage.fleet.serving()]
        if self.stage.dispatcher.waiting and serving:
            decode = pick(serving, decode)
            prefill = pick([None, *(name for name in serving if name != decode)], prefill)
            holders = [name for name in self.stage.fleet.workers if name != (prefill or decode)]
            self.stage.dispatcher.place(decode, prefill, pick([None, "pool", *holders], source))
        elif self.stage.dispatcher.waiting:
            self.stage.dispatcher.refuse()

    @rule(
        index=PICK, moves=st.lists(st.sampled_from(["obey", "step", "report", "run"]), max_size=5)
    )
    def work(self, index, moves):
        worker = pick(self.stage.workers.values(), index)
        for move in moves:
            if {"obey": worker.commands, "report": worker.reports}.get(move, True):
                getattr(worker, move)()

    @rule(index=PICK, which=PICK, is_refused=st.booleans())
    def fail_an_attempt(self, index, which, is_refused):
        worker = pick(self.stage.workers.values(), index)
        if attempt_id := pick(worker.attempts, which):
            worker.refuse(attempt_id) if is_refused else worker.end_pull(attempt_id, False)

    @rule(index=PICK)
    def kill_and_replace(self, index):
        self.stage.kill(pick(self.stage.workers, index))
        self.add_worker()

    @rule(index=PICK, report=st.sampled_from([Report(is_draining=True), Report(fault="NaN")]))
    def go_bad(self, index, report):
        pick(self.stage.workers.values(), index).reports.append(report)

    @rule(index=PICK)
    def cancel(self, index):
        pick(self.clients, index).life.cancel()

    @rule(seconds=st.sampled_from([0.1, 1, 70]))
    def wait(self, seconds):
        self.stage.tick(seconds)

    @invariant()
    def no_token_is_lost_or_repeated(self):
        for client in self.clients:
            assert client.tokens == right_answer(client.num_wanted)[: len(client.tokens)]
            assert (client.finish == pb.FINISH_LENGTH) == (len(client.tokens) == client.num_wanted)

    @invariant()
    def only_the_last_output_finishes(self):
        for client in self.clients:
            assert not any(output.finish for output in client.outputs[:-1])
            assert client.finish != pb.FINISH_SUSPENDED
            assert bool(client.finish) == client.life.has_ended
            assert sum(output.HasField("reuse") for output in client.outputs) <= 1

    @invariant()
    def only_live_requests_hold_anything_and_only_on_trusted_workers(self):
        for worker in self.stage.fleet.connected():
            holders = [*worker.attempts.values(), *worker.leases.values()]
            assert not any(life.has_ended for life in holders)
            assert not holders or worker.id in self.stage.fleet.workers

    @invariant()
    def the_state_says_what_a_request_holds(self):
        num_attempts = {RequestState.PREFILLING: 2, RequestState.DECODING: 1}
        held = [each for w in self.stage.fleet.connected() for each in w.attempts.values()]
        states = [client.life.state for client in self.clients]
        for client, state in zip(self.clients, states, strict=True):
            assert held.count(client.life) == num_attempts.get(state, 0), state
        assert states.count(RequestState.WAITING) == len(self.stage.dispatcher.waiting)

    def teardown(self):
        """Once the faults stop, every request ends and every worker is left empty."""
        spare = self.add_worker()
        for _ in range(20):
            while self.stage.dispatcher.waiting:
                self.stage.dispatcher.place(spare.id)
            self.stage.run(0.5)
        self.no_token_is_lost_or_repeated()
        assert all(client.finish for client in self.clients)
        assert len(self.stage.dispatcher.finished) == len(self.clients)
        assert not self.stage.clock.timers
        for worker in self.stage.workers.values():
            assert not (worker.attempts or worker.leases)
            assert not (worker.handle.attempts or worker.handle.leases)


TestLives = Lives.TestCase
TestLives.settings = settings(
    max_examples=100, stateful_step_count=40, deadline=None, suppress_health_check=list(HealthCheck)
)
