"""Loading both roles into one engine, since workers change role."""

from decode_worker.replay import AnswerReplayer
from decode_worker.streams import DecodeRole
from engine_host.engine import InferenceEngine
from engine_host.roles import WorkerRoles
from prefill_worker.handoff import PrefillRole


def load_roles(engine: InferenceEngine) -> WorkerRoles:
    prefill, replayer = PrefillRole(engine), AnswerReplayer(engine)
    engine.snapshots.add_observer(prefill)
    engine.snapshots.add_observer(replayer)
    engine.add_observer(replayer)
    return WorkerRoles(prefill, DecodeRole(engine))
