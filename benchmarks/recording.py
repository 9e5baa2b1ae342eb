"""How closely a gateway's trace follows the traffic, and what it costs. No engine runs.

python -m benchmarks.recording TRACE [--scale X] [--sessions N] [--turns N]
"""

import argparse
import json
import tempfile
import time
from itertools import chain, zip_longest
from pathlib import Path

from baton.bench.texts import Texts
from baton.bench.traces import load_sessions
from baton.bench.workload import count_ideal_prefill_tokens, limit
from cluster_api.keys import pack_tokens
from cluster_api.proto.generation_pb2 import GenerateRequest
from gateway.recorder import TraceFolder, TraceHasher


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--sessions", type=int, default=300)
    parser.add_argument("--turns", type=int, default=60)
    given = parser.parse_args()
    source = limit(load_sessions(given.trace, given.scale, given.sessions), given.turns)
    turns = [*filter(None, chain(*zip_longest(*(session.turns for session in source))))]
    texts, hasher, seconds, num_bytes = Texts(), TraceHasher("secret"), 0.0, 0
    with tempfile.TemporaryDirectory() as name:
        folder = TraceFolder(Path(name), 1 << 40)
        for index, turn in enumerate(turns):
            request = GenerateRequest(
                packed_token_ids=pack_tokens(texts.tokens(turn.prompt)),
                output_token_ids=texts.tokens([turn.answer]).tolist(),
            )
            started = time.process_time()
            line = hasher.describe(request, 2 * index, 1).model_dump_json().encode() + b"\n"
            folder.append(line)
            seconds, num_bytes = seconds + time.process_time() - started, num_bytes + len(line)
        recorded = load_sessions(name)
    total = sum(turn.num_prompt_tokens for turn in turns)
    before, after = (total - count_ideal_prefill_tokens(each) for each in (source, recorded))
    result = {
        "requests": len(turns),
        "mean_prompt_tokens": total // len(turns),
        "ideal_reuse_error": f"{after / before - 1:+.2%}",
        "bytes_per_request": num_bytes // len(turns),
        "cpu_ms_per_request": round(1000 * seconds / len(turns), 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
