"""Real GPUs, the real driver and the job's real NCCL."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from harness import STANDINS, TRAIN, finding_ids
from hosts import JOB

pytestmark = pytest.mark.gpu

TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
ON_GPU = "with 3 workers on cuda over nccl"


@pytest.fixture(autouse=True)
def one_real_gpu(box):
    box.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    box.env["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH")
    yield
    for launch in box.launches:
        print(f"\n$ {' '.join(launch.process.args)}\n{launch.err}{launch.out[:1500]}")


def first_on_library_path(box, directory):
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [str(directory), box.env["LD_LIBRARY_PATH"]]))}


def nccl_that_torch_loads():
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libnccl.so" in line)


def health_details(report):
    return next(check["details"] for check in report["checks"] if check["plugin"] == "health")


def test_three_ranks_pass_the_nccl_check_and_train_over_nccl(box):
    job = box.run("--nodes", 3, "--report=report.json", TRAIN, "--checkpoint=job.pt")
    box.spawn([sys.executable, TRAIN, "--checkpoint=alone.pt"]).ends_with(0)

    report = box.read_json("report.json")
    details = health_details(report)
    assert report["findings"] == []
    assert (details["ranks"], details["values_checked"], details["transports"]) == (3, True, ["NET/Socket"])
    assert details["socket_interfaces"] == ["lo"]
    assert details["bus_gigabytes_per_second"] > 0
    assert Path(details["nccl"]).samefile(nccl_that_torch_loads())
    assert ON_GPU in job.out
    trained, alone = (torch.load(box.directory / name)["model"] for name in ("job.pt", "alone.pt"))
    torch.testing.assert_close(trained, alone, rtol=0, atol=1e-5)


def test_a_user_who_asks_for_nonblocking_nccl_gets_no_false_alarm(box):
    report = box.run("doctor", "--json", "--nodes=2", env={"NCCL_COMM_BLOCKING": 0}).json
    assert (report["findings"], health_details(report)["ranks"]) == ([], 2)


def test_discovery_agrees_with_torch(box):
    report = box.run("doctor", "--json").json
    (gpu,) = report["inventory"]["gpus"]
    card = torch.cuda.get_device_properties(0)
    assert (gpu["uuid"], gpu["name"], gpu["compute_major"]) == (f"GPU-{card.uuid}", card.name, card.major)
    assert gpu["nvml_index"] is not None
    assert health_details(report)["values_checked"]
    assert report["findings"] == []

    hidden = box.run("doctor", "--json", env={"CUDA_VISIBLE_DEVICES": ""}).json
    assert hidden["inventory"]["gpus"] == []
    assert finding_ids(hidden, "error", "warning") == []


@pytest.mark.parametrize(("rank", "element"), [(1, 5_000_001), (2, 8 * 2**20 - 1), (-1, 0)])
def test_one_flipped_bit_in_the_result_fails_the_check(box, rank, element):
    env = {
        "LD_PRELOAD": STANDINS / "corrupting" / "libnccl.so.2",
        "STANDIN_REAL_NCCL": nccl_that_torch_loads(),
        "STANDIN_CORRUPT_RANK": rank,
        "STANDIN_CORRUPT_ELEMENT": element,
    }
    planted = rank >= 0
    job = box.run("--nodes", 3, box.write("mark.py", "open('ran', 'w')"), env=env, status=69 if planted else 0)
    assert box.exists("ran") != planted
    blamed = re.findall(r"gave rank (\d+) .* 1 of 8388608 elements wrong; element (\d+)", job.err)
    assert blamed == ([(str(rank), str(element))] if planted else [])


def test_a_stale_compat_directory_is_repaired(box):
    env = first_on_library_path(box, TOOLKIT / "compat")
    start_cuda = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    if box.spawn([sys.executable, "-c", start_cuda], env=env).ends_with(0).out != "803\n":
        pytest.skip("needs a compat directory that is older than the driver")

    job = box.run("--nodes", 3, TRAIN, env=env)
    assert ON_GPU in job.out
    assert re.search(r"repaired the workers' library path: \S+/compat/libcuda.so.1.*803", job.err)
    refused = box.run("--nodes", 3, "--no-repair", TRAIN, env=env, status=69)
    assert refused.out == ""
    assert "--ignore cuda_compat.driver_failed" in refused.err


def test_the_toolkits_stub_is_repaired(box):
    stub = TOOLKIT / "lib64" / "stubs" / "libcuda.so"
    if not stub.exists():
        pytest.skip("needs the CUDA toolkit's stub")
    # Beside another library, so that the directory has to stay on the path.
    directory = box.write("lib/libother.so", "").parent
    (directory / "libcuda.so.1").symlink_to(stub)
    job = box.run("--nodes", 3, TRAIN, "--steps=5", env=first_on_library_path(box, directory))
    assert ON_GPU in job.out
    assert "is the toolkit's stub" in job.err


def test_an_nccl_that_cannot_start_stops_the_launch_with_its_own_words(box):
    job = box.run("--nodes", 3, TRAIN, env={"NCCL_NET": "NoSuchTransport"}, status=69)
    assert job.out == ""
    assert re.search(r"ncclCommInitRank gave error.*NCCL says: .*(NET plugin|NoSuchTransport)", job.err)


@pytest.mark.parametrize(("slow", "fast"), [("eth0", "net1"), ("net1", "eth0")])
def test_nccl_reports_the_interface_that_the_network_plugin_chose(box, lab, slow, fast):
    hosts = [lab.host(name) for name in ("pod1", "pod2", "pod3")]
    for number, name in enumerate(["eth0", "net1"], 1):
        lab.wire(hosts, name, f"10.{number}.0.{{}}/24", rate="100mbit" if name == slow else None)
    nodes = [
        box.start("--nodes=3", *JOB, f"--report={n}.json", TRAIN, "--steps=20", on=host, env={"NCCL_DEBUG": "INFO"})
        for n, host in enumerate(hosts)
    ]
    for n, node in enumerate(nodes):
        assert set(re.findall(r"NET/Socket : Using \[0\](\w+):\S+$", node.ends_with(0).out, re.MULTILINE)) == {fast}
        details = health_details(box.read_json(f"{n}.json"))
        assert (details["bootstrap_interface"], details["socket_interfaces"]) == (fast, [fast])


def test_topo_and_a_snapshot_find_the_real_gpu(box):
    box.run("snapshot", "saved")
    assert torch.cuda.get_device_name(0) in box.run("topo").out
    live, replayed = (box.run("topo", "--json", *flags).json["topology"] for flags in ([], ["--sysroot=saved"]))
    assert live[0]["cuda_index"] == 0
    assert live[0]["pci_address"] in [gpu["pci_address"] for gpu in replayed]
