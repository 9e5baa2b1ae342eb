"""`baton drain` and `baton purge`."""

import json
import time
from typing import Annotated

import typer

from baton.client import GatewayClient
from baton.commands import options
from cluster_api.errors import UserError

_POLL_SECONDS = 0.2

AdminKey = Annotated[
    str | None,
    typer.Option(
        "--admin-key", "--api-key", envvar="BATON_ADMIN_KEY", help="If the gateway wants one."
    ),
]


def register(app: typer.Typer) -> None:
    app.command()(drain)
    app.command()(purge)


def drain(
    worker: Annotated[str, typer.Argument(help="Its id, its address, or a name such as decode-0.")],
    url: options.Url = options.DEFAULT_URL,
    admin_key: AdminKey = None,
    ca_file: options.CaFile = None,
    server_name: options.ServerName = None,
    wait: Annotated[bool, typer.Option(help="Return only once the worker has left.")] = True,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait at most.")] = 120,
    as_json: options.AsJson = False,
) -> None:
    """Move a worker's streams and parked sessions elsewhere, and let it exit."""
    client, started = GatewayClient(url, admin_key, 10, ca_file, server_name), time.monotonic()
    answer = client.send("POST", "/v1/cluster/drain", json={"worker": worker})
    worker_id = answer.json()["worker_id"]
    while wait and any(each["id"] == worker_id for each in client.cluster()["workers"]):
        if time.monotonic() - started > timeout:
            raise UserError(f"{worker_id} is still draining after {timeout:g} s")
        time.sleep(_POLL_SECONDS)
    seconds = time.monotonic() - started
    if as_json:
        print(json.dumps({"worker": worker_id, "has_left": wait, "seconds": round(seconds, 2)}))
    else:
        print(f"{worker_id} left after {seconds:.1f} s" if wait else f"{worker_id} is draining")


def purge(
    url: options.Url = options.DEFAULT_URL,
    admin_key: AdminKey = None,
    ca_file: options.CaFile = None,
    server_name: options.ServerName = None,
    as_json: options.AsJson = False,
) -> None:
    """Forget every snapshot, on workers and in the pool. Running requests carry on."""
    client = GatewayClient(url, admin_key, 10, ca_file, server_name)
    worker_ids = client.send("POST", "/v1/cluster/purge").json()["worker_ids"]
    print(json.dumps({"workers": worker_ids}) if as_json else f"Purged {len(worker_ids)} workers")
