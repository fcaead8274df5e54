"""The health plugin on stand-in GPUs: what NVML and the kernel's log say, each GPU's own tests, and blame over NCCL."""

import subprocess
import time

import pytest

from harness import BUILD, ROOT, STANDINS, alarms, details, message, on_standins
from machines import SMALL, give_gpus, tampering_driver

pytestmark = on_standins

SECOND_NODE = {"STANDIN_ONLY_IF": "CUDA_VISIBLE_DEVICES", "STANDIN_ENDS_WITH": "1"}


def examine(box, *flags, status=0, settings="", on=(), **env):
    config = box.write("health.toml", SMALL + settings)
    return box.run("doctor", "--json", "--config", config, *flags, status=status, env=env, on=on).json


@pytest.mark.parametrize(
    ("fault", "finding", "words"),
    [
        ({"STANDIN_RECOVERY_ACTION": 2}, "gpu_needs_recovery", "needs a reboot of the node"),
        ({"STANDIN_NVML_ERROR": 16}, "gpu_needs_recovery", "needs a reset"),
        ({"STANDIN_REMAP_PENDING": 1}, "memory_failing", "until a reset"),
        ({"STANDIN_REMAP_FAILED": 1}, "memory_failing", "could not remap"),
        ({"STANDIN_ECC_ERRORS": 3}, "ecc_errors", "3 uncorrectable memory errors"),
        ({"STANDIN_CLOCK_REASONS": 0x84}, "gpu_throttled", "is slowed by the power brake"),
        ({"STANDIN_NVLINKS": 10}, "nvlink_down", "has 10 NVLinks up, and others here have 12"),
        ({"STANDIN_NVLINKS": 0}, "nvlink_down", "has 0 NVLinks up"),
        ({"STANDIN_NVLINKS": 8, "STANDIN_PCIE_CARDS": 1}, "nvlink_down", "has 8 NVLinks up"),
        (
            {"STANDIN_CLOCK_REASONS": 0x8, "STANDIN_SLEEPS": 1, "STANDIN_IDLE_CLOCK_REASONS": 0x8},
            "gpu_throttled",
            "a hardware slowdown",
        ),
        ({"STANDIN_PCIE_WIDTH": 8, "STANDIN_SLEEPS": 1}, "pcie_narrow", "x8, and could have x16"),
        ({"STANDIN_HELD_MEGABYTES": 9000, "STANDIN_HOLDER": 1, "STANDIN_MEMORY_IS_NUMA": 1}, "memory_held", "pid 1"),
        ({"STANDIN_PCIE_WIDTH": 4}, "pcie_narrow", "x4, and could have x16"),
        ({"STANDIN_HELD_MEGABYTES": 9000, "STANDIN_HOLDER": 1}, "memory_held", "9000 MiB held by pid 1 ("),
        ({"STANDIN_HELD_MEGABYTES": 9000}, "memory_held", "held by a process outside this container"),
        ({"STANDIN_SLOW_GPU": 2}, "gpu_slow", "the memory bandwidth of rank 2"),
    ],
)
def test_a_gpus_fault_is_a_warning_that_names_it(box, fault, finding, words):
    give_gpus(box, 4)
    (found,) = examine(box, STANDIN_BAD_GPU=2, **fault)["findings"]
    assert (found["id"], found["severity"]) == (f"health.{finding}", "warning")
    assert words in found["message"]
    assert "000000000002)" in found["message"]


@pytest.mark.parametrize(
    "harmless",
    [
        {"STANDIN_NVML_ERROR": 3, "STANDIN_ECC_ERRORS": 3, "STANDIN_PCIE_WIDTH": 1, "STANDIN_NVLINKS": 0},
        {"STANDIN_CLOCK_REASONS": 0x7},
        {"STANDIN_CLOCK_CHANGES_EVERY": 4},
        {"STANDIN_SLEEPS": 1},
        {"STANDIN_SLEEPS": 1, "STANDIN_IDLE_CLOCK_REASONS": 0x8},
        {"STANDIN_NVLINKS": 0, "STANDIN_PCIE_CARDS": 1},
        {"STANDIN_HELD_MEGABYTES": 9000, "STANDIN_MEMORY_IS_NUMA": 1},
        {"STANDIN_RACK": 1},
        {"STANDIN_RACK": 1, "STANDIN_FABRIC_HEALTH": 0x1AA},
        {"STANDIN_HELD_MEGABYTES": 500, "STANDIN_HOLDER": 1},
        {"STANDIN_HELD_MEGABYTES": 9000, "STANDIN_DISPLAYS": 1},
        {"STANDIN_NVML_ERROR": 15, "CUDA_VISIBLE_DEVICES": "0,1"},
    ],
)
def test_what_is_unknown_or_normal_or_not_the_jobs_is_no_finding(box, harmless):
    give_gpus(box, 4)
    assert examine(box, "--strict", STANDIN_BAD_GPU=2, **harmless)["findings"] == []


@pytest.mark.parametrize("fault", [{"STANDIN_BAD_GPU": 1, "STANDIN_NVML_ERROR": 15}, {"STANDIN_UNLISTED_GPUS": 1}])
def test_a_lost_gpu_stops_a_job_that_fails_too(box, fault):
    give_gpus(box, 2, torch_works=False)
    assert "has fallen off the bus" in message(examine(box, status=69, **fault), "health.gpu_lost")


def test_a_fabric_that_is_not_joined_is_a_warning(box):
    give_gpus(box, 1)
    assert alarms(examine(box, STANDIN_FABRIC_STATE=1)) == ["health.nvlink_fabric"]


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (0xA9, "degraded bandwidth"),
        (0xA6, "a route in recovery"),
        (0x9A, "an unhealthy route"),
        (0x6A, "a recovery from an access timeout"),
        (0x4AA, "a wrong configuration (code 4)"),
    ],
)
def test_each_fault_of_a_joined_fabric_is_named(box, mask, words):
    give_gpus(box, 1)
    report = examine(box, STANDIN_RACK=1, STANDIN_FABRIC_HEALTH=mask)
    assert message(report, "health.nvlink_fabric").endswith(f"reports {words}")


def test_the_link_of_a_gpu_that_got_no_work_is_not_judged(box):
    give_gpus(box, 1)
    assert not alarms(examine(box, STANDIN_BAD_GPU=0, STANDIN_PCIE_WIDTH=2, STANDIN_CONTEXT_ERROR=2))


@pytest.mark.parametrize(("integrated", "tested"), [(1, range(2**18, 2**18 + 1)), (0, range(900_000, 2**20))])
def test_the_full_check_leaves_most_of_an_integrated_gpus_memory_to_the_host(box, integrated, tested):
    give_gpus(box, 1)
    report = examine(box, "--check=full", "--ignore=cuda_compat.import_failed", STANDIN_INTEGRATED=integrated)
    assert details(report, "health")["gpus"][0]["memory_bytes"] in tested


def test_a_job_without_nccl_still_has_its_gpus_tested(box):
    give_gpus(box, 2)
    report = examine(box, "--strict", "--no-nccl", STANDIN_FAILING_RANK=0)
    assert message(report, "health.collective_skipped").endswith("--no-nccl was given")
    assert len(details(report, "health")["gpus"]) == 2


def test_thresholds_and_floors_are_settings(box):
    give_gpus(box, 2)
    assert not alarms(examine(box, settings="uncorrected_ecc_errors = 4", STANDIN_BAD_GPU=0, STANDIN_ECC_ERRORS=3))
    assert not alarms(examine(box, settings="least_memory_gigabytes_per_second = 200"))
    report = examine(box, settings="least_memory_gigabytes_per_second = 200", STANDIN_SLOW_GPU=1, status=69)
    assert "of rank 1" in message(report, "health.below_floor")
    assert report["findings"][0]["certainty"] == "proof"


def test_a_mig_instance_gets_its_own_tests_and_its_parents_readings(box):
    give_gpus(box, 1)
    report = examine(box, STANDIN_MIG=1, STANDIN_BAD_GPU=0, STANDIN_REMAP_FAILED=1)
    assert alarms(report) == ["health.memory_failing"]
    assert details(report, "health")["gpus"][0]["memory_bytes"] == 2**18


def test_only_a_recent_serious_xid_of_the_jobs_gpu_is_reported(box, lab):
    give_gpus(box, 2)
    now = int(time.monotonic() * 1e6)
    log = box.write(
        "kmsg",
        f"""
        4,1,1000,-;NVRM: Xid (PCI:0000:a0:00): 48, pid=1, an old one
        4,2,{now},-;NVRM: Xid (PCI:0000:a0:00): 31, pid=1, name=python, a program's own fault
        4,3,{now},-;NVRM: Xid (PCI:0000:b7:00): 79, another job's GPU
        4,4,{now},-;NVRM: Xid (PCI:0000:a1:00): 119, pid='<unknown>', Timeout
        """,
    )
    host = lab.host("a")
    host.sh(f"mount --bind {log} /dev/kmsg")
    recent = f"xid_hours = {now / 3.6e9 * 0.9}\n"
    (found,) = examine(box, settings=recent, on=host)["findings"]
    assert found["message"].startswith("the kernel logged Xid 119 for GPU 0 (")
    assert "Xid 31 for" in message(examine(box, settings=recent + "xids = [31]", on=host), "health.xid")


def test_only_the_fatal_errors_of_nvlink_5_and_of_an_nvswitch_are_reported(box, lab):
    give_gpus(box, 2)
    now = int(time.monotonic() * 1e6)
    log = box.write(
        "kmsg",
        f"""
        4,1,{now},-;NVRM: Xid (PCI:0000:a0:00): 145, RLW_RXPIPE Nonfatal XC0 i0 Link 02 (0x00000006 0x00000001)
        4,2,{now},-;NVRM: Xid (PCI:0000:a1:00): 149, pid=7, name=python, NETIR  Fatal   XC0 i0 Link 03 (0x000001c6)
        3,3,{now},-;nvidia-nvswitch1: SXid (PCI:0000:c1:00.0): 12028, Non-fatal, Link 4 egress error
        3,4,{now},-;nvidia-nvswitch2: SXid (PCI:0000:c2:00.0): 20034, Fatal, Link 5 LTSSM Fault Up
        """,
    )
    host = lab.host("a")
    host.sh(f"mount --bind {log} /dev/kmsg")
    gpu, switch = (finding["message"] for finding in examine(box, on=host)["findings"])
    assert gpu.startswith("the kernel logged Xid 149 for GPU 0 (")
    assert switch.startswith("the kernel logged the fatal SXid 20034 for an NVSwitch of this node")


@pytest.mark.parametrize(("kernel", "finding"), [("fill_memory", "bad_memory"), ("multiply", "bad_arithmetic")])
def test_one_wrong_bit_in_a_gpus_own_test_names_its_rank(box, kernel, finding):
    give_gpus(box, 3)
    driver = tampering_driver(box, STANDINS / "driver" / "libcuda.so.1")
    env = driver | SECOND_NODE | {"STANDIN_CORRUPT_ELEMENT": 77}
    assert examine(box, "--nodes=3", **env)["findings"] == []
    (found,) = examine(box, "--nodes=3", status=69, STANDIN_TAMPER_AFTER=kernel, **env)["findings"]
    assert (found["id"], found["certainty"]) == (f"health.{finding}", "proof")
    assert "rank 1 (" in found["message"]
    assert "element 77 is the first" in found["message"]


def test_the_full_check_sweeps_three_collectives_and_checks_each(box):
    give_gpus(box, 3)
    flags = ["--check=full", "--ignore=cuda_compat.import_failed"]
    sweep = details(examine(box, *flags), "health")["sweep"]
    assert [point["operation"] for point in sweep] == ["all_reduce", "all_gather", "all_to_all"] * 2
    for point, factor in zip(sweep, [4 / 3, 2 / 3, 2 / 3], strict=False):
        assert point["bus_gigabytes_per_second"] == pytest.approx(point["bytes"] / point["seconds"] * factor / 1e9)
    report = examine(box, *flags, status=69, STANDIN_CORRUPT_GATHER=2)
    assert "rank 2" in message(report, "health.wrong_values")
    assert "the all-gather had 1 of" in message(report, "health.wrong_values")


@pytest.mark.parametrize(
    ("fault", "finding", "words"),
    [
        ({"STANDIN_FREEZES": 1}, "collective_hung", "froze in the collective, and the others waited for it"),
        ({"STANDIN_FAILS_FROM_SIZE": 1}, "collective_failed", "This host fails by itself too"),
        ({"STANDIN_FAILS_FROM_SIZE": 2}, "collective_failed", "which work with others"),
    ],
)
def test_a_failed_collective_is_traced_to_its_node(box, fault, finding, words):
    give_gpus(box, 4)
    (found,) = examine(box, "--nodes=4", "--check-timeout=4", status=69, **fault, **SECOND_NODE)["findings"]
    assert (found["id"], found["node"][-2:]) == (f"health.{finding}", "#1")
    assert words in found["message"]


def test_when_every_pair_fails_no_node_is_blamed(box):
    give_gpus(box, 4)
    (found,) = examine(box, "--nodes=4", status=69, STANDIN_FAILS_FROM_SIZE=2)["findings"]
    assert found["node"] == ""
    assert "suspect the configuration" in found["message"]


@pytest.mark.parametrize("architecture", ["sm_70", "sm_90"])
def test_the_assembler_of_the_oldest_driver_accepts_the_kernels(box, architecture):
    assembler = ROOT / ".venv/cuda-12.0/nvidia/cuda_nvcc/bin/ptxas"
    if not assembler.exists():
        pytest.skip("needs CUDA 12.0's ptxas")
    output = box.directory / "kernels.cubin"
    subprocess.run([assembler, "-arch", architecture, BUILD / "kernels.ptx", "-o", output], check=True)
    assert b"check_product" in output.read_bytes()
