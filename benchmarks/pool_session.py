"""What a session takes in the pool after many turns with pauses, on a real local cluster.

    python -m benchmarks.pool_session [--turns 30] [--pause 3] [--set pool.idle_seconds=1]

A session's bytes are those of all objects whose names descend from its prefixes. One snapshot is
what a handoff of its last prompt moves to a worker that holds none of it.
"""

import argparse
import json
import random
import secrets
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import httpx

from baton.chaos.cluster import OwnCluster
from benchmarks.pool_store import HOST, running_store
from cluster_api.exits import exit_now
from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.pool.master import MasterView
from kv_transfer.pool.mooncake import connect
from kv_transfer.pool.names import MARKER

_SMALL = "--max-model-len=8192", f"--kv-cache-memory-bytes={512 << 20}"
FIRST_TOKENS, TURN_TOKENS, ANSWER_TOKENS = 300, 30, 4
KINDS = "answers kept", "answers dropped", "chat"


class Session:
    def __init__(self, cluster: OwnCluster, kind: str, route: str) -> None:
        self._cluster, self.kind, self.route = cluster, kind, route
        self._salt, self._random = secrets.token_hex(8), random.Random(0)
        self._prompt: list[int] = []
        self._messages: list[dict[str, str]] = []
        self.chunk_keys: set[str] = set()
        self.num_tokens = 0

    def take_turns(self, num_turns: int, pause_seconds: float) -> None:
        answer: dict[str, Any] = {}
        for _ in range(num_turns):
            if answer:
                self._prompt += answer["token_ids"] if self.kind == "answers kept" else []
                text = answer.get("message", {}).get("content") or ""
                self._messages.append({"role": "assistant", "content": text})
            new = self._random.choices(range(97, 123), k=TURN_TOKENS if answer else FIRST_TOKENS)
            self._prompt += new
            self._messages.append({"role": "user", "content": bytes(new).decode()})
            body = self._ask(self._salt, self.route).json()
            answer = body["choices"][0]
            tokens = body.get("prompt_token_ids", self._prompt) + answer["token_ids"]
            self.chunk_keys |= {k.hex() for k in PrefixKeys(pack_tokens(tokens), self._salt).chain}
            self.num_tokens = len(tokens)
            time.sleep(pause_seconds)

    def measure_snapshot_bytes(self) -> int:
        return int(self._ask(secrets.token_hex(8), "disaggregated").headers["x-baton-moved-bytes"])

    def _ask(self, salt: str, route: str) -> httpx.Response:
        is_chat = self.kind == "chat"
        body = {"model": self._cluster.model, "cache_salt": salt, "return_token_ids": True}
        body |= {"max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
        body |= {"messages": self._messages} if is_chat else {"prompt": self._prompt}
        url = f"{self._cluster.url}/v1/{'chat/' * is_chat}completions"
        headers = {"x-baton-route": route}
        response = httpx.post(url, json=body, headers=headers, timeout=120, trust_env=False)
        return response.raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--pause", type=float, default=3.0)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    with running_store(2 << 30) as (address, _), tempfile.TemporaryDirectory() as folder:
        settings = (f"--set={each}" for each in (f"pool.address={address}", *options.set))
        with OwnCluster(Path(folder), [*settings, "--", *_SMALL]) as cluster:
            sessions = [Session(cluster, *c) for c in product(KINDS, ("auto", "disaggregated"))]
            with ThreadPoolExecutor(len(sessions)) as threads:
                list(threads.map(lambda s: s.take_turns(options.turns, options.pause), sessions))
            time.sleep(15)  # the directory's round trip, after which the last removals are made
            store = connect(address, HOST, "tcp", "")
            sizes = {name: store.get_size(name) for name in MasterView(address).list_names()}
            for session in sessions:
                own = [name for name in sizes if name.rpartition("/")[2] in session.chunk_keys]
                num_bytes = sum(map(sizes.pop, own))
                result = {
                    "session": session.kind,
                    "route": session.route,
                    "tokens": session.num_tokens,
                    "entries": sum(f"/{MARKER}/" in name for name in own),
                    "bytes": num_bytes,
                    "snapshots": round(num_bytes / session.measure_snapshot_bytes(), 3),
                }
                print(json.dumps(result), flush=True)
            print(json.dumps({"bytes_of_no_session": sum(sizes.values())}), flush=True)


if __name__ == "__main__":
    main()
    exit_now(0)
