"""--preload: forked workers cannot tell, and where they could, they are not forked."""

import json
import os
import signal

import pytest

from harness import STANDINS, is_alive, wait_until
from machines import give_gpus

DESCRIBE = """
    import atexit, json, multiprocessing, os, signal, sys
    import shared
    def child():
        print("spawned")
    if __name__ == "__main__":
        atexit.register(print, "at exit")
        env = sorted((os.environ | {"MASTER_PORT": "", "TORCHELASTIC_ERROR_FILE": ""}).items())
        handlers = [str(signal.getsignal(number)) for number in range(1, 32)]
        names = {name: type(value).__name__ for name, value in globals().copy().items() if name.startswith("__")}
        state = [sys.argv, sys.orig_argv, sys.path, __file__, names, env, handlers, os.getsid(0) == os.getpid()]
        state += [sorted(os.listdir("/proc/self/fd")), sys.stdin.read(), list(signal.pthread_sigmask(0, []))]
        print(json.dumps(state))
        process = multiprocessing.get_context("spawn").Process(target=child)
        process.start(), process.join()
        print(shared.importer == os.getpid(), file=open("imported_itself", "w"))
        {}["key"]
"""


@pytest.mark.parametrize("entrypoint", [["app/main.py"], ["-m", "main"]])
def test_a_forked_worker_sees_and_does_the_same(box, entrypoint):
    box.write("app/main.py", DESCRIBE)
    box.write("app/shared.py", "import os; importer = os.getpid(); os.environ['MINE'] = '1'; print('imported')")
    env = {"PYTHONPATH": box.directory / "app"} if "-m" in entrypoint else {}
    command = ["--nodes=1", "--rdzv-id=j", "--quiet", *entrypoint, "$local_rank", os.fsdecode(b"\xff")]
    plain = box.run(*command, env=env, status=1)
    forked = box.run("--preload=shared", *command, env=env, status=1)
    assert (box.directory / "imported_itself").read_text() == "False\n"
    assert json.loads(forked.out.splitlines()[1]) == json.loads(plain.out.splitlines()[1])
    assert forked.out == plain.out
    assert forked.err.split("gpulaunch:")[0] == plain.err.split("gpulaunch:")[0] != ""


def test_each_worker_and_attempt_has_fresh_seeds_and_torch_is_imported_once(box):
    box.write("marker.py", "open('imports', 'a').write('x')")
    script = box.script("""
        import marker, random, numpy, torch
        print(random.random(), numpy.random.rand(), torch.rand(1).item())
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        ready(f"{attempt}.{rank}"), wait_for(f"{attempt}.{1 - rank}.pid")
        sys.exit(attempt == "0")
    """)
    job = box.run("--nproc-per-node=2", "--max-restarts=1", "--preload=torch,numpy.random,marker", script)
    assert len(set(job.out.split())) == 12
    assert (box.directory / "imports").read_text() == "x"


@pytest.mark.parametrize(
    ("module", "why"),
    [
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "a module started CUDA"),
        ("import os; os.getenv('LOCAL_RANK')", "LOCAL_RANK is read at import"),
        (
            "import threading; threading.Thread(target=threading.Event().wait, name='t', daemon=True).start()",
            "thread t",
        ),
        ("import os; os.environ['RANK']", "the import failed: KeyError: 'RANK'"),
    ],
)
def test_where_a_fork_would_differ_workers_start_the_ordinary_way(box, module, why):
    give_gpus(box, 1)
    box.write("mine.py", f"{module}\nimport os; importer = os.getpid()")
    job = box.run("--preload=mine", box.write("w.py", "import mine, os; print(mine.importer == os.getpid())"))
    assert job.out == "True\n"
    assert why in job.err


def test_the_interpreter_has_the_repaired_library_path_and_no_script_runs_before_the_checks(box):
    give_gpus(box, 2)
    box.write("mine.py", "import os; seen = os.environ['LD_LIBRARY_PATH'], os.environ['OMP_NUM_THREADS']")
    command = ["--nproc-per-node=2", "--preload=mine", box.write("w.py", "import mine; print(*mine.seen)")]
    job = box.run(*command, env={"LD_LIBRARY_PATH": f"{STANDINS / 'stale'}:{STANDINS / 'driver'}"})
    assert job.out == f"{STANDINS / 'driver'} 1\n" * 2
    assert "no effect" not in job.err
    assert box.run(*command, env={"STANDIN_CORRUPT_RANK": 1}, status=69).out == ""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.parametrize("when", ["importing", "running"])
def test_signals_leave_nothing_behind(box, number, status, when):
    box.script("ready('interpreter')" + "; time.sleep(999)" * (when == "importing"), "mine.py")
    job = box.start("--preload=mine", box.script("ready(); time.sleep(999)"))
    pids = [box.pid("interpreter"), *([box.pid("rank0")] if when == "running" else [])]
    job.send(number)
    job.ends_with(status)
    wait_until(lambda: not any(map(is_alive, pids)), "every process to end")
