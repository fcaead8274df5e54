"""Two QEMU guests with Soft-RoCE, joined by a socket that leads nowhere else. They see the host's /usr, read-only."""

import shutil
import subprocess

from harness import BINARY, ROOT, wait_until

KERNEL = ROOT / "build" / "guest-kernel"
MODULES = ["virtio_pci", "virtio_net", "9pnet_virtio", "9p", "crc32_generic", "rdma_rxe", "macvlan"]

INIT = """#!/busybox sh
B=/busybox
$B mount -t proc proc /proc; $B mount -t sysfs sysfs /sys; $B mount -t devtmpfs dev /dev
$B mkdir /dev/shm; $B mount -t tmpfs shm /dev/shm
for module in /modules/*; do $B insmod $module; done
$B mount -t 9p -o trans=virtio,msize=512000,ro,cache=loose usr /usr
$B mount -t 9p -o trans=virtio,msize=512000 share /share
$B cp /share/gpulaunch /tmp
$B hostname guest$NODE; $B ip link set lo up; $B ip address add 10.72.1.$NODE/24 dev eth0; $B ip link set eth0 up
export PATH=/tmp:/usr/sbin:/usr/bin HOME=/tmp
rdma link add rxe0 type rxe netdev eth0
bash -e /share/script.sh >/share/log.$NODE 2>&1
$B poweroff -f
"""


def make_initrd(directory, release):
    for name in ("modules", "usr", "etc", "proc", "sys", "dev", "tmp", "share"):
        (directory / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (directory / name).symlink_to(f"usr/{name}")
    shutil.copy("/bin/busybox", directory)
    shutil.copy("/etc/ld.so.cache", directory / "etc")
    shutil.copytree("/etc/libibverbs.d", directory / "etc/libibverbs.d")
    loads = subprocess.check_output(
        ["modprobe", "-a", "-d", KERNEL, "-S", release, "--show-depends", *MODULES], text=True
    )
    files = dict.fromkeys(line.split()[1] for line in loads.splitlines() if line.startswith("insmod"))
    for place, file in enumerate(files):
        shutil.copy(file, directory / "modules" / f"{place:03}-{file.rpartition('/')[2]}")
    (directory / "init").write_text(INIT)
    (directory / "init").chmod(0o755)
    subprocess.run("find . | cpio -o -H newc --quiet >../initrd.cpio", shell=True, cwd=directory, check=True)


def run_in_guests(box, script):
    """Runs it in both, with NODE set to 1 or 2. Returns the directory that they see as /share."""
    (release,) = (path.name for path in (KERNEL / "lib/modules").iterdir())
    make_initrd(box.directory / "initrd", release)
    share = box.write("share/script.sh", script).parent
    shutil.copy(BINARY, share)
    guests = []
    for node in (1, 2):
        options = {
            "-accel": "tcg",
            "-cpu": "max",
            "-m": 1024,
            "-display": "none",
            "-serial": "stdio",
            "-kernel": KERNEL / "boot" / f"vmlinuz-{release}",
            "-initrd": "initrd.cpio",
            "-append": f"console=ttyS0 quiet panic=-1 no_timer_check mitigations=off NODE={node}",
            "-netdev": f"stream,id=wire,server={'on' if node == 1 else 'off'},addr.type=unix,addr.path=wire",
            "-device": f"virtio-net-pci,netdev=wire,romfile=,mac=52:54:00:72:00:0{node}",
        }
        command = [
            "qemu-system-x86_64",
            "-nodefaults",
            "-no-reboot",
            *(word for pair in options.items() for word in pair),
        ]
        command += ["-virtfs", "local,path=/usr,mount_tag=usr,security_model=none,readonly=on"]
        command += ["-virtfs", "local,path=share,mount_tag=share,security_model=none"]
        guests.append(box.spawn(command))
        wait_until(lambda: box.exists("wire") or not guests[0].running, "the first guest's socket")
    for guest in guests:
        guest.ends_with(0, patience=900)
    return share
