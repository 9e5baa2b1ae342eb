"""A dispatcher on a simulated clock, with workers that only record what they are told."""

import random

from baton.simulation.clock import SimulatedClock
from cluster_api.config import Config
from cluster_api.config.admission import AdmissionConfig
from cluster_api.keys import CHUNK_TOKENS, PrefixKeys, pack_tokens
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Hello, Report, SnapshotInfo, Step
from router.scheduling.dispatcher import Dispatcher, Ticket
from router.workers.fleet import Fleet, WorkerHandle


def text(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def snapshot(tokens, salt=""):
    keys = PrefixKeys(pack_tokens(tokens), salt)
    anchor = keys.chain[len(tokens) // CHUNK_TOKENS]
    return SnapshotInfo(key=keys.at(len(tokens)), anchor=anchor, num_tokens=len(tokens))


class RoutedCall:
    def __init__(self, request):
        self.request, self.plans, self.error = request, [], None
        self.ticket = Ticket(
            request, self.plans.append, lambda error: setattr(self, "error", error)
        )

    @property
    def plan(self):
        return self.plans[-1] if self.plans else None


class Desk:
    """Workers' names start with p or d, for their roles. They are sized like the CPU's."""

    def __init__(self, *names, gathers=False, **admission):
        self.clock, self.fleet, self.commands = SimulatedClock(), Fleet(), {}
        config = Config(admission=AdmissionConfig(gather_share=0.03 * gathers, **admission))
        call_later = self.clock.call_later if gathers else None
        self.dispatcher = Dispatcher(config, self.fleet, lambda: self.clock.now, call_later)
        for name in names:
            self.join(name)

    def join(self, name, **fields):
        role = "prefill" if name[0] == "p" else "decode"
        sizes = {"max_tokens": 131_072, "row_bytes_per_token": 1152, "state_bytes": 2_400_000}
        steps = {"max_step_tokens": 1024 if role == "prefill" else 512, "max_running": 64}
        hello = Hello(worker_id=name, role=role, **sizes | steps | fields)
        self.fleet.join(WorkerHandle(name, hello, self.commands.setdefault(name, []).append))
        self.report(name, hello=hello, sequence=1)

    def report(self, name, **fields):
        self.fleet.on_report(self.fleet.workers[name], Report(**fields))

    def calibrate(self, name):
        """Steps that take just as long as the router guessed."""
        view = self.dispatcher.cluster.trackers[self.fleet.workers[name]].view
        count = view.step_tokens
        size = {"num_prefill_tokens": count, "num_prefill_pairs": count * count // 2}
        for _ in range(3):
            self.report(name, step=Step(**size, num_chunks=1, seconds=view.full_step_seconds))

    def park(self, name, tokens):
        self.report(name, stored=[snapshot(tokens)])

    def ask(self, tokens, **fields):
        call = RoutedCall(pb.GenerateRequest(packed_token_ids=pack_tokens(tokens), **fields))
        self.dispatcher.submit(call.ticket)
        return call

    def finish(self, call):
        self.dispatcher.finish(call.ticket)

    def wait(self, seconds):
        self.clock.run(until=self.clock.now + seconds)
        for name in self.fleet.workers:
            self.report(name)
