"""Real GPUs, the real driver and the job's real NCCL."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from harness import STANDINS, TRAIN, details, finding_ids, message
from hosts import JOB
from machines import tampering_driver

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_real_gpu")]

TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
SECOND_NODE = {"STANDIN_ONLY_IF": "NCCL_HOSTID", "STANDIN_ENDS_WITH": "1"}
ON_GPU = "with 3 workers on cuda over nccl"


def first_on_library_path(box, directory):
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [str(directory), box.env["LD_LIBRARY_PATH"]]))}


def as_torch_loads(library):
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if library in line)


def nccl_that_torch_loads():
    return as_torch_loads("libnccl.so")


def test_three_ranks_pass_the_nccl_check_and_train_over_nccl(box):
    job = box.run("--nodes", 3, "--report=report.json", TRAIN, "--checkpoint=job.pt")
    box.spawn([sys.executable, TRAIN, "--checkpoint=alone.pt"]).ends_with(0)

    report = box.read_json("report.json")
    found = details(report, "health")
    assert report["findings"] == []
    assert (found["ranks"], found["values_checked"], found["transports"]) == (3, True, ["NET/Socket"])
    assert found["socket_interfaces"] == ["lo"]
    assert found["bus_gigabytes_per_second"] > 0
    assert Path(found["nccl"]).samefile(nccl_that_torch_loads())
    assert ON_GPU in job.out
    trained, alone = (torch.load(box.directory / name)["model"] for name in ("job.pt", "alone.pt"))
    torch.testing.assert_close(trained, alone, rtol=0, atol=1e-5)


def test_a_function_runs_on_the_gpu_and_its_results_come_back(box):
    caller = box.python("""
        import gpulaunch

        def add_ranks(scale):
            import torch, torch.distributed as dist
            dist.init_process_group("nccl")
            total = torch.tensor([scale * (dist.get_rank() + 1)], device="cuda")
            dist.all_reduce(total)
            dist.destroy_process_group()
            return total.item(), total.device.type

        print(gpulaunch.run(add_ranks, 10, nodes=2))
    """).ends_with(0)
    assert caller.out == "{0: (30, 'cuda'), 1: (30, 'cuda')}\n"
    assert "all-reduce on 2 ranks, every element right" in caller.err


def test_a_user_who_asks_for_nonblocking_nccl_gets_no_false_alarm(box):
    report = box.run("doctor", "--json", "--nodes=2", env={"NCCL_COMM_BLOCKING": 0}).json
    assert (report["findings"], details(report, "health")["ranks"]) == ([], 2)


def test_discovery_agrees_with_torch(box):
    report = box.run("doctor", "--json").json
    (gpu,) = report["inventory"]["gpus"]
    card = torch.cuda.get_device_properties(0)
    assert (gpu["uuid"], gpu["name"], gpu["compute_major"]) == (f"GPU-{card.uuid}", card.name, card.major)
    assert gpu["nvml_index"] is not None
    assert details(report, "health")["values_checked"]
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


def test_a_healthy_card_has_no_finding_in_twenty_runs(box):
    for _ in range(20):
        assert box.run("doctor", "--json", "--strict").json["findings"] == []
        box.launches.clear()


@pytest.mark.parametrize("old_driver", [0, 1])
@pytest.mark.parametrize(("kernel", "finding"), [("fill_memory", "bad_memory"), ("multiply", "bad_arithmetic")])
def test_a_flipped_bit_in_memory_or_in_a_product_names_its_rank(box, kernel, finding, old_driver):
    env = tampering_driver(box, as_torch_loads("libcuda.so")) | SECOND_NODE
    env |= {"STANDIN_CORRUPT_ELEMENT": 700_001, "STANDIN_OLD_DRIVER": old_driver}
    assert box.run("doctor", "--json", "--nodes=3", env=env).json["findings"] == []
    env["STANDIN_TAMPER_AFTER"] = kernel
    (found,) = box.run("doctor", "--json", "--nodes=3", env=env, status=69).json["findings"]
    assert found["id"] == f"health.{finding}"
    assert re.search(r"rank 1 \(.* 1 of \d+ elements wrong; element 700001 ", found["message"])


@pytest.mark.parametrize("torch_too", [True, False])
def test_a_rank_that_freezes_inside_a_collective_is_named(box, torch_too):
    # torch finds the rest of NCCL's functions in the real one.
    env = SECOND_NODE | {
        "LD_PRELOAD": f"{STANDINS / 'corrupting' / 'libnccl.so.2'} {nccl_that_torch_loads()}",
        "STANDIN_REAL_NCCL": nccl_that_torch_loads(),
        "STANDIN_FREEZES": 1,
    }
    box.write("site/sitecustomize.py", "import os; del os.environ['STANDIN_FREEZES']")
    env["PYTHONPATH"] = None if torch_too else box.directory / "site"
    report = box.run("doctor", "--json", "--nodes=3", "--check-timeout=5", env=env, status=69 * torch_too).json
    (found,) = report["findings"]
    assert (found["id"], found["node"][-2:]) == ("health.collective_hung", "#1")
    assert re.search(r"no progress for 5 s: rank 1 .* froze in the collective", found["message"])
    assert details(report, "second_opinion")["ours"]["result"] == ("hung" if torch_too else "passed")


def test_a_dead_path_stops_the_launch(box, lab):
    hosts = lab.hosts("a", "b")
    hosts[1].sh("ip rule add priority 1 sport 29400 table main; ip rule add priority 2 dport 29400 table main")
    hosts[1].sh("ip rule add priority 3 ipproto tcp to 10.1.0.1 blackhole")
    for node in [box.start("--nodes=2", *JOB, TRAIN, on=host) for host in hosts]:
        assert "[health.link_dead]" in node.ends_with(69).err


def test_the_full_check_sweeps_real_collectives(box):
    report = box.run("doctor", "--json", "--nodes=3", "--check=full", "--strict").json
    assert report["findings"] == []
    assert len(details(report, "health")["sweep"]) == 15
    assert all(gpu["teraflops"] > 0 for gpu in details(report, "health")["gpus"])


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
        found = details(box.read_json(f"{n}.json"), "health")
        assert (found["bootstrap_interface"], found["socket_interfaces"]) == (fast, [fast])


def test_topo_and_a_snapshot_find_the_real_gpu(box):
    box.run("snapshot", "saved")
    assert torch.cuda.get_device_name(0) in box.run("topo").out
    live, replayed = (box.run("topo", "--json", *flags).json["topology"] for flags in ([], ["--sysroot=saved"]))
    assert live[0]["cuda_index"] == 0
    assert live[0]["pci_address"] in [gpu["pci_address"] for gpu in replayed]


def test_the_full_check_runs_a_convolution_and_attention_and_raises_no_alarm(box):
    report = box.run("doctor", "--json", "--check=full", "--strict").json
    assert report["findings"] == []
    assert {"import torch", "convolution", "attention"} <= set(details(report, "cuda_compat", "verify")["passed"])
    assert details(report, "cuda_compat")["cudnn"] == ".".join(map(str, torch._C._cudnn.getRuntimeVersion()))


def test_the_full_check_runs_them_under_jax_too(box):
    pytest.importorskip("jax_plugins")
    # A torch without CUDA in front leaves JAX as the job's framework.
    box.write("cpu/torch/__init__.py", "")
    box.write("cpu/torch/version.py", "__version__ = '2.11.0+cpu'")
    report = box.run("doctor", "--json", "--check=full", "--strict", env={"PYTHONPATH": box.directory / "cpu"}).json
    assert {"import jax", "convolution", "attention"} <= set(details(report, "cuda_compat", "verify")["passed"])


def test_the_systems_older_cudnn_is_repaired_or_stops_the_launch(box):
    env = first_on_library_path(box, "/usr/lib/x86_64-linux-gnu")
    script = box.write(
        "conv.py",
        """
        import torch
        torch.backends.cudnn.version()
        print(torch.nn.Conv2d(3, 8, 3).cuda()(torch.ones(1, 3, 8, 8).cuda()).shape[1])
        """,
    )
    alone = box.spawn([sys.executable, script], env=env)
    if alone.process.wait() == 0:
        pytest.skip("needs a system cuDNN that is older than torch's")
    assert "cuDNN version incompatibility" in alone.err

    job = box.run(script, env=env)
    assert job.out == "8\n"
    assert re.search(
        r"repaired the workers' library path: .*built for cuDNN .*/usr/lib/x86_64-linux-gnu/libcudnn", job.err
    )
    refused = box.run("--no-repair", "--report=report.json", script, env=env, status=69)
    assert refused.out == ""
    assert "LD_LIBRARY_PATH" in message(box.read_json("report.json"), "cuda_compat.cudnn_too_old")
    full = box.run("doctor", "--json", "--check=full", "--no-repair", env=env, status=69).json
    assert "cuDNN version incompatibility" in message(full, "cuda_compat.operation_failed")
    assert "parts of another cuDNN" in box.run("--check=off", "--no-repair", script, env=env, status=1).err


@pytest.mark.parametrize(
    ("code", "error"),
    [("80,code=sm_80", 209), ("80,code=compute_80", 0), ("{0},code=sm_{0}", 0), ("{0}a,code=sm_{0}a", 0)],
)
def test_the_verdict_on_an_extensions_gpu_code_is_the_drivers_own(box, code, error):
    major, minor = torch.cuda.get_device_capability()
    if major < 9:
        pytest.skip("needs sm_90 or later")
    source = 'void need() asm("_ZTVN3c105ErrorE"); void (*keep)() = need; __global__ void k() {}\n'
    source += 'extern "C" int launch() { k<<<1, 1>>>(); return cudaGetLastError(); }\n'
    box.write("site-packages/ext/k.cu", source)
    build = [
        TOOLKIT / "bin/nvcc",
        "-shared",
        "-Xcompiler=-fPIC",
        f"-gencode=arch=compute_{code.format(10 * major + minor)}",
    ]
    box.spawn([*build, "site-packages/ext/k.cu", "-o", "site-packages/ext/k.so"]).ends_with(0)
    library = Path(torch.__file__).parent / "lib/libc10.so"
    load = f"from ctypes import *; CDLL('{library}', RTLD_GLOBAL); print(CDLL('site-packages/ext/k.so').launch())"
    assert box.spawn([sys.executable, "-c", load]).ends_with(0).out == f"{error}\n"
    report = box.run("doctor", "--json", env={"PYTHONPATH": box.directory / "site-packages"}).json
    assert "ext" in details(report, "cuda_compat")["extensions"]
    assert finding_ids(report) == ["cuda_compat.no_gpu_code"] * bool(error)
