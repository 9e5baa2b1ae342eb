"""An emulated machine with soft-RoCE and no network, which runs this checkout's Python."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import REPOSITORY

MACHINE = REPOSITORY / ".tools" / "rdma-machine"
ADDRESS = "192.0.2.1"

# rxe0 works. rxe1 has an interface that is down.
_INIT = """#!/busybox sh
/busybox mkdir -p /applets /proc /sys /dev /tmp /etc
/busybox --install -s /applets
export PATH=/applets
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm
for module in /modules/*; do insmod $module; done
{mounts}
for name in bin lib lib64; do ln -s usr/$name /$name; done
ln -s {root}/etc/libibverbs.d /etc/libibverbs.d
echo '127.0.0.1 localhost' > /etc/hosts
ip link set lo up
ip link add dummy1 type dummy
ip address add {address}/24 dev dummy0
ip link set dummy0 mtu 4200 up
export LD_LIBRARY_PATH={libraries} PYTHONPATH={repository} HOME=/tmp USER=root OMP_NUM_THREADS=1
{root}/usr/bin/rdma link add rxe0 type rxe netdev dummy0
{root}/usr/bin/rdma link add rxe1 type rxe netdev dummy1
{command}
poweroff -f
"""


def run_in_machine(folder, script, seconds):
    """Returns the console's text. It needs no root: the processor is emulated too."""
    if not (MACHINE / "vmlinuz").exists():
        reason = "the emulated machine is not installed: run scripts/setup-test-tools"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    root = (MACHINE / "root").resolve()
    places = (
        "usr/lib/x86_64-linux-gnu",
        "usr/lib/x86_64-linux-gnu/libibverbs",
        "lib/x86_64-linux-gnu",
    )
    libraries = ":".join(str(root / place) for place in places)
    wanted = {Path("/usr"), Path(sys.base_prefix), Path(sys.prefix), REPOSITORY, root}
    shares = sorted(path for path in wanted if wanted.isdisjoint(path.parents))
    mounts = [
        f"mkdir -p {path}; mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 s{i} {path}"
        for i, path in enumerate(map(shlex.quote, map(str, shares)))
    ]
    init = _INIT.format(
        mounts="\n".join(mounts),
        address=ADDRESS,
        root=shlex.quote(str(root)),
        libraries=shlex.quote(libraries),
        repository=shlex.quote(str(REPOSITORY)),
        command=shlex.join([sys.executable, "-u", str(script), ADDRESS]),
    )
    command = [
        root / "usr/bin/qemu-system-x86_64",
        *("-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "2048", "-nic", "none"),
        *("-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"),
        *("-L", root / "usr/share/qemu", "-L", root / "usr/share/seabios"),
        *("-kernel", MACHINE / "vmlinuz", "-initrd", _pack_initrd(folder, root, init)),
        *("-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off"),
    ]
    for index, path in enumerate(shares):
        options = "security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={path},mount_tag=s{index},{options}"]
    environment = {
        "LD_LIBRARY_PATH": libraries,
        "QEMU_MODULE_DIR": str(root / places[0] / "qemu"),
    }
    with (folder / "console.log").open("wb") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        try:
            subprocess.run(command, env=environment, timeout=seconds, **streams)
        except subprocess.TimeoutExpired:
            log.write(b"\nthe machine ran out of time\n")
    return (folder / "console.log").read_text(errors="replace")


def _pack_initrd(folder, root, init):
    tree, busybox = folder / "initrd", next(root.glob("**/bin/busybox"))
    shutil.copytree(MACHINE / "modules", tree / "modules")
    shutil.copy(busybox, tree)
    (tree / "init").write_text(init)
    (tree / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    with (folder / "initrd.cpio").open("wb") as archive:
        pack = [busybox, "cpio", "-o", "-H", "newc"]
        subprocess.run(pack, input=names.encode(), stdout=archive, cwd=tree, check=True)
    return folder / "initrd.cpio"
