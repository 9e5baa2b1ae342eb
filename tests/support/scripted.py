"""A router's logic among scripted workers, with every message delivered by hand."""

from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

from cluster_api.config.health import HealthConfig
from cluster_api.keys import pack_tokens
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Canary, Hello, PullResult, Report
from cluster_api.tokens import as_output, is_bare
from router.request.lifecycle import RequestLifecycle
from router.workers.drain import advance_drains
from router.workers.fleet import Fleet, WorkerHandle
from router.workers.health import HealthChecker


def right_answer(length):
    return [100 + position for position in range(length)]


def canary(*steps):
    """Each step maps its most likely tokens to their logprobs, the chosen one first."""
    return Canary(steps=[pb.Logprobs(token_ids=step, values=step.values()) for step in steps])


STEP_TOKENS = 8
GOOD_CANARY = canary({1: -0.5, 2: -2.0}, {3: -0.1, 4: -3.0})


class ManualClock:
    def __init__(self):
        self.now, self.timers = 0.0, []

    def time(self):
        return self.now

    def call_later(self, delay, callback):
        timer = SimpleNamespace(at=self.now + delay, callback=callback)
        timer.cancel = lambda: setattr(self, "timers", [t for t in self.timers if t is not timer])
        self.timers.append(timer)
        return timer

    def advance(self, seconds):
        self.now += seconds
        while due := [timer for timer in self.timers if timer.at <= self.now]:
            due[0].cancel()
            due[0].callback()


@dataclass
class Attempt:
    submit: object
    is_pulling: bool
    num_outputs: int
    is_suspended: bool = False


class ScriptedWorker:
    """Keeps the worker protocol's promises, and samples `right_answer`."""

    def __init__(self, fleet, name, role="decode", first_canary=GOOD_CANARY, domain="", **traits):
        self.fleet, self.id, self.canary = fleet, name, first_canary
        self.commands, self.reports, self.history = deque(), deque(), []
        self.attempts, self.leases = {}, set()
        self.hello = Hello(worker_id=name, role=role, first_canary=first_canary, traits=traits)
        self.hello.failure_domain = domain or name
        self.hello.lease_seconds, self.hello.max_step_tokens = 30, STEP_TOKENS
        self.handle = WorkerHandle(f"{name}:1", self.hello, self.commands.append)
        fleet.join(self.handle)
        fleet.on_report(self.handle, Report(hello=self.hello))

    def received(self, kind):
        return [getattr(c, kind) for c in [*self.history, *self.commands] if c.HasField(kind)]

    def obey(self):
        command, report = self.commands.popleft(), Report()
        self.history.append(command)
        match command.WhichOneof("kind"):
            case "submit" if command.submit.min_resumed_tokens:  # it holds no snapshot
                report.declined.append(command.submit.attempt_id)
            case "submit":
                submit = command.submit
                is_pulling, outputs = submit.HasField("pull"), submit.request.output_token_ids
                self.attempts[submit.attempt_id] = Attempt(submit, is_pulling, len(outputs))
                self.leases |= {submit.export_lease_id} - {""}
            case "abort":
                self.attempts.pop(command.abort, None)
            case "suspend" if command.suspend in self.attempts:
                self.attempts[command.suspend].is_suspended = True
            case "export":
                self.leases.add(command.export.lease_id)
                report.offers.add(lease_id=command.export.lease_id)
            case "release":
                self.leases.discard(command.release)
            case "offer":
                self.end_pull(command.offer.lease_id, not command.offer.error)
            case "resync":
                report.hello.CopyFrom(self.hello)
            case "canary":
                report.canary.CopyFrom(self.canary)
        self.reports.append(report)

    def end_pull(self, attempt_id, is_whole):
        if (attempt := self.attempts.get(attempt_id)) and attempt.is_pulling:
            attempt.is_pulling = False
            outcome = PullResult.PULLED if is_whole else PullResult.FAILED
            result, submit = PullResult(attempt_id=attempt_id, outcome=outcome), attempt.submit
            num_tokens = len(submit.request.packed_token_ids) // 4
            if not is_whole and 0 < submit.pull.max_fallback_tokens < num_tokens:
                result.is_given_up = bool(self.attempts.pop(attempt_id))
            self.reports.append(Report(pulls=[result]))

    def step(self):
        report = Report()
        for attempt_id, attempt in list(self.attempts.items()):
            submit = attempt.submit
            if attempt.is_pulling and not attempt.is_suspended:
                if submit.pull.source == pb.Reuse.POOL:
                    self.end_pull(attempt_id, True)
                continue
            output = pb.Output(request_id=attempt_id)
            if submit.export_lease_id:
                output.finish = pb.FINISH_LENGTH
                if submit.export_lease_id in self.leases:
                    report.offers.add(lease_id=submit.export_lease_id)
            elif not attempt.is_pulling:
                attempt.num_outputs += 1
                output.token_ids.append(right_answer(attempt.num_outputs)[-1])
                if attempt.num_outputs == submit.request.sampling.max_tokens:
                    output.finish = pb.FINISH_LENGTH
            if attempt.is_suspended and not output.finish:
                output.finish = pb.FINISH_SUSPENDED
            if output.finish:
                del self.attempts[attempt_id]
            if is_bare(output) and attempt.num_outputs > len(submit.request.output_token_ids) + 1:
                report.tokens.request_ids.append(attempt_id)
                report.tokens.token_ids.extend(output.token_ids)
            else:
                report.outputs.append(output)
        self.reports.append(report)

    def refuse(self, attempt_id):
        del self.attempts[attempt_id]
        output = pb.Output(request_id=attempt_id, finish=pb.FINISH_ERROR)
        output.error.code = pb.Error.INVALID
        self.reports.append(Report(outputs=[output]))

    def report(self):
        self.fleet.on_report(self.handle, self.reports.popleft())

    def run(self):
        """Everything that it has been told, then one step."""
        while self.commands:
            self.obey()
        self.step()
        while self.reports:
            self.report()


class ScriptedDispatcher:
    """Tickets wait until the test places or refuses them."""

    def __init__(self):
        self.waiting, self.finished = [], []

    def submit(self, ticket):
        assert ticket not in self.waiting and ticket not in self.finished
        self.waiting.append(ticket)

    def place(self, decode, prefill=None, source=None, rows=(0, 0), min_resumed_tokens=0):
        """Workers' ids. The source may be "pool"."""
        snapshot = SimpleNamespace(num_tokens=1, key=b"key")
        held = SimpleNamespace(holder=source, is_pool=source == "pool", snapshot=snapshot)
        plan = SimpleNamespace(decode=decode, prefill=prefill, source=held if source else None)
        plan.reason, plan.num_cached_tokens = "scripted", 0
        plan.min_resumed_tokens = min_resumed_tokens
        plan.num_first_rows, plan.num_decode_rows = rows
        self.waiting.pop(0).on_plan(plan)

    def refuse(self, code=pb.Error.UNAVAILABLE):
        self.waiting.pop(0).on_refusal(pb.Error(code=code, message="refused"))

    def withdraw(self, ticket):
        assert ticket not in self.waiting and ticket not in self.finished

    def on_prefilled(self, ticket):
        assert ticket not in self.finished

    def on_output(self, ticket, output):
        assert ticket not in self.finished

    def finish(self, ticket):
        assert ticket not in self.finished
        self.finished.append(ticket)
        self.waiting = [each for each in self.waiting if each is not ticket]


@dataclass
class ScriptedClient:
    num_wanted: int
    life: RequestLifecycle = None
    outputs: list = field(default_factory=list)

    def receive(self, item):
        self.outputs.append(as_output(item))

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.token_ids]

    @property
    def finish(self):
        return self.outputs[-1].finish if self.outputs else pb.FINISH_NONE


class Stage:
    def __init__(self, **health):
        self.config, self.clock = HealthConfig(**health), ManualClock()
        self.fleet, self.dispatcher = Fleet(), ScriptedDispatcher()
        self.health = HealthChecker(self.config, self.fleet, self.clock.now)
        self.workers = {}

    def add(self, name, role="decode", **options):
        self.workers[name] = ScriptedWorker(self.fleet, name, role, **options)
        return self.workers[name]

    def kill(self, name):
        self.fleet.leave(self.workers.pop(name).handle)

    def states(self):
        return {status.id: status.state for status in self.fleet.statuses()}

    def ask(self, max_tokens=5, prompt=(1, 2), **fields):
        client = ScriptedClient(max_tokens)
        request = pb.GenerateRequest(request_id="r", packed_token_ids=pack_tokens(prompt), **fields)
        request.sampling.max_tokens = max_tokens
        parts = request, self.fleet, self.dispatcher, client.receive
        client.life = RequestLifecycle(*parts, config=self.config, clock=self.clock)
        client.life.start()
        return client

    def tick(self, seconds=0.5):
        self.clock.advance(seconds)
        self.health.tick(self.clock.now)
        advance_drains(self.fleet)

    def run(self, seconds, frozen=()):
        for _ in range(round(2 * seconds)):
            self.tick()
            for name, worker in list(self.workers.items()):
                if name not in frozen:
                    worker.run()
