"""The scheduler's side of offering: lease the blocks, have the ranks seal them, collect offers."""

from collections.abc import Sequence

from cluster_api.keys import floor_to_chunk
from cluster_api.proto.snapshot_pb2 import BlockGroup, Offer, Shard
from kv_transfer.messages import BlockCopy, BlockIds, LateShard, RankResults
from kv_transfer.scheduler.host_slots import LentSlots
from kv_transfer.scheduler.leases import Leases


def first_offered_row(num_held_rows: int, num_tokens: int) -> int:
    """For a receiver that is thought to hold so many rows. The last part is never empty."""
    return floor_to_chunk(min(num_held_rows, num_tokens - 1))


class OfferTracker:
    """Owns the leases, and each offer until the host takes it. For the engine's thread only.

    An offer is ready only once every rank has sealed it, and only if its lease still holds.
    """

    def __init__(
        self, leases: Leases, block_sizes: Sequence[int], num_ranks: int, fingerprint: str
    ) -> None:
        self.leases, self._block_sizes, self._num_ranks = leases, block_sizes, num_ranks
        self._fingerprint = fingerprint
        self._unsent: list[Offer] = []
        self._sealing: dict[tuple[str, int], tuple[Offer, dict[int, Shard]]] = {}
        self._first_parts: dict[str, Offer] = {}
        self._on_host: dict[str, list[BlockCopy]] = {}
        """By lease, for as long as it holds."""
        self._ready: list[Offer] = []

    @property
    def is_sealing(self) -> bool:
        return bool(self._sealing)

    def offer(
        self, lease_id: str, key: bytes, num_tokens: int, rows: range, blocks: BlockIds, now: float
    ) -> None:
        """`blocks` must hold the rows, and the state with the last of them, after the next step."""
        self.leases.hold(lease_id, (block for group in blocks for block in group), now)
        self._describe(lease_id, key, num_tokens, rows, blocks)

    def offer_from_host(
        self, lease_id: str, key: bytes, rows: range, lent: LentSlots, now: float
    ) -> None:
        """`rows` end where the snapshot does."""
        self.leases.hold_elsewhere(lease_id, lent.give_back, now)
        slots: BlockIds = tuple([] for _ in self._block_sizes)
        for copy in lent.copies:
            slots[copy.group].append(copy.slots[0])
        self._on_host[lease_id] = lent.copies
        self._describe(lease_id, key, rows.stop, rows, slots)

    def _describe(
        self, lease_id: str, key: bytes, num_tokens: int, rows: range, blocks: BlockIds
    ) -> None:
        part = Offer(
            lease_id=lease_id,
            key=key,
            num_tokens=num_tokens,
            fingerprint=self._fingerprint,
            first_row=rows.start,
            end_row=rows.stop,
            groups=[
                BlockGroup(block_size=size, block_ids=ids)
                for size, ids in zip(self._block_sizes, blocks, strict=True)
            ],
        )
        self._unsent.append(part)
        self._sealing[lease_id, rows.start] = (part, {})
        self._first_parts.setdefault(lease_id, part)

    def offer_earlier(self, lease_id: str, first_row: int) -> None:
        """The rows from there to the lease's first part, whose blocks have them too."""
        first = self._first_parts.get(lease_id)
        if first is None or first_row >= first.first_row:
            self.refuse(lease_id, "the earlier rows are not on offer")
            return
        blocks = tuple(list(group.block_ids) for group in first.groups)
        rows = range(first_row, first.first_row)
        self._describe(lease_id, first.key, first.num_tokens, rows, blocks)

    def refuse(self, lease_id: str, reason: str) -> None:
        self._ready.append(Offer(lease_id=lease_id, error=reason))

    def release(self, lease_id: str) -> None:
        """A part that is not sealed yet is dropped: its blocks may be reused before it is."""
        self.leases.release(lease_id)
        self._first_parts.pop(lease_id, None)
        self._on_host.pop(lease_id, None)
        self._unsent = [part for part in self._unsent if part.lease_id != lease_id]
        self._sealing = {at: part for at, part in self._sealing.items() if at[0] != lease_id}

    def expire(self, now: float) -> list[str]:
        ended = self.leases.expire(now)
        for lease_id in ended:
            self.release(lease_id)
            self.refuse(lease_id, "the lease expired")
        return ended

    def take_seals(self) -> list[Offer]:
        seals, self._unsent = self._unsent, []
        return seals

    def list_host_blocks(self, seals: Sequence[Offer]) -> dict[str, list[BlockCopy]]:
        """For those of `seals` that are offered from the host tier."""
        lease_ids = self._on_host.keys() & {part.lease_id for part in seals}
        return {lease_id: self._on_host[lease_id] for lease_id in lease_ids}

    def on_rank_results(self, of_ranks: Sequence[RankResults]) -> None:
        for results in of_ranks:
            for lease_id, first_row, rank, shard in results.shards:
                if (lease_id, first_row) not in self._sealing:
                    continue
                part, shards = self._sealing[lease_id, first_row]
                shards[rank] = shard.finish() if isinstance(shard, LateShard) else shard
                if len(shards) == self._num_ranks:
                    part.shards.extend(shards[rank] for rank in range(self._num_ranks))
                    self._ready.append(part)
                    del self._sealing[lease_id, first_row]

    def take_offers(self) -> list[Offer]:
        offers, self._ready = self._ready, []
        return offers
