"""This machine's RDMA devices, as the kernel lists them, and Mooncake's settings for them.

Mooncake starts on TCP without a word when it finds no device that it can use.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv6Address
from pathlib import Path

from cluster_api.errors import UserError

logger = logging.getLogger(__name__)

SYSFS, DEVICE_FILES = Path("/sys"), Path("/dev/infiniband")
_OTHER_TRANSPORTS = ("MC_FORCE_TCP", "MC_INTRANODE_NVLINK", "MC_FORCE_MNNVL")


@dataclass(frozen=True)
class RdmaDevice:
    """Each `*_problem` says what is wrong and how to mend it, or is empty."""

    name: str

    @property
    def folder(self) -> Path:
        return SYSFS / "class/infiniband" / self.name

    @property
    def problem(self) -> str:
        return self.access_problem or self.port_problem or self.gid_problem

    @property
    def access_problem(self) -> str:
        for verbs in (SYSFS / "class/infiniband_verbs").glob("uverbs*"):
            if _read(verbs / "ibdev") != self.name:
                continue
            if os.access(DEVICE_FILES / verbs.name, os.R_OK | os.W_OK):
                return ""
            return (
                f"{self.name} cannot be opened: give this process {DEVICE_FILES / verbs.name} "
                "(in a pod, ask for the RDMA resource)"
            )
        return f"{self.name} has no verbs device: run `modprobe ib_uverbs` on the host"

    @property
    def port_problem(self) -> str:
        state = _read(self._port / "state").rpartition(" ")[2]
        if state == "ACTIVE":
            return ""
        mend = "start the subnet manager" if state == "INIT" else "check its cable and interface"
        return f"port {self._port.name} of {self.name} is {state or 'missing'}: {mend}"

    @property
    def gid_problem(self) -> str:
        """RoCE takes its GIDs from the addresses of an interface in this network namespace."""
        index = os.environ.get("MC_GID_INDEX") or os.environ.get("NCCL_IB_GID_INDEX") or ""
        is_chosen = index.isdigit()
        gids = map(_read, (self._port / "gids").glob(index if is_chosen else "*"))
        if any(gid and int(IPv6Address(gid)) % (1 << 64) for gid in gids):
            return ""
        if is_chosen:
            return f"{self.name} has no GID at index {index}: correct or unset MC_GID_INDEX"
        return (
            f"{self.name} has no GID: give its interface an IP address (a pod needs host "
            "networking or a secondary network)"
        )

    @property
    def _port(self) -> Path:
        return self.folder / "ports" / os.environ.get("MC_IB_PORT", "1")


def find_devices(names: str) -> list[RdmaDevice]:
    """Those of `transfer.devices`, or all. Raises UserError for a name that does not exist."""
    present = sorted(path.name for path in (SYSFS / "class/infiniband").glob("*"))
    if not present:
        raise UserError(
            "transfer.protocol is rdma, but this machine has no RDMA device: load the NIC's "
            "driver, or set transfer.protocol to tcp"
        )
    wanted = [name for part in names.split(",") if (name := part.strip())]
    if unknown := [name for name in wanted if name not in present]:
        raise UserError(
            f"transfer.devices names {', '.join(unknown)}, but this machine's RDMA devices are "
            f"{', '.join(present)}"
        )
    return [RdmaDevice(name) for name in wanted or present]


def usable_devices(names: str) -> list[RdmaDevice]:
    """Of `find_devices`, those that can carry a read. Raises UserError if none can."""
    problems = {device: device.problem for device in find_devices(names)}
    if all(problems.values()):
        raise UserError(f"no RDMA device can be used: {'; '.join(problems.values())}")
    if names:
        for problem in filter(None, problems.values()):
            logger.warning("doing without an RDMA device: %s", problem)
    return [device for device, problem in problems.items() if not problem]


def nearest_devices(devices: Sequence[RdmaDevice], pci_address: str) -> list[RdmaDevice]:
    """Those that share the most PCI bridges with that device, and then its NUMA node."""
    gpu = (SYSFS / "bus/pci/devices" / pci_address).resolve()

    def closeness(device: RdmaDevice) -> tuple[int, bool]:
        nic = (device.folder / "device").resolve()
        num_shared = len(Path(os.path.commonpath([gpu, nic])).parts)
        return num_shared, _read(nic / "numa_node") == _read(gpu / "numa_node")

    best = max(map(closeness, devices))
    return [device for device in devices if closeness(device) == best]


def has_peer_memory_module() -> bool:
    return any((SYSFS / "module" / name).exists() for name in ("nvidia_peermem", "nv_peer_mem"))


def require_rdma(names: str) -> str:
    """Make Mooncake use RDMA or fail. Call before it is loaded. Returns the devices to give it."""
    if forced := [name for name in _OTHER_TRANSPORTS if name in os.environ]:
        raise UserError(f"transfer.protocol is rdma, but {forced[0]} would replace it: unset that")
    devices = usable_devices(names)
    os.environ["MC_FORCE_HCA"] = "1"
    # One thread both posts and polls. Every lane has its own, so a rank still has several.
    os.environ.setdefault("MC_WORKERS_PER_CTX", "1")
    # Without the module, GPU memory is registered through DMA-BUF.
    os.environ.setdefault("WITH_NVIDIA_PEERMEM", str(int(has_peer_memory_module())))
    return ",".join(device.name for device in devices)


def _read(path: Path) -> str:
    """Empty if it cannot be read, as an unused GID cannot."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
