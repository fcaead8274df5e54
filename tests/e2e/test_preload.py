"""--preload: forked workers cannot tell, and where they could, they are not forked."""

import json
import os
import signal
import textwrap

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


def run_two(box, modules, script, **options):
    """What each rank printed, in order, and the job."""
    flags = ["--nproc-per-node=2", "--check=off", *([f"--preload={modules}"] if modules else [])]
    job = box.run(*flags, box.write("w.py", script), **options)
    return sorted(job.out.splitlines()), job


def count_imports(box, module):
    """Writes mine.py, and returns a function that says how often it has been imported."""
    box.write("mine.py", f"open('imports', 'a').write('x')\n{textwrap.dedent(module)}")
    return lambda: len((box.directory / "imports").read_text())


def test_unseeded_generators_are_renewed_and_seeded_ones_keep_their_sequence(box):
    module = """
        import multiprocessing, random, tempfile, numpy.random as npr, torch
        class Dice(random.Random):
            pass
        late = random.Random()
        late.seed(4)
        with tempfile.TemporaryDirectory():
            pass
        fresh = [random.Random(), Dice(), npr.default_rng(), npr.RandomState(), npr.Generator(npr.Philox())]
        fresh += npr.default_rng().spawn(2)
        fixed = [random.Random(1), Dice("a"), late, npr.default_rng(2), npr.RandomState(3)]
        torches = [torch.Generator(), torch.Generator().manual_seed(5)]
        random.seed(6), npr.seed(7), torch.manual_seed(8)
        drawn = random.random(), npr.rand(), torch.rand(1).item()
    """
    script = """
        import json, multiprocessing, random
        random.seed(0)
        import mine, numpy, torch
        fresh = [each.random() for each in mine.fresh] + [multiprocessing.current_process().authkey.hex()]
        fixed = [each.random() for each in [*mine.fixed, random, numpy.random]] + [*mine.drawn]
        fixed += [torch.rand(1, generator=each).item() for each in [*mine.torches, None]]
        print(json.dumps([fresh, fixed]) + "\\n", end="")
    """
    imports = count_imports(box, module)
    lines, job = run_two(box, "mine", script)
    assert imports() == 1, job.err
    (fresh, fixed), (other_fresh, other_fixed) = map(json.loads, lines)
    assert len({*fresh, *other_fresh}) == 16
    assert fixed == other_fixed == json.loads(box.run("--check=off", "w.py").out)[1]


@pytest.mark.parametrize(
    ("module", "why"),
    [
        ("import uuid; name = uuid.uuid4()", "mine draws a random value"),
        ("from secrets import token_hex; name = token_hex()", "mine draws a random value"),
        ("import random; name = random.Random().random()", "mine draws a random value"),
        ("import random, time; own = random.Random(time.time_ns())", "mine draws a random value"),
        ("import random; name = random.random(); random.seed(1)", "global random generator"),
        ("import numpy; name = numpy.random.rand()", "global random generator"),
        ("import numpy; name = numpy.random.default_rng().random()", "mine draws a random value"),
        ("import numpy; own = numpy.random.default_rng(); name = own.random()", "mine draws a random value"),
        ("import torch; own = {'a': torch.Generator()}; own['a'].seed()", "torch.Generator"),
        ("import os; name = f'out-{os.getpid()}'", "mine keeps its pid"),
        ("import os; PID = os.getpid()\ndef name(): return str(PID)", "mine keeps its pid"),
        ("import tempfile; own = tempfile.TemporaryDirectory()", "mine made /"),
        ("import tempfile; own = tempfile.NamedTemporaryFile()", "mine made /"),
        ("from tempfile import mkdtemp; own = mkdtemp(dir='.')", "mine made "),
        ("own = open(__file__)", "mine.py open"),
        ("import socket; own = socket.socketpair()", "left socket:"),
        ("import sqlite3; own = sqlite3.connect('db'); own.execute('select 1')", "db open"),
        ("import mmap; own = mmap.mmap(-1, 8)", "shared memory"),
        ("import atexit, shutil; atexit.register(shutil.rmtree, 'scratch', True)", "removes files at exit"),
        ("import weakref, shutil; weakref.finalize(shutil, lambda: shutil.rmtree('x', True))", "removes files at exit"),
        ("import os; settings = dict(os.environ)", "mine reads the whole environment"),
        ("import os; os.getenv('TORCHELASTIC_ERROR_FILE')", "TORCHELASTIC_ERROR_FILE is read at import"),
    ],
)
def test_what_cannot_be_renewed_is_made_by_each_worker(box, module, why):
    imports = count_imports(box, module)
    job = box.run("--check=off", "--preload=mine", box.write("w.py", "import mine"))
    assert why in job.err
    assert imports() == 2
    assert not list((box.directory / "tmp").glob("tmp*"))


READS = """
    import os
    os.environ.setdefault("DEFAULTED", "theirs")
    seen = os.getenv("SETTING"), os.environb.get(b"OLD"), os.environ["DEFAULTED"], os.path.exists("w.py")
    try:
        import optional
    except ImportError:
        seen += ("alone",)
"""
HELPERS = {
    "settings.py": "import os\nos.environ['SETTING'] = 'helper'",
    "loader.py": "import os\ndef load(**values):\n    for name in values:\n        os.environ[name] = values[name]",
    "site-packages/big.py": "#" * 600_000,
    "lib/far.py": "from os import environ as e\ne.update(SETTING='far')",
    "extra/optional.py": "",
    "other/mine.py": "seen = ['other']",
}
HELPERS["site-packages/installed.py"] = HELPERS["loader.py"]
# No reading of the text shows what this does.
HIDDEN = "vars(os)['envi' + 'ron']"


def compare_with_an_ordinary_start(box, before, after=""):
    """Returns the preloaded job, and how often it imported the module."""
    imports = count_imports(box, READS)
    for name, content in HELPERS.items():
        box.write(name, content)
    lines = ["import os, sys", "print('once', file=open('effects', 'a'))", before, "import mine", after]
    box.write("w.py", "\n".join([*lines, "print(*mine.seen, os.getenv('DEFAULTED'))"]))
    plain = box.run("--check=off", "w.py", env={"OLD": "old"})
    (box.directory / "imports").write_text("")
    job = box.run("--check=off", "--preload=mine", "w.py", env={"OLD": "old"})
    assert job.out == plain.out
    assert (box.directory / "effects").read_text() == "once\n" * 2
    return job, imports()


@pytest.mark.parametrize(
    ("before", "why"),
    [
        ("os.environ['SETTING'] = 'new'", "w.py:3 changes SETTING before the import of mine"),
        ("del os.environ['OLD']", "changes OLD"),
        ("os.environ.pop('OLD')", "changes OLD"),
        ("os.environ.setdefault('DEFAULTED', 'ours')", "changes DEFAULTED"),
        ("if len(sys.argv) > 5: import mine\nos.environ.update({'SETTING': 'new'})", "changes SETTING"),
        ("def main():\n    os.environ['SETTING'] = 'new'\nmain()", "changes SETTING"),
        ("import settings", "settings.py:2 changes SETTING"),
        ("from loader import load\nload(SETTING='new')", "loader.py:4 may set any variable"),
        ("sys.path.append(os.path.join(os.path.dirname(__file__), 'lib'))\nimport far", "far.py:2 changes SETTING"),
        (
            "sys.path.append('./site-packages'); import big, installed; installed.load(SETTING='new')",
            "installed.py:4 may set any variable",
        ),
        ("exec(open('settings.py').read())", "runs code that may set any variable"),
        ("os.chdir('lib')", "changes the working directory"),
        ("sys.path.insert(0, 'other')", "changes sys.path"),
        ("sys.path.append('extra')", "changes sys.path"),
        (f"{HIDDEN}['SETTING'] = 'new'", "SETTING changed before the script imported mine, so this worker imports it"),
        (f"del {HIDDEN}['OLD']", "OLD changed before"),
        ("vars(os)['chdir']('lib')", "the working directory changed before"),
        ("vars(sys)['path'].insert(0, 'other')", "sys.path changed before"),
    ],
)
def test_a_change_before_the_scripts_own_import_takes_effect(box, before, why):
    job, _ = compare_with_an_ordinary_start(box, before)
    assert job.err.count(why) == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "os.environ['SETTING'] = 'new'; os.chdir('lib'); import mine"),
        ("from loader import load", "load(SETTING='new')"),
        ("os.environ['UNREAD'] = os.environ['OMP_NUM_THREADS'] = '3'", ""),
        ("os.environ.setdefault('OLD', 'new'); print('DEFAULTED' in os.environ)", ""),
        ("from pathlib import Path\nROOT = Path(__file__).parent\nsys.path.insert(0, str(ROOT / 'lib'))", ""),
    ],
)
def test_a_change_that_an_import_would_not_see_costs_nothing(box, before, after):
    job, imports = compare_with_an_ordinary_start(box, before, after)
    assert imports == 1
    assert "--preload" not in job.err


def test_what_a_native_library_reads_as_it_loads_counts_until_its_import(box):
    script = "import os\n{}\nimport torch\n{}\nimport numpy.random\nprint(torch.get_num_threads())"
    setting, env = "os.environ['OMP_NUM_THREADS'] = '2'", {"OMP_NUM_THREADS": 1, "MKL_DYNAMIC": "false"}
    command = ["--check=off", "--preload=torch,numpy.random", "w.py"]
    box.write("w.py", script.format(setting, ""))
    early = box.run(*command, env=env)
    assert early.out == "2\n"
    assert "w.py:2 changes OMP_NUM_THREADS" in early.err
    box.write("w.py", script.format("os.environ['CUDA_DEVICE_ORDER'] = 'PCI_BUS_ID'", setting))
    late = box.run(*command, env=env)
    assert late.out == "1\n"
    assert "--preload" not in late.err


def test_a_hidden_change_that_a_loaded_library_has_missed_stops_the_worker(box):
    script = box.write("w.py", f"import os\n{HIDDEN}['OPENBLAS_NUM_THREADS'] = '1'\nimport numpy\nprint('ran')")
    job = box.run("--check=off", "--preload=numpy", script, status=1)
    assert job.out == ""
    assert "OPENBLAS_NUM_THREADS changed before the script imported numpy" in job.err


@pytest.fixture
def hugging_face(box):
    box.activate("frameworks")


@pytest.mark.slow
@pytest.mark.usefixtures("hugging_face")
@pytest.mark.parametrize("modules", ["datasets", "torch,transformers,datasets", "transformers.trainer"])
def test_ranks_do_not_take_each_others_rows_from_the_cache_of_datasets(box, modules):
    box.write("corpus.txt", "one\ntwo\n")
    # datasets cannot hash a function that holds a connection, so it draws a name for the cache.
    script = """
        import os, sqlite3, time, datasets
        rank, db = int(os.environ["RANK"]), sqlite3.connect(":memory:")
        while rank and not os.path.exists("done"):
            time.sleep(0.1)
        rows = datasets.Dataset.from_text("corpus.txt").map(lambda row: {"by": rank, "db": bool(db)})
        print(rank, rows[0]["by"])
        open("done", "w")
    """
    lines, job = run_two(box, modules, script)
    assert lines == ["0 0", "1 1"]
    assert "--preload" not in job.err


@pytest.mark.slow
@pytest.mark.usefixtures("hugging_face")
def test_the_settings_at_the_top_of_a_script_reach_transformers_and_datasets(box):
    script = """
        import os
        os.environ["HF_HOME"] = "/nowhere/home"
        os.environ["HF_DATASETS_CACHE"] = "/nowhere/cache"
        os.environ["TRANSFORMERS_VERBOSITY"] = "error"
        os.environ["OMP_NUM_THREADS"] = "2"
        import torch, transformers, datasets, huggingface_hub.constants as hub
        seen = hub.HF_HOME, datasets.config.HF_DATASETS_CACHE, transformers.logging.get_verbosity()
        print(" ".join(map(str, [*seen, torch.get_num_threads()])) + "\\n", end="")
    """
    lines, job = run_two(box, "torch,transformers,datasets", script, env={"MKL_DYNAMIC": "false"})
    assert lines == ["/nowhere/home /nowhere/cache 40 2"] * 2
    assert "w.py:2 changes HF_HOME" in job.err
