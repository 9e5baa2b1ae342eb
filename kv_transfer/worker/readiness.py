"""What a rank settles about its transport before its worker is ready."""

from typing import Any

import torch
from torch import Tensor

from cluster_api.config import Config
from cluster_api.config.transfer import TransferConfig
from cluster_api.errors import UserError
from kv_transfer.mooncake import rdma
from kv_transfer.mooncake.transport import MooncakeTransport, TransferError
from kv_transfer.worker.read_pool import StagedReadPool
from kv_transfer.worker.reads import Read

_PROBE_BYTES = 1 << 16  # the smallest window


def with_nearest_devices(config: Config, device: torch.device) -> Config:
    """With RDMA on a GPU, keep only the NICs nearest to it: Mooncake runs threads for each NIC."""
    transfer = config.transfer
    if transfer.protocol != "rdma" or device.type != "cuda" or not transfer.nearest_devices:
        return config
    gpu: Any = torch.cuda.get_device_properties(device)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    nearest = rdma.nearest_devices(rdma.usable_devices(transfer.devices), address)
    transfer = transfer.model_copy(update={"devices": ",".join(nic.name for nic in nearest)})
    return config.model_copy(update={"transfer": transfer})


def check_own_read(
    config: TransferConfig, server: MooncakeTransport, lanes: StagedReadPool, device: torch.device
) -> None:
    """Read known bytes from this rank's own server, as a peer would. Raises UserError."""
    if config.protocol == "nvlink_intra":
        return  # it is CUDA IPC, and a process cannot open a handle of its own
    generator = torch.Generator().manual_seed(0)
    expected = torch.randint(256, (_PROBE_BYTES,), generator=generator, device="cpu").byte()
    probe = expected.to(device, copy=True)
    server.register(probe.data_ptr(), _PROBE_BYTES)

    def compare(staged: Tensor) -> None:
        if not torch.equal(staged.cpu(), expected):
            raise TransferError("the bytes arrived changed")

    try:
        read = Read.of_range(server.endpoint, probe.data_ptr(), _PROBE_BYTES)
        lanes.submit(read, compare).result()
    except TransferError as error:
        raise UserError(
            f"a test read over {config.protocol} failed ({error}): check that this worker can "
            "reach its own address, and run `baton doctor`"
        ) from None
    finally:
        server.unregister(probe.data_ptr())
