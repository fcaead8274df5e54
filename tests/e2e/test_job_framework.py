"""Which framework and which GPUs a job is taken to use, and what is proof against it."""

import shutil

import pytest

from harness import ROOT, STANDINS, alarms, details, finding_ids, message, on_standins
from stacks import Stack, cudnn, fatbin, library

pytestmark = on_standins


@pytest.fixture
def stack(box):
    return Stack(box)


def only(report, finding_id):
    (found,) = (finding for finding in report["findings"] if finding["id"] == finding_id)
    return found


def with_device_files(box, lab, *modes):
    """A command prefix for a user who is held to these files' modes."""
    host = lab.host("a")
    for gpu, mode in enumerate(modes):
        box.write(f"dev/nvidia{gpu}", "").chmod(mode)
    host.sh(
        f"cd {box.directory}; mkdir dev/shm; for name in null urandom; do touch dev/$name; "
        "mount --bind /dev/$name dev/$name; done; mount --rbind dev /dev"
    )
    box.env["STANDIN_GPUS"] = len(modes)
    return [*host, "setpriv", "--bounding-set=-dac_override,-dac_read_search"]


def test_a_job_that_may_open_no_gpu_runs_with_a_note_unless_it_asks_for_one(box, lab, stack):
    host = with_device_files(box, lab, 0, 0)
    job = box.run("--strict", "--report=report.json", box.write("w.py", "print('ran')"), on=host)
    assert job.out == "ran\n"
    assert only(box.read_json("report.json"), "cuda_compat.gpus_denied")["severity"] == "note"
    stack.check("--nproc-per-node=gpu", on=host, status=69)


def test_no_device_is_a_fault_where_a_device_file_does_open(box, lab, stack):
    host = with_device_files(box, lab, 0o666, 0)
    assert stack.check("--strict", on=host)["inventory"]["nvidia"]["denied_nodes"] == 1
    assert alarms(stack.check(on=host, env={"STANDIN_INIT_ERROR": 100}, status=69)) == ["cuda_compat.driver_failed"]


@pytest.mark.parametrize(
    ("torch", "jax", "module", "too_old"),
    [("13.0", 12, "jax", "torch 2.11.0"), ("12.6", 13, "torch", "JAX"), ("12.6", 12, "torch", None)],
)
def test_of_two_frameworks_the_one_that_can_run_is_checked(box, stack, torch, jax, module, too_old):
    box.write(stack.packages / "torch/version.py", f"__version__ = '2.11.0'\ncuda = '{torch}'")
    # Its NCCL is built in, so only JAX has one to test.
    stack.torch().jax(jax)
    report = stack.check(env={"STANDIN_CUDA_VERSION": 12080})
    assert details(report, "cuda_compat")["module"] == module
    assert (details(report, "health")["test"] == "nccl_all_reduce") == (module == "jax")
    assert alarms(report) == ["cuda_compat.driver_too_old"] * bool(too_old)
    if too_old:
        assert message(report, "cuda_compat.driver_too_old").startswith(f"{too_old} was built for CUDA 13")


@pytest.mark.parametrize(
    ("source", "module"), [("import flax.linen", "jax"), ("# import jax", "torch"), ("import jaxtyping", "torch")]
)
def test_where_both_frameworks_can_run_the_scripts_imports_decide(box, stack, source, module):
    stack.torch().jax(13)
    box.run("--report=r.json", box.write("w.py", f"raise SystemExit\n{source}"))
    assert details(box.read_json("r.json"), "cuda_compat")["module"] == module


@pytest.mark.parametrize(("source", "status"), [("backend = 'gloo'", 0), ("backend, device = 'gloo', 'cuda'", 69)])
def test_a_broken_driver_does_not_stop_a_gloo_job_that_names_no_gpu(box, stack, source, status):
    job = box.run(box.write("w.py", source), env={"STANDIN_INIT_ERROR": 802}, status=status)
    assert "[cuda_compat.driver_failed]" in job.err


def test_a_library_that_the_all_reduce_did_not_need_lets_the_job_start_and_keeps_its_cure(box, stack):
    own = cudnn(stack.packages / "nvidia/cudnn/lib", "9.1.0")
    library(stack.packages / "nvidia/cu13/lib/libnvrtc.so.13")
    stack.torch(links=[own], rpath=own.parent, requires=["nvidia-cudnn-cu13==9.19.0.56"])
    shutil.copytree(ROOT / "tests/standins/torch", stack.packages / "torch", dirs_exist_ok=True)
    box.run("--report=r.json", box.write("w.py", ""))
    found = only(box.read_json("r.json"), "cuda_compat.cudnn_too_old")
    assert (found["severity"], found["fix"]) == ("warning", "install cuDNN 9.19.0")


def test_two_frameworks_of_which_neither_can_run_are_an_error(stack):
    report = stack.jax(13).check(env={"STANDIN_CUDA_VERSION": 12080}, status=69)
    assert only(report, "cuda_compat.driver_too_old")["severity"] == "error"


def test_a_torch_without_code_for_the_gpu_does_not_stop_a_jax_that_can_run(stack):
    report = stack.torch(code=fatbin(["sm_80"])).jax(13).check()
    assert only(report, "cuda_compat.no_gpu_code")["severity"] == "warning"
    assert details(report, "cuda_compat")["module"] == "jax"


@pytest.mark.parametrize("build", ["cuda = None", "hip = '6.4'"])
def test_a_torch_without_cuda_is_still_the_jobs_framework(box, stack, build):
    box.write(stack.packages / "torch/version.py", f"__version__ = '2.11.0'\n{build}")
    found = details(stack.check(), "cuda_compat")
    assert (found["module"], found["framework"]) == ("torch", "")


def test_an_old_card_stops_only_a_job_that_would_use_it(stack):
    stack.torch(code=fatbin(["sm_90"]))
    env = {"STANDIN_GPUS": 3, "STANDIN_OLD_GPU": 1}
    report = stack.check("--strict", "--nproc-per-node=1", env=env)
    assert only(report, "cuda_compat.no_gpu_code")["severity"] == "note"
    found = only(stack.check("--nproc-per-node=2", env=env, status=69), "cuda_compat.no_gpu_code")
    assert "is sm_61" in found["message"]
    assert found["fix"].startswith("leave it out with CUDA_VISIBLE_DEVICES=0,2, or ")


def test_a_lone_jax_worker_has_every_gpu_that_it_will_use_tested(box, stack):
    box.env["STANDIN_GPUS"] = 4
    broken = {"STANDIN_BAD_GPU": 3, "STANDIN_CONTEXT_ERROR": 214}
    report = stack.check("--nproc-per-node=1", env=broken)
    assert (report["findings"], details(report, "health")["untested_gpus"]) == ([], 3)
    box.write(stack.packages / "torch/version.py", "__version__ = '2.11.0+cpu'")
    stack.jax(13)
    assert details(stack.check("--nproc-per-node=1"), "health")["ranks"] == 4
    assert "rank 3" in message(stack.check("--nproc-per-node=1", env=broken, status=69), "health.collective_failed")
    report = stack.check("--nproc-per-node=1", env=broken | {"JAX_LOCAL_DEVICE_IDS": "1,2"})
    assert [gpu["gpu"][-1] for gpu in details(report, "health")["gpus"]] == ["1", "2"]


def test_a_sites_rule_is_proof_and_a_built_in_one_is_not(box, stack):
    stack.distribution("transformer_engine", "2.9.0")
    stack.distribution("flash_attn", "2.8.3")
    rule = '[[rule]]\nname = "ours"\nseverity = "error"\nmessage = "no"\npackages = { flash_attn = "*" }'
    box.write("site/incompatibilities/ours.toml", rule)
    report = stack.check("--site-dir=site", status=69)
    assert only(report, "cuda_compat.incompatible.ours")["certainty"] == "proof"
    assert only(report, "cuda_compat.incompatible.te_flash_attn")["certainty"] != "proof"


def test_a_fault_whose_repair_was_withheld_is_proof(box, stack):
    own = cudnn(stack.packages / "nvidia/cudnn/lib", "8.3.2")
    library(stack.packages / "nvidia/cuda_nvrtc/lib/libnvrtc.so.13")
    stack.torch(links=[own], runpath=own.parent)
    for directory, finding in [
        (cudnn(box.directory / "cluster", "8.0.3").parent, "cudnn_too_old"),
        (STANDINS / "stale", "driver_failed"),
    ]:
        report = stack.check("--no-repair", env={"LD_LIBRARY_PATH": f"{directory}:{STANDINS / 'driver'}"}, status=69)
        assert only(report, f"cuda_compat.{finding}")["certainty"] == "proof"
        assert "second_opinion" not in [check["plugin"] for check in report["checks"]]
    report = stack.check("--no-repair", env={"STANDIN_INIT_ERROR": 999}, status=69)
    assert details(report, "second_opinion")["ours"]["result"] == "failed"


def test_an_import_that_really_failed_is_proof(stack):
    report = stack.check("--check=full", status=69)
    assert finding_ids(report, "error") == ["cuda_compat.import_failed"]
    assert only(report, "cuda_compat.import_failed")["certainty"] == "proof"
