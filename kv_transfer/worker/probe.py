"""A rank's test read, without a model: `python -m kv_transfer.worker.probe HOST TRANSFER_JSON`.

It tries each GPU, or else host memory. Its last line is the result.
"""

import os
import sys

import torch

from cluster_api.config import Config
from cluster_api.config.transfer import TransferConfig
from cluster_api.errors import UserError
from kv_transfer.mooncake.transport import MooncakeTransport
from kv_transfer.worker.read_pool import StagedReadPool
from kv_transfer.worker.readiness import check_own_read, with_nearest_devices


def probe_device(config: TransferConfig, host: str, device: torch.device) -> str:
    try:
        config = with_nearest_devices(Config(transfer=config), device).transfer
        config = config.model_copy(update={"lanes": 1})
        lanes = StagedReadPool(config, host, device, 1 << 20)
        check_own_read(config, MooncakeTransport(config, host), lanes, device)
    except UserError as error:
        raise UserError(f"{device}: {error}") from None
    return f"{device} through {config.devices or 'every device'}"


def main(host: str, transfer_json: str) -> int:
    config = TransferConfig.model_validate_json(transfer_json)
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    try:
        done = [probe_device(config, host, device) for device in gpus or [torch.device("cpu")]]
    except UserError as error:
        print(error, flush=True)
        return 1
    print(f"registered and read: {'; '.join(done)}", flush=True)
    return 0


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # Mooncake's teardown takes a second for each lane
