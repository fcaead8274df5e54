"""With no flag: which imports are made ahead, and what a restart, a stall and ps see of that."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import STANDINS, is_alive, processes_in, wait_until
from jobs import finish
from machines import give_gpus

NOTES_IMPORTER = "import os\nimporter = os.getpid\nwith open('imports', 'a') as log: log.write(__name__ + ' ')\n"


def install(box, name, body=""):
    box.env["PYTHONPATH"] = box.directory / "site-packages"
    return box.write(f"site-packages/{name}.py", NOTES_IMPORTER + body)


def imports(box):
    return (box.directory / "imports").read_text().split() if box.exists("imports") else []


def run_two(box, script, *flags, **options):
    return box.run("--nproc-per-node=2", "--check=off", "--verbose", *flags, box.write("w.py", script), **options)


@pytest.mark.parametrize(
    "script",
    [
        "import big",
        "\ufeff'''Doc.'''\r\nfrom __future__ import annotations\r\n\r\nimport json, big as b\r\n",
        "import os, time\nSTART, RANK = time.time(), int(os.getenv('RANK', 0))\nfrom big import importer",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import absent\nimport big",
        "try:\n    import big\nexcept ImportError:\n    big = None",
        "def main() -> None:\n    import big\nif __name__ == '__main__':\n    main()",
        "import big, os\nos.environ['LATER'] = '1'",
    ],
)
def test_what_nothing_can_affect_is_imported_once(box, script):
    install(box, "big")
    assert "preloading took" in run_two(box, script).err
    assert imports(box) == ["big"]


@pytest.mark.parametrize(
    ("before", "why"),
    [
        ("import os; os.environ['A'] = '1'", "w.py:1 may affect the imports after it"),
        ("import mine", "w.py:1 imports mine, which is the job's own code"),
        ("import sys\nsys.path.append('x')", "w.py:2 may affect"),
        ("import sys\nHAD = 'big' in sys.modules", "w.py:2 may affect"),
        ("import os\nint = os.chdir\nint('.')", "w.py:2 may affect"),
        ("import os\ndef int(_): os.chdir('.')\nA = int(1)", "w.py:3 may affect"),
        ("import os\ndef f(x=os.chdir('.')): pass", "w.py:2 may affect"),
        ("import os\nif os.sep: pass", "w.py:2 may affect"),
        ("print('first')", "w.py:1 may affect"),
        ("import local", "w.py:1 imports local, which is the job's own code"),
        ("import mpi4py", "mpi4py, which does not survive a fork"),
    ],
)
def test_anything_unknown_ends_the_list(box, before, why):
    for name in ("big", "local", "mpi4py"):
        install(box, name)
    box.write("mine.py", "")
    # As `pip install .` leaves them.
    record = {"direct_url.json": '{"dir_info": {}, "url": "file:///src"}', "INSTALLER": "pip", "RECORD": "local.py,,"}
    for name, content in record.items():
        box.write(f"site-packages/local-1.dist-info/{name}", content)
    assert why in run_two(box, f"{before}\nimport big").err
    assert imports(box).count("big") == 2


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("os.environ.get('LOCAL_RANK')", "unsafe reads LOCAL_RANK"),
        ("import mine", "unsafe imports mine, which is the job's own code"),
        ("try:\n    import mine\nexcept BaseException:\n    pass", "unsafe imports mine"),
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", "the thread"),
        ("import ctypes as c; l = c.CDLL(None); l.pthread_create(c.byref(c.c_long()), None, l.pause, None)", "native"),
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "started CUDA"),
        ("import subprocess; own = subprocess.Popen(['sleep', '999'], env={})", "started a process"),
        ("import tempfile; own = tempfile.TemporaryDirectory()", "unsafe made /"),
        ("import uuid; name = uuid.uuid4()", "unsafe draws a random value"),
        ("assert open('/proc/self/cmdline').read().count('rank=')", "failed in the import of unsafe"),
    ],
)
def test_an_unsafe_import_is_left_to_the_workers_and_those_before_it_are_kept(box, body, why):
    give_gpus(box, 2)
    install(box, "big", "print('big\\n', end='')")
    install(box, "unsafe", f"print('unsafe\\n', end='')\n{body}")
    box.write("mine.py", NOTES_IMPORTER)
    job = run_two(box, "import big, unsafe")
    assert why in job.err
    assert sorted(job.out.split()) == ["big", "big", "unsafe", "unsafe"]
    assert [imports(box).count(name) for name in ("big", "mine")] == [1, 2 * ("mine" in body)]
    assert not list((box.directory / "tmp").glob("tmp*"))
    wait_until(lambda: not processes_in(box.directory), "every process to end")


def test_native_code_that_reads_the_rank_as_it_loads_is_not_preloaded(box):
    source = '#include <cstdlib>\nint rank = std::atoi(std::getenv("LOCAL_RANK") ?: "-1");'
    subprocess.run(["g++", "-shared", "-fPIC", box.write("r.cpp", source), "-o", box.directory / "r.so"], check=True)
    install(box, "big", "import ctypes; rank = ctypes.c_int.in_dll(ctypes.CDLL('./r.so'), 'rank').value")
    assert sorted(run_two(box, "import big; print(f'{big.rank} ', end='')").out.split()) == ["0", "1"]


def test_a_lazy_package_loads_the_part_that_the_script_names(box):
    install(box, "lazy/trainer", "Trainer = 1")
    getter = "def __getattr__(name):\n    if name != 'Trainer': raise AttributeError(name)\n"
    install(box, "lazy/__init__", getter + "    from .trainer import Trainer\n    return Trainer")
    run_two(box, "from lazy import Trainer")
    assert imports(box) == ["lazy", "lazy.trainer"]


@pytest.mark.parametrize(
    ("files", "flags", "env", "why"),
    [
        ({}, ["--preload=off"], {}, ""),
        ({}, [], {"GPULAUNCH_PRELOAD": "OFF"}, ""),
        ({"wrap": '#!/bin/sh\nexec python "$@"'}, [], {"PYTHON_EXEC": "./wrap"}, "./wrap is a wrapper"),
        ({"site-packages/sitecustomize.py": ""}, [], {}, "sitecustomize.py runs as Python starts"),
        ({}, [], {"LD_PRELOAD": "libm.so.6"}, "LD_PRELOAD has libm.so.6"),
        ({"tempfile.py": ""}, [], {}, "tempfile.py hides a standard module"),
    ],
)
def test_in_doubt_workers_start_the_ordinary_way_and_only_verbose_says_why(box, files, flags, env, why):
    install(box, "big")
    for name, content in files.items():
        box.write(name, content)
    assert why in run_two(box, "import big", *flags, env=env).err
    assert imports(box) == ["big", "big"]
    assert "preload" not in box.run(*flags, "w.py", env=env).err.replace(str(box.directory), "")


def test_none_of_the_users_code_runs_before_the_checks_pass(box):
    give_gpus(box, 2)
    install(box, "big", "import mine")
    box.write("mine.py", NOTES_IMPORTER)
    script = box.write("w.py", "import big; open('ran', 'w')")
    box.run("--nproc-per-node=2", script, env={"STANDIN_CORRUPT_RANK": 1}, status=69)
    assert "mine" not in imports(box)
    assert not box.exists("ran")


def test_the_imports_have_the_repaired_library_path_and_the_workers_threads(box):
    give_gpus(box, 2)
    install(box, "big", "seen = os.environ['LD_LIBRARY_PATH'] + ' ' + os.getenv('OMP_NUM_THREADS', '')")
    env = {"LD_LIBRARY_PATH": f"{STANDINS / 'stale'}:{STANDINS / 'driver'}"}
    job = box.run("--verbose", "--nproc-per-node=gpu", box.write("w.py", "import big; print(big.seen)"), env=env)
    assert job.out == f"{STANDINS / 'driver'} 1\n" * 2
    assert "ordinary way" not in job.err


RESTARTS = """
import big, mine, os, time
print(big.value, mine.value, big.setting, "first", flush=True)
open(f"pid.{os.environ['TORCHELASTIC_RESTART_COUNT']}", "w")
while not os.path.exists("go"): time.sleep(0.01)
raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""


@pytest.mark.parametrize(
    ("file", "content", "printed", "imported"),
    [
        ("nothing", "", "1 1 a first", 1),
        ("mine.py", "value = 22", "1 22 a first", 1),
        ("w.py", RESTARTS.replace("first", "second"), "1 1 a second", 1),
        ("w.py", "import os; os.environ['VALUE'] = '3'" + RESTARTS, "3 1 a first", 2),
        ("site-packages/big.py", NOTES_IMPORTER + "value, setting = 44, 'z'", "44 1 z first", 2),
        ("setting", "bb", "1 1 bb first", 2),
        ("big.py", NOTES_IMPORTER + "value, setting = 5, 'own'", "5 1 own first", 2),
    ],
)
def test_a_restart_sees_edited_files(box, file, content, printed, imported):
    install(box, "big", "value = os.getenv('VALUE', 1)\nwith open('setting') as file: setting = file.read()")
    box.write("setting", "a")
    box.write("mine.py", "value = 1")
    job = box.start("--max-restarts=1", box.write("w.py", RESTARTS))
    wait_until(lambda: box.exists("pid.0"), "the first attempt")
    box.write(file, content)
    assert finish(box, job) == [["1 1 a first", printed]]
    assert len(imports(box)) == imported


WAITS = """
import big, os, time
open(f"{os.environ['RANK']}.tmp", "w").write(str(os.getpid()))
os.rename(f"{os.environ['RANK']}.tmp", f"{os.environ['TORCHELASTIC_RESTART_COUNT']}.{os.environ['RANK']}.pid")
while not os.path.exists("go"): time.sleep(0.01)
"""


def preloader_of(job):
    return int(job.wait_for("preloading has begun").err.rpartition("begun, in pid ")[2].split()[0])


def test_ps_tells_workers_apart_and_a_job_that_cannot_restart_keeps_no_preloader(box):
    install(box, "big")
    box.write("w.py", WAITS)
    job = box.start("--verbose", "--nproc-per-node=2", "w.py", "--lr", "$local_rank")
    for rank in range(2):
        process = Path(f"/proc/{box.pid(f'0.{rank}')}")
        words = (process / "cmdline").read_text().rstrip("\0").split("\0")
        assert words[1:] == ["-u", "-X", f"rank={rank}", "w.py", "--lr", str(rank)]
        assert f"\0RANK={rank}\0" in (process / "environ").read_text()
    wait_until(lambda: not is_alive(preloader_of(job)), "the preloader to end")
    finish(box, job)


def test_a_preloader_that_was_killed_is_started_again(box):
    install(box, "big")
    job = box.start("--verbose", "--max-restarts=1", box.write("w.py", WAITS))
    for pid in (box.pid("0.0"), preloader_of(job))[::-1]:
        os.kill(pid, signal.SIGKILL)
    assert "rank=0" in Path(f"/proc/{box.pid('1.0')}/cmdline").read_text()
    finish(box, job)


def test_an_import_that_stalls_is_named_and_then_left_to_the_workers(box):
    install(box, "big", "import time\ntime.sleep(999 * ('GPULAUNCH_PRELOADER' in open('/proc/self/cmdline').read()))")
    job = box.run("--check-timeout=8", "--hang-timeout=3", box.write("w.py", "import big; print('ran')"))
    assert job.out == "ran\n"
    assert f"preloading is still in an import, at {box.directory}/site-packages/big.py:5" in job.err
    assert "so the workers start the ordinary way" in job.err


@pytest.mark.parametrize("fails", [False, True])
def test_workers_finish_an_import_that_turns_unsafe_half_way(box, fails):
    install(box, "big", "import time; time.sleep(0.5)")
    install(box, "by_rank", f"rank = os.environ['RANK']\nif {fails}: raise ImportError(rank)")
    install(box, "outer", "import big\nfrom by_rank import rank")
    script = "try:\n    from outer import rank\nexcept ImportError as error:\n    rank = f'no{error}'\n"
    job = run_two(box, script + "print(rank + ' ', end='')")
    assert sorted(job.out.split()) == ["no" * fails + rank for rank in "01"]
    assert "outer (rank) up to by_rank; the list ends as by_rank reads RANK" in job.err
    assert imports(box) == ["outer", "big", *["by_rank"] * 3]


def test_exit_handlers_see_the_error_that_ended_a_forked_worker(box):
    install(box, "big")
    handler = "atexit.register(lambda: print(repr(sys.last_value), sys.last_traceback.tb_lineno))"
    job = box.run("--verbose", box.write("w.py", f"import atexit, sys, big\n{handler}\nraise KeyError(7)"), status=1)
    assert "preloading took" in job.err
    assert job.out == "KeyError(7) 3\n"


@pytest.mark.parametrize(
    ("before", "inside", "after"),
    [
        ("import importlib.util as u; u.find_spec('torch'); u.find_spec('torch')", "", 123),
        ("", "gc.set_threshold(77)", 77),
        ("", "raise OSError", 123),
    ],
)
def test_an_ordinary_worker_puts_off_garbage_collection_for_torchs_import_alone(box, before, inside, after):
    install(box, "torch", f"import gc, warnings; print(gc.get_threshold()[0]); warnings.warn('old', None, 2)\n{inside}")
    install(box, "other", "import gc; print(gc.get_threshold()[0])")
    script = f"""
        import atexit, gc; gc.set_threshold(123); atexit.register(__import__, "other"); {before}
        import torch
    """
    job = box.run(box.write("w.py", script), status=int("raise" in inside))
    assert job.out.split() == ["0", str(after)]
    assert "w.py:2: UserWarning: old" in job.err
    assert "sitecustomize" not in job.err
    assert "importlib" not in job.err
