"""Machines as the kernel would describe them, for --sysroot or to mount on a test host."""

import ipaddress
import os
import struct
from pathlib import Path

EMPTY_GID = "0000:0000:0000:0000:0000:0000:0000:0000"


def gid_text(address):
    ip = ipaddress.ip_address(address)
    packed = ip.packed if ip.version == 6 else bytes(10) + b"\xff\xff" + ip.packed
    return packed.hex(":", 2)


def usual_gids(netdev, address, first=0):
    """What an interface with one address gives its port: link-local v1 and v2, then its own v1 and v2."""
    entries = [("fe80::1", 1), ("fe80::1", 2), (address, 1), (address, 2)]
    return {first + place: (entry, version, netdev) for place, (entry, version) in enumerate(entries)}


class Tree:
    def __init__(self, root):
        self.root = Path(root)
        self.devices = 0
        for directory in ("sys/class/infiniband", "dev/infiniband"):
            (self.root / directory).mkdir(parents=True, exist_ok=True)

    def __str__(self):
        return str(self.root)

    def write(self, path, content=""):
        file = self.root / str(path).lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        return self

    def link(self, path, target):
        link = self.root / path
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(os.path.relpath((self.root / target).resolve(), link.parent))

    def dmi(self, **fields):
        for name, value in fields.items():
            self.write(f"sys/class/dmi/id/{name}", value)
        return self

    def pci(self, path, identity, kind="0x020000", numa=0):
        """`path` runs from the host bridge, as in pci0000:00/0000:00:01.0/0000:01:00.0."""
        vendor, device = identity.split(":")
        for name, value in {"vendor": f"0x{vendor}", "device": f"0x{device}", "class": kind, "numa_node": numa}.items():
            self.write(f"sys/devices/{path}/{name}", value)
        self.write(f"sys/devices/{path}/driver/bind")
        self.link(f"sys/bus/pci/devices/{Path(path).name}", f"sys/devices/{path}")
        return self

    def gpu(self, path, identity="10de:2330", numa=0):
        return self.pci(path, identity, "0x030200", numa)

    def acs(self, bridge, control):
        """Behind another capability, as on real switches. Control bit 2 redirects requests, and bit 3 completions."""
        config = bytearray(4096)
        struct.pack_into("<I", config, 0x100, 0x0001 | 1 << 16 | 0x170 << 20)
        struct.pack_into("<IHH", config, 0x170, 0x000D | 1 << 16, 0x1F, control)
        return self.write(f"sys/devices/{bridge}/config", bytes(config))

    def netdev(self, name, pci=None, lower=(), **attributes):
        for attribute, value in ({"type": 1, "mtu": 1500} | attributes).items():
            self.write(f"sys/class/net/{name}/{attribute}", value)
        if pci:
            self.link(f"sys/class/net/{name}/device", f"sys/bus/pci/devices/{pci}")
        for other in lower:
            self.link(f"sys/class/net/{name}/lower_{other}", f"sys/class/net/{other}")
        return self

    def grant(self, device, node=True):
        self.write(f"sys/class/infiniband_verbs/uverbs{self.devices}/ibdev", device)
        if node:
            self.write(f"dev/infiniband/uverbs{self.devices}")
        self.devices += 1

    def port(self, device, layer="InfiniBand", rate=400, *, number=1, gids=None, pci=None, granted=True, **attributes):
        """`gids` maps a slot to its address, RoCE version and interface. Other slots are empty and have no type."""
        port = f"sys/class/infiniband/{device}/ports/{number}"
        usual = {"state": "4: ACTIVE", "link_layer": layer, "rate": f"{rate} Gb/sec (4X)", "lid": 1}
        for name, value in (usual | attributes).items():
            self.write(f"{port}/{name}", value)
        for slot in range(16) if gids is not None else ():
            self.write(f"{port}/gids/{slot}", gid_text(gids[slot][0]) if slot in gids else EMPTY_GID)
            (self.root / port / "gid_attrs").mkdir(exist_ok=True)
        for slot, (_, version, netdev) in (gids or {}).items():
            self.write(f"{port}/gid_attrs/types/{slot}", "RoCE v2" if version == 2 else "IB/RoCE v1")
            self.write(f"{port}/gid_attrs/ndevs/{slot}", netdev)
        if pci:
            self.link(f"sys/class/infiniband/{device}/device", f"sys/bus/pci/devices/{pci}")
        if number == 1:
            self.grant(device, granted)
        return self

    def roce(self, device, netdev, address, rate=400, first=0, **options):
        return self.port(device, "Ethernet", rate, gids=usual_gids(netdev, address, first), **options)

    def mount_on(self, host):
        """Makes these the host's own RDMA devices. Its interfaces stay as they are."""
        self.write("dev/null").write("dev/shm/keep").write("dev/urandom")
        (self.root / "real").mkdir()
        (self.root / "sys/class/net").symlink_to(self.root / "real/class/net")
        host.sh(
            f"cd {self.root}; mount -t sysfs sysfs real; mount --bind sys/class /sys/class; "
            "mount --bind /dev/null dev/null; mount --bind /dev/urandom dev/urandom; mount --rbind dev /dev"
        )
