"""Discovery, cuda_compat and the NCCL check against stand-in libraries: several GPUs, and broken ones."""

import shutil
from pathlib import Path

import pytest

from harness import DUMP_ENV, STANDINS, details, finding_ids, on_standins
from machines import give_gpus

START_CUDA = "import ctypes, os; print(ctypes.CDLL('libcuda.so.1').cuInit(0), os.environ['LD_LIBRARY_PATH'])"
DRIVER = STANDINS / "driver"

pytestmark = on_standins


def launch(box, *flags, status=0, env=None):
    """Returns the report, having checked that the entrypoint ran if and only if the launch succeeded."""
    box.run("--report=report.json", *flags, box.write("w.py", DUMP_ENV), status=status, env=env)
    assert box.exists("env.0.json") == (status == 0)
    (box.directory / "env.0.json").rename(box.directory / "env.first.json") if status == 0 else None
    return box.read_json("report.json")


def test_a_machine_without_a_gpu_is_normal_even_with_a_stub_on_the_path(box):
    env = {"CUDA_VISIBLE_DEVICES": None, "LD_LIBRARY_PATH": STANDINS / "stub"}
    report = launch(box, "--nodes=2", "--strict", env=env)
    assert finding_ids(report) == finding_ids(report, "skipped") == ["health.collective_skipped"]
    assert details(report, "health")["test"] == "tcp_exchange"


def test_a_node_that_finishes_first_does_not_cut_off_one_that_is_still_reading(box):
    give_gpus(box, 2)
    assert finding_ids(launch(box, "--nodes=2", env={"STANDIN_LAGGING_RANK": 1})) == []


def test_visible_gpus_are_joined_to_nvml_by_uuid(box):
    give_gpus(box, 4)
    report = launch(box, "--nodes=1", env={"CUDA_VISIBLE_DEVICES": "3,1"})
    gpus = report["inventory"]["gpus"]
    assert [(gpu["uuid"][-2:], gpu["nvml_index"], gpu["selector"]) for gpu in gpus] == [("03", 0, "3"), ("01", 2, "1")]
    assert report["job"]["world_size"] == details(report, "health")["ranks"] == 2


@pytest.mark.parametrize(("gpus", "shares"), [(7, ["0,1", "2,3", "4,5"]), (2, ["0", "1", "0"])])
def test_local_nodes_share_out_the_gpus(box, gpus, shares):
    give_gpus(box, gpus)
    report = launch(box, "--nodes=3")
    each = len(shares[0].split(","))
    workers = [box.worker_env(node * each or "first") for node in range(3)]
    assert [env["CUDA_VISIBLE_DEVICES"] for env in workers] == shares
    assert len({env.get("NCCL_HOSTID") for env in workers}) == (3 if gpus < 3 else 1)
    assert details(report, "health")["ranks"] == 3 * each
    assert finding_ids(report) == ["launcher.gpus_idle"] * (gpus == 7)


def test_a_torchrun_command_keeps_one_worker_and_only_its_gpu_is_touched(box):
    give_gpus(box, 2)
    env = {"STANDIN_BAD_GPU": 1, "STANDIN_CONTEXT_ERROR": 214}
    assert launch(box, env=env)["findings"] == []
    report = launch(box, "--nproc-per-node=gpu", env=env, status=69)
    assert "rank 1" in report["findings"][0]["message"]


@pytest.mark.parametrize(
    ("env", "status", "finding", "severity"),
    [
        ({"STANDIN_INIT_ERROR": 802}, 69, "cuda_compat.driver_failed", "error"),
        ({"STANDIN_INIT_ERROR": 100}, 69, "cuda_compat.driver_failed", "error"),
        ({"STANDIN_INIT_CRASHES": 1}, 69, "cuda_compat.driver_failed", "error"),
        ({"STANDIN_CUDA_VERSION": 12080}, 69, "cuda_compat.driver_too_old", "error"),
        ({"CUDA_VISIBLE_DEVICES": "5"}, 0, "cuda_compat.no_visible_gpu", "warning"),
        ({"CUDA_VISIBLE_DEVICES": ""}, 0, "health.collective_skipped", "skipped"),
        ({"STANDIN_CORRUPT_RANK": 3}, 69, "health.wrong_values", "error"),
        ({"STANDIN_FAILING_RANK": 2}, 69, "health.collective_failed", "error"),
        ({"STANDIN_MIG": 1}, 0, "health.collective_skipped", "skipped"),
        ({"STANDIN_BAD_GPU": 3, "STANDIN_CONTEXT_ERROR": 2}, 0, "health.collective_skipped", "skipped"),
        ({"STANDIN_MODULE_ERROR": 222}, 0, "health.values_skipped", "skipped"),
        ({"STANDIN_HANGS_FROM_SIZE": 2, "GPULAUNCH_CHECK_TIMEOUT": 2}, 69, "health.collective_hung", "error"),
    ],
)
def test_each_fault_gets_its_finding(box, env, status, finding, severity):
    give_gpus(box, 4)
    report = launch(box, "--nodes=2", env=env, status=status)
    assert (report["findings"][0]["id"], report["findings"][0]["severity"]) == (finding, severity)
    assert finding_ids(report, "error", "warning") == ([finding] if severity != "skipped" else [])


def test_a_hang_that_neither_pairs_nor_torch_repeat_is_only_a_warning(box):
    give_gpus(box, 3)
    report = launch(box, "--nodes=3", "--check-timeout=3", env={"PROBE_STANDIN_HANGS_FROM_SIZE": 3})
    assert finding_ids(report) == finding_ids(report, "warning") == ["health.collective_hung"]


def test_every_node_exits_69_with_the_same_cause(box):
    give_gpus(box, 1)
    nodes = [
        box.start(
            "--nodes=2",
            "--rdzv-endpoint=localhost:29411",
            "--node-rank",
            rank,
            box.write("w.py", "print('ran')"),
            env={"NCCL_HOSTID": rank, "STANDIN_FAILING_RANK": 1},
        )
        for rank in (0, 1)
    ]
    for node in nodes:
        assert "NCCL says: a planted fault" in node.ends_with(69).err
        assert node.out == ""


def test_nodes_that_would_share_a_gpu_are_not_blamed_for_it(box):
    give_gpus(box, 1)
    for node in box.static_job(2, "--strict", box.write("w.py", "")):
        assert "would share a GPU" in node.ends_with(0).err


@pytest.mark.parametrize("env", [{"STANDIN_INIT_ERROR": 802}, {"STANDIN_FAILING_RANK": 0}])
def test_a_job_that_is_not_known_to_need_cuda_only_gets_a_warning(box, env):
    give_gpus(box, 2)
    env = env | {"LD_LIBRARY_PATH": f"{DRIVER}:{STANDINS / 'nccl'}"}
    assert "warning" in box.run("--nodes=2", "--no-python", "true", env=env).err


def test_a_newer_minor_cuda_than_the_drivers_is_fine(box):
    packages = give_gpus(box, 1)
    (packages / "torch" / "version.py").write_text("__version__ = '2.8.0'\ncuda = '12.9'\n")
    assert launch(box, "--strict", env={"STANDIN_CUDA_VERSION": 12000})["findings"] == []


@pytest.mark.parametrize("fault", ["stale", "stub"])
def test_a_directory_that_holds_only_a_broken_libcuda_is_left_out(box, fault):
    give_gpus(box, 1)
    env = {"LD_LIBRARY_PATH": f"/first:{STANDINS / fault}:{DRIVER}"}
    job = box.run("--strict", box.write("w.py", START_CUDA), env=env)
    assert job.out == f"0 /first:{DRIVER}\n"
    assert f"repaired the workers' library path: {STANDINS / fault}/libcuda.so.1" in job.err
    assert finding_ids(launch(box, "--no-repair", env=env, status=69), "error") == ["cuda_compat.driver_failed"]


def test_a_directory_with_other_libraries_stays_behind_links_to_the_real_driver(box):
    give_gpus(box, 1)
    mixed = box.write("lib/libneeded.so.1", "").parent
    shutil.copy(STANDINS / "stub" / "libcuda.so.1", mixed)
    env = {"LD_LIBRARY_PATH": f"{mixed}:{DRIVER}"}
    result, path = box.run(box.write("w.py", START_CUDA), env=env).out.split()
    assert (result, path.split(":")[1:]) == ("0", [str(mixed), str(DRIVER)])
    assert list((box.directory / "tmp").iterdir()) == []

    links = Path(box.run("env", "--json", env=env).json["env"]["LD_LIBRARY_PATH"]["value"].split(":")[0])
    assert (links / "libcuda.so.1").samefile(DRIVER / "libcuda.so.1")


def test_a_working_libcuda_in_front_is_left_alone(box):
    give_gpus(box, 1)
    report = launch(box, env={"LD_LIBRARY_PATH": f"{DRIVER}:{STANDINS / 'stale'}"})
    assert "LD_LIBRARY_PATH" not in report["env"]


def test_the_nccl_is_the_one_that_real_torch_loads(box):
    """Whatever is on the library path: torch's own search path comes first."""
    env = {"LD_LIBRARY_PATH": STANDINS / "nccl"}
    mapped = "import torch; print(next(l.split()[-1] for l in open('/proc/self/maps') if 'libnccl.so' in l))"
    job = box.run("--report=report.json", box.write("w.py", mapped), env=env)
    assert Path(details(box.read_json("report.json"), "cuda_compat")["nccl"]).samefile(job.out.strip())
