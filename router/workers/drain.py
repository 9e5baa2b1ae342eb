"""The router's side of a drain: move the streams, then let the worker go."""

from cluster_api.proto.worker_pb2 import Command
from router.workers.fleet import Fleet


def advance_drains(fleet: Fleet) -> None:
    """Call several times a second: a stream with nowhere to go moves once a successor joins."""
    draining = [worker for worker in fleet.connected() if worker.is_draining]
    successors = {worker.weights for worker in fleet.serving()} if draining else set()
    for worker in draining:
        if worker.weights in successors:
            for listener in list(worker.attempts.values()):
                listener.on_worker_draining(worker)
        if not (worker.attempts or worker.leases):
            worker.send(Command(dismiss=True))
