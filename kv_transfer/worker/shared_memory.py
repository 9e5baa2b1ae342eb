"""Host memory that several processes on one machine map."""

import logging
import mmap
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from uuid import uuid4

import torch

from kv_transfer.worker.links import AllGather

logger = logging.getLogger(__name__)


def map_together(
    name: str, num_bytes: int, rank: int, members: Sequence[int], all_gather: AllGather
) -> mmap.mmap | None:
    """One mapping for `members`. Every rank must call it, and if one gets None, they all do."""
    # Unlike a file in /dev/shm, this has no quota of its own and goes with its processes.
    with open(os.memfd_create(f"baton-{name}-{uuid4()}"), "r+b") as own:
        own.truncate(num_bytes if rank == members[0] else 0)
        link = f"/proc/{os.getpid()}/fd/{own.fileno()}"
        link, target = all_gather((link, os.readlink(link)))[members[0]]
        mapping = None
        # Containers may have one host name, and yet not see each other's processes.
        with suppress(OSError):
            if os.readlink(link) == target:
                with open(link, "r+b") as first:
                    mapping = mmap.mmap(first.fileno(), 0)
        return mapping if all(all_gather(mapping is not None)) else None


def pin(buffer: torch.Tensor, device: torch.device, name: str) -> None:
    """For copies to and from `device`, if it is a GPU."""

    def register() -> None:
        torch.cuda.set_device(device)
        cudart = torch.cuda.cudart()
        status = cudart.cudaHostRegister(buffer.data_ptr(), len(buffer), 0)
        if status != cudart.cudaError.success:
            logger.warning("%s cannot be pinned (%s), so copies are slower", name, status)

    if device.type == "cuda":
        # CUDA keeps a failure for the thread's next kernel to raise, so this one has no next.
        pinning = threading.Thread(target=register)
        pinning.start()
        pinning.join()
