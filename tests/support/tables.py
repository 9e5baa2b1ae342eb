"""A stand-in for vLLM's block tables, which only counts pins."""

from collections import Counter

from kv_transfer.kinds import ROWS, STATE


class Tables:
    def __init__(self):
        self.block_sizes, self.kinds = [128, 128], [ROWS, STATE]
        self.pins = Counter()

    def pin(self, block_ids):
        self.pins.update(block_ids)

    def unpin(self, block_ids):
        self.pins.subtract(block_ids)
        assert min(self.pins.values(), default=0) >= 0

    def pinned(self):
        return set(+self.pins)

    def of_request(self, request_id, num_tokens):
        return list(range(100, 100 - (-num_tokens // 128))), [200]
