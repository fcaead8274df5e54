"""Discovery, gpulaunch topo and snapshots, also on descriptions of real machines where those are at hand."""

import gzip
import os
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness import ROOT, finding_ids, variables
from machines import give_gpus
from trees import Tree

CAPTURES = Path(os.environ.get("GPULAUNCH_TESTS_CAPTURES", ROOT.parent / "shared" / "captures"))
needs_captures = pytest.mark.skipif(not CAPTURES.is_dir(), reason="needs GPULAUNCH_TESTS_CAPTURES")


@pytest.fixture
def tree(box):
    return Tree(box.directory / "tree")


def topo(box, root):
    return box.run("topo", "--json", "--sysroot", root).json


def ports_of(report, *fields):
    return {
        f"{p['device']}:{p['port']}": tuple(p[field] for field in fields) for p in report["inventory"]["rdma_ports"]
    }


def unpack(tree, name, strip=0):
    subprocess.run(["tar", "xf", CAPTURES / "sysfs" / name, f"--strip-components={strip}", "-C", tree.root], check=True)
    return tree


def test_each_kind_of_interface_is_traced_to_its_port(box, tree):
    for bus in (1, 2, 3):
        tree.pci(f"pci0000:00/0000:0{bus}:00.0", "15b3:101e")
    tree.port("vf", "Ethernet", pci="0000:01:00.0").netdev("net1", pci="0000:01:00.0")
    tree.port("two", pci="0000:02:00.0").port("two", number=2)
    tree.netdev("first", pci="0000:02:00.0", dev_port=0).netdev("second", pci="0000:02:00.0", dev_id="0x1")
    tree.port("lag", "Ethernet", pci="0000:03:00.0").netdev("slave", pci="0000:03:00.0")
    tree.netdev("bond0", lower=["slave"]).netdev("a.7", lower=["bond0"])
    tree.roce("shared", "macvlan0", "10.0.0.1", first=4)
    tree.port("ipoib").write("sys/class/infiniband/ipoib/ports/1/gids/0", "fe80:0000:0000:0000:0102:0304:0506:0708")
    tree.netdev("child", type=32, address="00:" * 12 + "01:02:03:04:05:06:07:08")
    assert ports_of(topo(box, tree), "netdevs") == {
        "vf:1": (["net1"],),
        "two:1": (["first"],),
        "two:2": (["second"],),
        "lag:1": (["slave", "bond0", "a.7"],),
        "shared:1": (["macvlan0"],),
        "ipoib:1": (["child"],),
    }


def test_topo_gives_each_distance(box, tree):
    switch = "pci0000:00/0000:00:01.0/0000:01:00.0"
    tree.gpu(f"{switch}/0000:02:00.0/0000:03:00.0")
    tree.write("proc/driver/nvidia/gpus/0000:03:00.0/information", "Model: \t\t NVIDIA H100\x1b[2J\nIRQ: 1")
    places = {
        "PIX": f"{switch}/0000:02:01.0/0000:04:00.0",
        "PXB": f"{switch}/0000:02:02.0/0000:05:00.0/0000:06:00.0/0000:07:00.0",
        "PHB": "pci0000:00/0000:00:02.0/0000:08:00.0",
        "NODE": "pci0000:20/0000:20:01.0/0000:21:00.0",
        "SYS": "pci0000:80/0000:80:01.0/0000:81:00.0",
    }
    for distance, path in places.items():
        tree.pci(path, "15b3:1021", numa=int(distance == "SYS")).port(distance.lower(), pci=Path(path).name)
    (gpu,) = topo(box, tree)["topology"]
    assert (gpu["distances"], gpu["numa_node"]) == ({f"{distance.lower()}:1": distance for distance in places}, 0)
    shown = box.run("topo", "--sysroot", tree).out
    assert re.search(r"^sys:1 +0000:81:00.0 +1 +InfiniBand +400 .* active\n(.*\n)*sys:1 +SYS$", shown, re.MULTILINE)
    assert "NVIDIA H100" in shown
    assert "\x1b" not in shown


def test_topo_asks_the_driver_which_gpus_the_workers_get_and_a_replay_does_not(box, tree):
    give_gpus(box, 4)
    box.env["CUDA_VISIBLE_DEVICES"] = "3,1"
    assert [gpu["cuda_index"] for gpu in box.run("topo", "--json").json["topology"]][:2] == [0, 1]
    replayed = box.run("doctor", "--json", "--strict", "--sysroot", tree.write("dev/nvidia0")).json
    assert (replayed["inventory"]["driver"]["state"], replayed["inventory"]["gpus"]) == ("unopened", [])


def test_a_snapshot_of_this_machine_replays_and_holds_no_secret(box):
    box.run("snapshot", "saved", env={"HF_TOKEN": "hunter2", "NCCL_DEBUG": "WARN"})
    live, replayed = (box.run("env", "--json", *flags).json for flags in ([], ["--sysroot=saved"]))
    for part in ("nics", "rdma_ports", "pci", "machine", "nvidia"):
        assert replayed["inventory"][part] == live["inventory"][part]
    assert replayed["env"] == live["env"]
    saved = box.directory / "saved"
    assert box.read_json("saved/snapshot.json")["variables"] == {"NCCL_DEBUG": "WARN", "CUDA_VISIBLE_DEVICES": ""}
    assert all(path.resolve().is_relative_to(saved) for path in saved.rglob("*"))


def test_misuse_of_snapshots_is_refused_and_nothing_is_overwritten(box, tree):
    box.write("full/mine", "precious")
    assert "full is not empty" in box.run("snapshot", "full", status=2).err
    assert "cannot write the snapshot to full/mine" in box.run("snapshot", "full/mine", status=2).err
    assert (box.directory / "full/mine").read_text() == "precious"
    assert "takes one directory" in box.run("snapshot", status=2).err
    assert "gone is not a directory" in box.run("env", "--sysroot=gone", status=2).err
    assert "is not a snapshot" in box.run("topo", "--sysroot=full", status=2).err
    assert "for doctor, env and topo" in box.run("--sysroot", tree, "--no-python", "true", status=2).err
    assert "of version 2" in box.run("env", "--sysroot", tree.write("snapshot.json", '{"version": 2}'), status=2).err


@needs_captures
def test_the_h100_capture_yields_its_eight_infiniband_ports_and_not_the_bond(box, tree):
    unpack(tree, "gpud-h100-8ib-1roce.tar.gz")
    infiniband = [f"mlx5_{n}:1" for n in (0, 1, 4, 5, 6, 7, 8, 9)]
    expected = dict.fromkeys(infiniband, ("InfiniBand", 400, True)) | {"mlx5_bond_0:1": ("Ethernet", 200, True)}
    assert ports_of(topo(box, tree), "link_layer", "rate_gbps", "active") == expected
    # The capture has no uverbs entries.
    for port in expected:
        tree.grant(port.split(":")[0])
    entry = box.run("env", "--json", "--sysroot", tree).json["env"]["NCCL_IB_HCA"]
    assert entry["value"] == "=" + ",".join(infiniband)
    assert "mlx5_bond_0:1 (it is RoCE, and the job uses InfiniBand)" in entry["why"]


@needs_captures
def test_the_capture_with_a_two_port_card(box, tree):
    report = topo(box, unpack(tree, "procfs-infiniband.tar.gz"))
    assert ports_of(report, "rate_gbps", "active") == {
        "hfi1_0:1": (100, True),
        "mlx4_0:1": (40, True),
        "mlx4_0:2": (40, True),
        "mlx5_0:1": (25, True),
    }


@needs_captures
def test_the_capture_with_ipoib_also_through_a_snapshot(box, tree):
    box.run("snapshot", "--sysroot", unpack(tree, "hwloc-mlx4-ib0.tar.bz2", strip=1), "saved")
    for root in (tree, "saved"):
        report = topo(box, root)
        found = ports_of(report, "link_layer", "rate_gbps", "pci_address", "netdevs")
        assert found["mlx4_0:1"] == ("InfiniBand", 56, "0000:82:00.0", ["ib0"])
        (device,) = (entry for entry in report["inventory"]["pci"] if entry["address"] == "0000:82:00.0")
        assert (device["numa_node"], device["bridges"]) == (1, ["pci0000:80", "0000:80:02.2"])


@needs_captures
def test_the_capture_with_gpus_that_only_the_module_describes(box, tree):
    report = topo(box, unpack(tree, "hwloc-nvidiagpunumanodes.tar.bz2", strip=1))
    assert (len(report["topology"]), report["inventory"]["rdma_ports"]) == (6, [])


@needs_captures
def test_acs_away_from_the_gpus_of_a_real_server_is_no_alarm(box, tree):
    listing = gzip.decompress((CAPTURES / "listings/gpud-lspci-vvv-8xh100.txt.gz").read_bytes()).decode()
    entries = {entry.split()[0]: entry for entry in listing.strip().split("\n\n")}
    above = {
        found[1]: address for address, entry in entries.items() if (found := re.search(r"secondary=(\w\w)", entry))
    }

    def path(address):
        return f"{path(above[address[:2]]) if address[:2] in above else f'pci0000:{address[:2]}'}/0000:{address}"

    for address, entry in entries.items():
        if "3D controller: NVIDIA" in entry:
            tree.gpu(path(address))
        if "ConnectX-7" in entry.splitlines()[0]:
            tree.pci(path(address), "15b3:1021").port(f"ib{address[:2]}", pci=f"0000:{address}")
        if control := re.search(r"ACSCtl:(.*)", entry):
            tree.acs(path(address), sum(1 << bit for bit, flag in enumerate(control[1].split()) if flag.endswith("+")))
    gpus = topo(box, tree)["topology"]
    assert [list(gpu["distances"].values()).count("PIX") for gpu in gpus] == [1] * 8

    def alarms():
        return [name for name in finding_ids(box.run("env", "--json", "--sysroot", tree).json) if "acs" in name]

    assert alarms() == []
    tree.acs(Path(path(gpus[0]["pci_address"][5:])).parent, 0x1D)
    assert alarms() == ["network.acs_enabled"]


@needs_captures
def test_oracles_h100_layout_gives_sixteen_exact_ports_each_beside_a_gpu(box, tree):
    tree.dmi(chassis_asset_tag="OracleCloud.com")
    names = []

    def add(element, above, numa):
        here = f"{above}/{element.get('busid')}"
        if element.find("gpu") is not None:
            tree.gpu(here, numa=numa)
        for net in element.findall("nic/net"):
            names.append(net.get("name"))
            tree.pci(here, "15b3:1021", numa=numa)
            tree.roce(names[-1], f"rdma{len(names)}", f"10.224.{len(names)}.1", 200, pci=element.get("busid"))
        for child in element.findall("pci"):
            add(child, here, numa)

    for cpu in ElementTree.parse(CAPTURES / "nccl-topo/oci-H100-topology.xml").findall("cpu"):
        for switch in cpu.findall("pci"):
            add(switch, f"pci{switch.get('busid')[:7]}", cpu.get("numaid"))
    tree.roce("mlx5_2", "eth0", "10.1.0.1", 200)
    chosen = variables(box.run("env", "--json", "--sysroot", tree).json)["NCCL_IB_HCA"]
    assert sorted(chosen[1:].split(",")) == sorted(f"{name}:1" for name in names)
    assert len(names) == 16
    assert [list(gpu["distances"].values()).count("PIX") for gpu in topo(box, tree)["topology"]] == [2] * 8
