"""Choosing and checking RDMA devices, in a folder that is laid out as sysfs is."""

import os
import resource

import pytest

from baton.launch import rdma_checks
from cluster_api.config import load_config
from cluster_api.errors import UserError
from kv_transfer.mooncake import rdma

GID, NO_GID = "fe80:0000:0000:0000:0202:c9ff:fe00:0001", ":".join(["0000"] * 8)


class Machine:
    def __init__(self, root):
        self.root, self.num_nics = root, 0

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, place, numa_node):
        self.write(f"devices/{place}/numa_node", numa_node)
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(self.root / "devices" / place)

    def add_nic(self, name, place="", numa_node=0, state="4: ACTIVE", gid=GID, has_file=True):
        verbs, self.num_nics = f"uverbs{self.num_nics}", self.num_nics + 1
        self.link(f"class/infiniband/{name}/device", place or name, numa_node)
        self.write(f"class/infiniband/{name}/ports/1/state", state)
        self.write(f"class/infiniband/{name}/ports/1/gids/0", gid)
        self.write(f"class/infiniband/{name}/ports/1/gids/1", NO_GID)
        self.write(f"class/infiniband_verbs/{verbs}/ibdev", name)
        if has_file:
            self.write(f"dev/{verbs}")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(rdma, "SYSFS", tmp_path)
    monkeypatch.setattr(rdma, "DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(os, "environ", {})
    return Machine(tmp_path)


def config_of(**settings):
    given = {f"transfer.{name}": value for name, value in settings.items()}
    return load_config(None, {"transfer.protocol": "rdma"} | given, {})


@pytest.mark.parametrize(
    ("fault", "check", "mend"),
    [
        ({"has_file": False}, "rdma", "ask for the RDMA resource"),
        ({"state": "1: DOWN"}, "link", "is DOWN: check its cable"),
        ({"state": "2: INIT"}, "link", "start the subnet manager"),
        ({"gid": NO_GID}, "gids", "host networking or a secondary network"),
    ],
)
def test_a_device_that_cannot_work_is_refused_with_its_remedy(machine, fault, check, mend):
    machine.add_nic("bad", **fault)
    with pytest.raises(UserError, match=mend):
        rdma.require_rdma("")
    with pytest.raises(UserError, match=mend):
        rdma_checks.RDMA_CHECKS[check](config_of())
    machine.add_nic("good")
    assert rdma.require_rdma("") == rdma.require_rdma("bad, good,") == "good"
    assert "good (left out: " in rdma_checks.RDMA_CHECKS[check](config_of())
    with pytest.raises(UserError, match=mend):
        rdma_checks.RDMA_CHECKS[check](config_of(devices="bad,good"))


def test_nothing_lets_mooncake_fall_back_to_tcp(machine):
    with pytest.raises(UserError, match="no RDMA device"):
        rdma.require_rdma("")
    machine.add_nic("mlx5_0")
    with pytest.raises(UserError, match=r"names mlx5_1, but .* are mlx5_0"):
        rdma.require_rdma("mlx5_0,mlx5_1")
    rdma.require_rdma("")
    assert os.environ["MC_FORCE_HCA"] == "1"
    os.environ["MC_GID_INDEX"] = "1"
    with pytest.raises(UserError, match="no GID at index 1"):
        rdma.require_rdma("")
    os.environ["MC_FORCE_TCP"] = "0"
    with pytest.raises(UserError, match="MC_FORCE_TCP would replace it"):
        rdma.require_rdma("")


@pytest.mark.parametrize("is_loaded", [True, False])
def test_gpu_memory_is_registered_through_the_module_only_where_it_is_loaded(machine, is_loaded):
    machine.add_nic("mlx5_0")
    if is_loaded:
        machine.write("module/nvidia_peermem/version")
    rdma.require_rdma("")
    assert os.environ["WITH_NVIDIA_PEERMEM"] == str(int(is_loaded))


@pytest.mark.parametrize(
    ("place", "numa_node", "nearest"),
    [
        ("pci0/port/switch-a/gpu", 0, ["a"]),
        ("pci0/other-port/gpu", 0, ["a", "b"]),
        ("pci2/gpu", 1, ["c"]),
        ("pci3/gpu", -1, ["a", "b", "c"]),
    ],
)
def test_a_gpu_takes_the_nics_on_its_switch_or_else_on_its_node(machine, place, numa_node, nearest):
    machine.add_nic("a", "pci0/port/switch-a/nic")
    machine.add_nic("b", "pci0/port/switch-b/nic")
    machine.add_nic("c", "pci1/nic", numa_node=1)
    machine.link("bus/pci/devices/0000:1b:00.0", place, numa_node)
    chosen = rdma.nearest_devices(rdma.usable_devices(""), "0000:1b:00.0")
    assert [device.name for device in chosen] == nearest


def test_a_limit_on_locked_memory_fails_unless_the_process_may_pass_it(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 16, 1 << 16))
    monkeypatch.setattr(rdma_checks, "_has_capability", lambda _: False)
    with pytest.raises(UserError, match=r"only 64 KiB .* `ulimit -l unlimited`"):
        rdma_checks.check_locked_memory(config_of())
    monkeypatch.setattr(rdma_checks, "_has_capability", lambda _: True)
    assert "no limit" in rdma_checks.check_locked_memory(config_of())


def test_a_read_over_rdma_is_given_longer_than_mooncake_needs_to_fail_it():
    assert config_of().transfer.timeout_seconds == 8
    assert config_of(timeout_seconds=3).transfer.timeout_seconds == 3
    assert config_of(protocol="tcp").transfer.timeout_seconds == 4


@pytest.mark.engine
def test_the_doctor_reports_what_its_probe_process_says(monkeypatch):
    monkeypatch.setattr(rdma, "usable_devices", lambda names: [])
    assert "registered and read: " in rdma_checks.check_registration(config_of(protocol="tcp"))
    with pytest.raises(UserError, match="a read lane could not start"):
        rdma_checks.check_registration(config_of(devices="no-such-device"))
