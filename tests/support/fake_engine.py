"""The real snapshot manager on fake block tables, stepped as vLLM would step it."""

from itertools import count
from types import SimpleNamespace

from cluster_api.config import Config
from cluster_api.keys import PrefixKeys, pack_tokens
from cluster_api.proto.snapshot_pb2 import Shard
from cluster_api.state_writes import WriteAbility
from kv_transfer.layout import Layout
from kv_transfer.messages import RankResults
from kv_transfer.scheduler.cache import SnapshotCache
from kv_transfer.scheduler.interfaces import CacheSpec
from kv_transfer.scheduler.manager import SnapshotManager
from kv_transfer.scheduler.request_state import RequestSnapshotState
from tests.support.tables import Tables


class FakeBlockTables(Tables):
    def __init__(self):
        super().__init__()
        self.num_blocks, self.num_used_blocks, self.num_parked_blocks = 100, 1, 0
        self.has_room, self._copies = True, count(300)

    def num_free_without(self, block_ids):
        return 50 * self.has_room

    def copy_states(self, blocks, num_tokens):
        blocks[1][0] = next(self._copies)
        return self.has_room

    def new_states(self):
        return [0, next(self._copies)] if self.has_room else None


class FakeEngine:
    max_context_tokens = 4096
    has_spare_compute = True

    def __init__(self, is_speculating=False, write_ability=WriteAbility()):  # noqa: B008
        self.tables, self.observers, self.stopped = FakeBlockTables(), [], []
        spec = CacheSpec(Layout(()), {}, 1, 128, 10, is_speculating, write_ability)
        cache = SnapshotCache(lambda _: None, 100)
        self.snapshots = SnapshotManager(Config(), spec, cache, self.tables, "me", lambda: 1)
        self.add_observer, self.stop_early = self.observers.append, self.stopped.append
        self.add_request = self.snapshots.add_request

    def add(self, name, tokens, **state):
        request = new_request(name, tokens)
        self.add_request(request, RequestSnapshotState(PrefixKeys(pack_tokens(tokens)), **state))
        return request

    def add_replay(self, request_id, answered, num_tokens, state):
        request = new_request(request_id, answered.all_token_ids[:num_tokens], max_tokens=1)
        self.add_request(request, state)

    def abort(self, request_id):
        self.snapshots.finish_request(self.snapshots.get_request(request_id), False, False)

    def compute(self, request):
        """Its whole prompt, in as few steps as the cuts allow. Returns their sizes."""
        hit, chunks = self.snapshots.look_up(request, request.num_tokens - 1), []
        request.num_computed_tokens = hit.num_tokens if hit else 0
        while request.num_computed_tokens < request.num_tokens:
            chunks.append(self.snapshots.max_chunk_tokens(request, request.num_computed_tokens))
            self.snapshots.prepare_step({request.request_id: chunks[-1]})
            request.num_computed_tokens += chunks[-1]
        return chunks

    def answer(self, request, tokens, has_failed=False):
        """The last token is sampled, and never fed."""
        request.all_token_ids += tokens
        request.num_tokens = len(request.all_token_ids)
        request.num_computed_tokens = request.num_tokens - 1
        self.snapshots.finish_request(request, not has_failed, has_failed)

    def seal(self):
        seals = self.snapshots.take_rank_jobs().seals
        shards = [(part.lease_id, part.first_row, 0, Shard()) for part in seals]
        self.snapshots.on_rank_results([RankResults(shards=shards)])
        return self.snapshots.take_offers()

    def parked(self):
        return sorted((each.num_tokens, each.reason.value) for each in self.snapshots.cache)


def new_request(name, tokens, max_tokens=50):
    return SimpleNamespace(
        request_id=name,
        all_token_ids=list(tokens),
        num_tokens=len(tokens),
        num_prompt_tokens=len(tokens),
        num_computed_tokens=0,
        max_tokens=max_tokens,
        is_prefill_chunk=False,
        num_nans_in_logits=0,
        skip_reading_external_kv=False,
    )
