"""Tokens computed under each eviction policy, for a trace replayed through one worker's cache.

    python -m benchmarks.retention TRACE [--sessions N]

No model runs. Sessions start together and keep their recorded pauses. Sizes are K3's at TP1, with
every length divided by eight: a page holds 5,760 tokens, and a state takes three.
"""

import argparse
import json
import time
from itertools import count

from baton.bench.texts import Texts
from baton.bench.traces import load_sessions
from cluster_api.config.retention import RetentionConfig
from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.scheduler.cache import SnapshotCache
from kv_transfer.scheduler.retention import Reason, plan_cuts

SHRINK, STATE_BLOCKS, TAIL_TOKENS = 8, 3, 6
PAGE_TOKENS = 5760 // SHRINK
LADDER_TOKENS = 8192 // SHRINK
BLOCK_BYTES = 5760 * 27_648
SECONDS_PER_TURN = 10.0
LRU_HALF_LIFE = 1e-9

Turns = list[tuple[PrefixKeys, int]]
"""The keys of each turn's prompt and answer, and its prompt's length."""


def read_turns(trace: str, num_sessions: int) -> Turns:
    texts, timed = Texts(), []
    for session in load_sessions(trace, 1 / SHRINK, num_sessions):
        now = 0.0
        for turn in session.turns:
            now += turn.think_seconds + SECONDS_PER_TURN
            keys = PrefixKeys(pack_tokens(texts.tokens([*turn.prompt, turn.answer])))
            timed.append((now, keys, turn.num_prompt_tokens))
    return [(keys, length) for _, keys, length in sorted(timed, key=lambda each: each[0])]


def replay(turns: Turns, num_blocks: int, half_life: float, supersedes: bool) -> int:
    """Returns the prompt tokens computed."""
    held, ids, computed = set[int](), count(), 0
    cache = SnapshotCache(held.remove, half_life * num_blocks)
    for keys, num_prompt_tokens in turns:
        match = cache.match(keys, num_prompt_tokens - 1)
        start, pages = match.num_resumable_tokens, []
        computed += num_prompt_tokens - start
        cuts = plan_cuts(num_prompt_tokens, [num_prompt_tokens - TAIL_TOKENS], 0, LADDER_TOKENS)
        cuts.setdefault(match.num_rows, Reason.SHARED_PREFIX)
        cuts.setdefault(len(keys) - 1, Reason.ANSWER_END)
        if match.resumable:
            cache.use(match.resumable)
            pages = match.resumable.blocks[0][: start // PAGE_TOKENS]
        if supersedes:
            cache.supersede(keys, start - (start in cuts))
        for cut in sorted(cut for cut in cuts if cut > start and not cache.get(keys.at(cut))):
            pages = pages + [next(ids) for _ in range(-(-cut // PAGE_TOKENS) - len(pages))]
            blocks = pages, [next(ids) for _ in range(STATE_BLOCKS)]
            held.update(cache.park(keys, cut, blocks, cuts[cut]).block_ids())
        while len(held) > num_blocks:
            cache.evict_one(held)
    return computed


def time_operations(num_snapshots: int, num_tokens: int = 100_000) -> dict[str, float]:
    """Microseconds of CPU for one lookup and one eviction, among sessions with a shared start."""
    cache, ids = SnapshotCache(lambda _: None, 1000), count()
    shared = pack_tokens([1] * (num_tokens - 640))
    start = PrefixKeys(shared)
    for session in range(num_snapshots):
        keys = PrefixKeys(b"")
        keys._packed, keys.chain = shared, list(start.chain)
        keys.extend(pack_tokens([session] * 640))
        blocks = [next(ids) for _ in range(num_tokens // 5760 + 1)], [next(ids)]
        cache.park(keys, num_tokens - 1, blocks, Reason.ANSWER_END)
    everything = range(next(ids))
    operations = {"match": lambda: cache.match(keys, num_tokens - 1)}
    operations["evict"] = lambda: cache.evict_one(everything)
    microseconds = {}
    for name, operation in operations.items():
        started = time.process_time()
        for _ in range(50):
            operation()
        microseconds[name] = round((time.process_time() - started) / 50 * 1e6)
    return microseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--sessions", type=int, default=32)
    arguments = parser.parse_args()
    turns = read_turns(arguments.trace, arguments.sessions)
    policies = {
        "lru": (LRU_HALF_LIFE, False),
        "superseded_then_lru": (LRU_HALF_LIFE, True),
        "baton": (RetentionConfig().half_life, True),
    }
    least = replay(turns, 1 << 30, 1, False)
    print(json.dumps({"turns": len(turns), "computed_with_no_eviction": least * SHRINK}))
    for gigabytes in (20, 40, 80, 160):
        num_blocks = gigabytes * 10**9 // BLOCK_BYTES
        ratios = {n: round(replay(turns, num_blocks, *p) / least, 2) for n, p in policies.items()}
        print(json.dumps({"cache_gb": gigabytes, **ratios}))
    for num_snapshots in (100, 3000):
        print(json.dumps({"snapshots": num_snapshots, "us": time_operations(num_snapshots)}))


if __name__ == "__main__":
    main()
