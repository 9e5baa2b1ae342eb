"""The process that lists the pool: `python -m kv_transfer.pool.listing`.

The store announces neither evictions nor a member's death, and a restarted cluster knows nothing
of what it holds, so workers ask. A large pool has a million names, too many for the engine's GIL.
Each line of output is JSON: when a listing began, and its whole entries or null.
"""

import json
import signal
import sys
import time
import urllib.request
from http.client import HTTPException

from cluster_api.exits import end_with_parent
from kv_transfer.pool.names import ObjectNames

_RETRY_SECONDS = 0.5
_TIMEOUT_SECONDS = 10.0
_MAX_BUSY_SHARE = 0.01


def list_names(url: str, timeout_seconds: float = _TIMEOUT_SECONDS) -> list[str]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=timeout_seconds) as response:
        return list(response.read().decode(errors="replace").splitlines())


def _list_forever(url: str, names: ObjectNames, period_seconds: float) -> None:
    while True:
        started, cpu_started = time.monotonic(), time.process_time()
        try:
            whole = names.whole_entries(list_names(url))
            entries = [(link.num_tokens, link.key.hex(), link.parent.hex()) for link in whole]
            pause = max(period_seconds, (time.process_time() - cpu_started) / _MAX_BUSY_SHARE)
        except (OSError, HTTPException):
            entries, pause = None, _RETRY_SECONDS
        print(json.dumps([started, entries]), flush=True)
        time.sleep(pause)


if __name__ == "__main__":
    end_with_parent()
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    _list_forever(sys.argv[1], ObjectNames(**json.loads(sys.argv[2])), float(sys.argv[3]))
