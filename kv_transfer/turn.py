"""What a worker knows of one attempt beyond what vLLM does."""

from dataclasses import dataclass, field

from cluster_api.keys import PrefixKeys
from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.worker_pb2 import Pull
from kv_transfer.retention import Reason


@dataclass
class Turn:
    keys: PrefixKeys
    cuts: dict[int, Reason] = field(default_factory=dict)
    """Positions still ahead at which to keep the state."""
    pull: Pull | None = None
    """Cleared when the pull has ended, one way or another."""
    export_lease_id: str = ""
    num_offered_rows: int = 0
    reuse: Reuse = field(default_factory=Reuse)
    num_idle_lookups: int = 0
    has_started: bool = False
    is_probe: bool = False
    """A warm-up or a canary: it parks only at its cuts, and nothing counts or pools it."""
