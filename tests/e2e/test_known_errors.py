"""A worker's own error, with its cause and cure from the catalogue; and what restarts and logs say of it."""

import os
import re
import signal

import pytest

from harness import finding_ids
from machines import give_gpus

HOST = os.uname().nodename


def diagnose(box, body, *flags, status=1, **options):
    job = box.run(*flags, "--report=report.json", box.script(body), status=status, **options)
    return job, box.read_json("report.json")["failure"]["diagnosis"] or {"id": None}


def test_more_workers_than_gpus_get_a_warning_and_then_both_counts(box):
    give_gpus(box, 1)
    body = "if rank > 0: raise RuntimeError('CUDA error: invalid device ordinal')"
    job, diagnosis = diagnose(box, body, "--nproc-per-node=4")
    assert "this node has 4 workers and 1 GPU [launcher.too_few_gpus]" in job.err
    assert (diagnosis["id"], diagnosis["evidence"]) == ("cuda.too_few_gpus", [f"{HOST} has 4 workers and 1 GPU"])
    assert "--nproc-per-node" in diagnosis["cure"]
    assert "launcher.too_few_gpus" in finding_ids(box.run("doctor", "--json", "--nproc-per-node=4").json, "warning")
    for twin in (["--nproc-per-node=1"], ["--nodes=3"], ["--nproc-per-node=4", "--no-nccl"]):
        box.run("--strict", *twin, box.write("quiet.py", "'cuda'"))


@pytest.mark.parametrize(
    "words", ["Duplicate GPU detected : rank 0 and rank 1", "Multiple Ranks are using the same GPU"]
)
def test_two_ranks_on_one_of_two_gpus_are_the_scripts_choice(box, words):
    give_gpus(box, 2)
    _, diagnosis = diagnose(box, f"raise RuntimeError('NCCL error\\nLast error:\\n{words}')", "--nproc-per-node=2")
    assert diagnosis["id"] == "cuda.same_gpu"
    assert "set_device" in diagnosis["cure"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("device", "ranks"), [("int(os.environ['LOCAL_RANK'])", {1}), ("0", {0, 1})], ids=["ordinal", "duplicate"]
)
def test_two_workers_on_the_one_real_gpu(box, one_real_gpu, device, ranks):
    body = f"""
        import torch, torch.distributed as dist
        torch.cuda.set_device({device})
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device="cuda"))
    """
    _, diagnosis = diagnose(box, body, "--nproc-per-node=2")
    assert (diagnosis["id"], diagnosis["confidence"]) == ("cuda.too_few_gpus", "certain")
    assert box.read_json("report.json")["failure"]["rank"] in ranks


@pytest.mark.parametrize(("before", "after"), [(224, 0), (224, 32), (0, 32), (32, 4000)])
def test_a_kernels_assertions_may_come_on_either_side_of_the_traceback(box, before, after):
    # As torch 2.11 prints it.
    assertion = (
        "/pytorch/aten/src/ATen/native/cuda/IndexKernelUtils.cu:16: vectorized_gather_kernel: block: [27,0,0], thread: "
        '[{},0,0] Assertion `ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"` failed.'
    )
    body = f"""
        import atexit
        def fail_in(threads): sys.stderr.writelines({assertion!r}.format(thread) + "\\n" for thread in range(threads))
        fail_in({before}); atexit.register(fail_in, {after})
        raise RuntimeError("CUDA error: device-side assert triggered")
    """
    job, diagnosis = diagnose(box, body)
    (quoted,) = diagnosis["evidence"]
    assert (diagnosis["id"], quoted in map(assertion.format, range(4000))) == ("cuda.device_assert", True)
    # So many leave no traceback in the end of the output that is kept.
    assert ("gpulaunch:   | RuntimeError: CUDA error" in job.err) == (after < 4000)


@pytest.mark.gpu
def test_a_real_device_side_assert_is_shown_with_its_assertion(box, one_real_gpu):
    body = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device="cuda"))
        tokens = torch.full((4096,), 10 * rank, device="cuda")
        dist.all_reduce(torch.nn.Embedding(10, 64, device="cuda")(tokens).detach().cpu().cuda())
        torch.cuda.synchronize()
    """
    box.start("--nodes=2", "--report=report.json", box.script(body)).process.wait(240)
    failure = box.read_json("report.json")["failure"]
    assert (failure["rank"], failure["diagnosis"]["id"]) == (1, "cuda.device_assert")
    assert re.search("Assertion `.*` failed", failure["diagnosis"]["evidence"][0])


def test_a_segfault_gives_its_python_stack(box):
    job, _ = diagnose(box, "import ctypes\ndef read():\n    ctypes.string_at(0)\nread()", status=139)
    assert 'worker.py", line 12 in read\ngpulaunch:   |     ctypes.string_at(0)\n' in job.err


@pytest.mark.parametrize(("size", "cause"), [("64m", "system.shm_full"), ("1g", "system.mapped_file")])
def test_sigbus_is_blamed_on_dev_shm_only_when_that_is_small(box, lab, size, cause):
    host = lab.host("a")
    host.sh(f"mount -t tmpfs -o size={size} tmpfs /dev/shm")
    body = """
        import mmap
        with open("/dev/shm/data", "w+b") as file:
            file.truncate(100 << 20)
            memory = mmap.mmap(file.fileno(), 0)
            memory[::4096] = bytes(25600)
            file.truncate(0)
            memory[0]
    """
    job, diagnosis = diagnose(box, body, status=135, on=host)
    assert diagnosis["id"] == cause
    assert ("/dev/shm on a has 64 MiB, with 0 MiB free" in job.err and "--shm-size" in job.err) == (size == "64m")


def test_a_failed_save_names_the_full_file_system(box, lab):
    host = lab.host("a")
    host.sh(f"mkdir {box.directory}/out; mount -t tmpfs -o size=1m tmpfs {box.directory}/out")
    body = f"import torch; torch.save(torch.ones(1 << 20), '{box.directory}/out/model.pt')"
    _, diagnosis = diagnose(box, body, on=host)
    assert diagnosis["id"] == "system.disk_full"
    assert f"{box.directory}/out on a has 1 MiB, with 0 MiB free" in diagnosis["evidence"][0]


LOADER_KILL = """
    import torch
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 1
        def __getitem__(self, index): kill()
    list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
"""


@pytest.mark.parametrize("kills", [0, 1])
@pytest.mark.parametrize(("victim", "status"), [("\n    kill()", 137), (LOADER_KILL, 1)], ids=["rank", "loader"])
def test_memory_is_named_with_its_figures_when_the_kernel_has_killed(box, lab, victim, status, kills):
    host = lab.host("a")
    host.sh(f"mount --bind {box.write('vmstat', 'oom_kill 0')} /proc/vmstat")
    body = f"""
    def kill():
        print("a warning from the start", file=sys.stderr)
        pathlib.Path("vmstat").write_text("oom_kill {kills}")
        os.kill(os.getpid(), 9){victim}"""
    job, diagnosis = diagnose(box, body, status=status, on=host)
    assert (diagnosis["id"] == "system.out_of_memory") == bool(kills)
    assert bool(re.search(r"(host has|limit is) [\d.]+ .iB.*largest.* had \d", job.err)) == bool(kills)
    assert ("may have nothing to do with it:\ngpulaunch:   | a warning" in job.err) == (status == 137)


def test_an_old_libstdcxx_is_named_with_a_newer_copy(box):
    box.write("version.map", "GLIBCXX_3.4.99 { global: newer; };")
    box.write("newer.c", "void newer() {}")
    box.write("module.c", "void newer(); void use() { newer(); }")
    build = "mkdir -p conda/lib && gcc -shared -fPIC newer.c -Wl,--version-script=version.map,-soname=libstdc++.so.6 "
    build += "-o conda/lib/libstdc++.so.6 && gcc -shared -fPIC module.c conda/lib/libstdc++.so.6 -o fused.so"
    box.spawn(["sh", "-c", build]).ends_with(0)
    _, diagnosis = diagnose(box, "import fused", env={"CONDA_PREFIX": box.directory / "conda"})
    assert diagnosis["id"] == "loader.old_libstdcxx"
    assert diagnosis["evidence"][0].endswith(f"lacks GLIBCXX_3.4.99; {box.directory}/conda/lib/libstdc++.so.6 has it")


def test_a_signal_that_was_passed_on_is_said_to_be(box):
    job = box.start(box.script("ready(); time.sleep(999)"))
    box.pid("rank0")
    job.send(signal.SIGUSR1)
    said = job.ends_with(138).err
    assert said.index("SIGUSR1: passed on") < said.index("the script has no handler")
    assert "did not send" not in said


SITE_ERROR = """
    [[error]]
    id = "site.licence"
    text = "licence server*unreachable"
    cause = "the licence server is down"
    cure = "ask the help desk"
"""


def test_a_site_adds_its_own_errors_and_a_bad_file_is_refused_at_the_start(box):
    box.write("site/errors/ours.toml", SITE_ERROR)
    job, _ = diagnose(box, "raise OSError('Licence server 7 is unreachable')", "--site-dir=site")
    assert "likely cause: the licence server is down [site.licence]\ngpulaunch:   fix: ask the help desk" in job.err
    assert diagnose(box, "raise OSError('licence expired')", "--site-dir=site")[1]["id"] is None
    box.write("site/errors/ours.toml", SITE_ERROR + "    when = 'full_moon'")
    assert "ours.toml:6:8: 'when' has 'full_moon'" in box.run("--site-dir=site", "worker.py", status=2).err


def test_restarts_end_with_each_distinct_cause_first_one_first(box):
    body = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        raise ValueError(f"checkpoint {attempt} is truncated") if attempt else OSError(28, "No space left on device")
    """
    job, _ = diagnose(box, body, "--max-restarts=3")
    ran_out, first, others = job.err.splitlines()[-3:]
    assert "the restarts ran out (--max-restarts 3)" in ran_out
    assert re.search("attempt 0: rank 0 .*No space left on device", first)
    assert re.search("attempt 1 and 2 more: rank 0 .*is truncated", others)
    assert [cause["times"] for cause in box.read_json("report.json")["causes"]] == [1, 3]
    assert re.findall(r"every worker \(\d of 3\)( in [\d.]+ s)?.* \(at \d\d:\d\d:\d\d\)", job.err) == [
        "",
        " in 0.5 s",
        " in 1 s",
    ]


def test_logs_say_whose_they_are(box):
    for run in ("first", "second"):
        job = box.run("--nodes=2", "--tee=3", "--log-dir=logs", box.script(f"print('{run}', rank)"))
        assert sorted(job.out.splitlines()) == [f"[default{rank}]:{run} {rank}" for rank in range(2)]
        assert (box.directory / "logs/attempt_0/rank_1/stdout.log").read_text() == f"{run} 1\n"
    assert len(list(box.directory.glob("logs/*/attempt_0/0/stdout.log"))) == 4
