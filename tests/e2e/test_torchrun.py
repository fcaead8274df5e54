"""The same command lines under real torchrun and under gpulaunch. docs/torchrun.md has the differences."""

import json
import re
import shlex
import socket
import sys

import pytest

from harness import BINARY, Sandbox, free_port

# torchrun's workers share the console unbuffered, where print() writes a line and its end apart, so lines would mix.
RECORDER = """
    import json, os, sys
    rank = os.environ["RANK"]
    sys.stdout.write(f"out of {rank}\\nplain, {rank}\\n")
    sys.stderr.write(f"err of {rank}\\n")
    seen = {"env": dict(os.environ), "argv": sys.argv, "name": __name__, "own_session": os.getsid(0) == os.getpid()}
    json.dump(seen, open(f"seen.{rank}.json", "w"))
"""
ADDED = {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}
UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
STATIC = "--master-addr 127.0.0.1 --master-port {port}"
C10D = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port}"

# One string for each node, with variables first as in a shell.
COMMANDS = [
    "w.py",
    "--standalone --nproc-per-node 2 w.py a b",
    "--nproc_per_node=3 --max_restarts=2 --role trainer w.py",
    "--nn 1:1 --nproc_per 2 --stand w.py",
    "--nproc-per-node 5 --nproc-per-node cpu w.py",
    "--nproc-per-node auto --monitor-interval 0.5 --start-method fork --exit-barrier-timeout 5 w.py",
    "--master_p {port} w.py",
    "--rdzv-id job7 --master-addr 127.0.0.9 w.py",
    f"--rdzv_id job7 {STATIC} --log_dir logs w.py",
    "--rdzv_e 127.0.0.1:{port} --rdzv-conf ' timeout = 99,other=1' w.py",
    f"{C10D} --rdzv-id elastic --local-addr 127.0.0.1 w.py",
    "-- w.py --nnodes 9 -m --standalone --help",
    "w.py -- a -- b",
    "--nproc-per-node 2 w.py '${local_rank}' 'x$local_rank.y' '$local_ranks' '$other' '${' '' 'two words' é",
    "-m w --flag",
    "--no-python python w.py a",
    "--run-path --no-python --nproc-per-node 2 w.py a",
    "--log-dir logs --nproc-per-node 2 -mt3 w",
    "--log-dir logs --nproc-per-node 2 -r3 -t=1 w.py",
    "--log-dir logs/deep --nproc-per-node 3 --redirects 0:1,2:2 --tee 1:3 --role r w.py",
    "--log-dir logs --nproc-per-node 3 --tee 1 --local-ranks-filter 0,2 w.py",
    "--log-dir logs --nproc- 2 -t3 --duplicate-stdout-filters 'plain,, 1,none' --duplicate_stderr_filters err w.py",
    "--log-dir logs --nproc-per-node 2 --redirects 3 --duplicate-stdout-filters out w.py",
    "--log-dir /dev/null --nproc-per-node 2 --tee 3 w.py",
    "--log-dir logs --tee 3 --log-line-prefix-template '${hostname}/${rank}/$local_rank/${role_name}/${x} ' w.py",
    "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE='<${rank}>' --log-dir logs --tee 1 w.py",
    "--signals-to-handle SIGTERM,SIGUSR1 --shutdown-timeout 5 --event-log-handler null --logs-specs default w.py",
    "CUDA_VISIBLE_DEVICES=5,3,1 --virtual-local-rank --nproc-per-node 2 --log-dir logs --tee 1 w.py '$local_rank'",
    "OMP_NUM_THREADS= TORCH_NCCL_ASYNC_ERROR_HANDLING=3 RANK=9 MASTER_PORT=1 --nproc-per-node 2 w.py",
    "PET_NPROC_PER_NODE=2 PET_MODULE=1 PET_TEE=3 PET_LOG_DIR=logs PET_ROLE=pet PET_STANDALONE=0 w",
    "PET_NPROC_PER_NODE=bad PET_MAX_RESTARTS=4 PET_NUMA_BINDING=node --nproc-per-node 1 w.py",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 --standalone w.py",
    "PYTHON_EXEC=./wrapper.sh w.py",
    (f"--nnodes 2 {STATIC} --nproc-per-node 2 w.py", f"--nnodes 2 {STATIC} --node_rank 1 --nproc-per-node 3 w.py"),
    tuple(
        f"PET_NNODES=3 PET_NODE_RANK={rank} PET_MASTER_PORT={{port}} --role {role} --nproc-per-node {workers} w.py"
        for rank, (role, workers) in enumerate([("trainer", 2), ("reader", 1), ("trainer", 1)])
    ),
    (f"--nnodes 2 {C10D} --rdzv-id two --local-addr 127.0.0.1 w.py",) * 2,
]


def observe(directory, launcher, commands, port):
    """What the workers saw and left, with random names replaced."""
    directory.mkdir()
    box = Sandbox(directory)
    box.write("w.py", RECORDER)
    box.write("wrapper.sh", f'#!/bin/sh\nWRAPPED=1 exec {sys.executable} "$@"\n')
    try:
        for command in commands:
            words = shlex.split(command.replace("{port}", str(port)))
            count = next(index for index, word in enumerate(words) if not re.match("[A-Z_]+=", word))
            box.spawn([*launcher, *words[count:]], env=dict(word.split("=", 1) for word in words[:count]))
        console = [node.ends_with(0) for node in box.launches]
    finally:
        box.close()

    def steady(words):
        words = re.sub(UUID, "UUID", words.replace(str(directory), "HERE"))
        return re.sub(r"_[a-z0-9_]{8}(?=/attempt_|/UUID|/none|/job7|/elastic|/two|$)", "_RANDOM", words)

    files = {
        steady(str(path)): sorted(path.read_text().splitlines()) if path.is_file() else None
        for path in (directory / "logs").rglob("*")
        if "attempt_" in str(path)
    }
    return {
        "workers": {path.name: json.loads(steady(path.read_text())) for path in directory.glob("seen.*")},
        "files": files,
        "stdout": sorted(line for node in console for line in node.out.splitlines()),
        "stderr": sorted(line for node in console for line in node.err.splitlines() if "err of" in line),
    }


def apply_documented_differences(theirs, ours, command, port):
    for name in ADDED:
        assert ours.pop(name) in ("lo", "=lo")
    assert ours["MASTER_ADDR"] == "127.0.0.1"
    if theirs["MASTER_ADDR"] in ("localhost", socket.getfqdn()):
        theirs["MASTER_ADDR"] = "127.0.0.1"
    if theirs["MASTER_PORT"] != str(port):
        theirs["MASTER_PORT"] = ours["MASTER_PORT"]
    if "--no-python python" in command:
        theirs["TORCHELASTIC_USE_AGENT_STORE"] = "False"


@pytest.mark.parametrize("case", COMMANDS, ids=range(len(COMMANDS)))
def test_workers_cannot_tell_the_launchers_apart(tmp_path, case):
    commands, port = (case,) if isinstance(case, str) else case, free_port()
    ours = observe(tmp_path / "ours", [BINARY], commands, port)
    theirs = observe(tmp_path / "theirs", ["torchrun"], commands, port)

    assert ours["workers"]
    assert ours["workers"].keys() == theirs["workers"].keys()
    for name, worker in ours["workers"].items():
        apply_documented_differences(theirs["workers"][name]["env"], worker["env"], commands[0], port)
        assert worker["env"] == theirs["workers"][name]["env"]
        theirs["workers"][name]["own_session"] |= "--run-path" in commands[0]
    assert ours == theirs


def test_where_torchrun_is_wrong(box):
    echo = box.write("w.py", "import sys; print(*sys.argv[1:])")
    assert box.run(echo, "$$", "--r=16").out == "$$ --r=16\n"
    assert "[default10]:x\n" in box.run("--nproc", 11, "--tee=10:3", "--no-python", "echo", "x").out
    box.run(echo, env={"PET_STANDALONE": "true"})


def test_the_choice_of_python(box):
    for name in ("exec", "env/bin", "venv/bin", "conda/bin", "path"):
        box.write(f"{name}/python", f'#!/bin/sh\n[ "$1" = -u ] && echo {name}\n')
    installed = box.directory / "env/bin/gpulaunch"
    installed.write_bytes(BINARY.read_bytes())
    installed.chmod(0o755)
    env = {"PYTHON_EXEC": "exec/python", "VIRTUAL_ENV": "venv", "CONDA_PREFIX": "conda", "PATH": "path"}
    chosen = []
    for program, leave_out in [
        (installed, "PYTHON_EXEC"),
        (installed, ""),
        (BINARY, "VIRTUAL_ENV"),
        (BINARY, "CONDA_PREFIX"),
        (BINARY, ""),
    ]:
        chosen.append(box.spawn([program, box.write("w.py", "")], env=env).ends_with(0).out.strip())
        env.pop(leave_out, None)
    assert chosen == ["exec", "env/bin", "venv/bin", "conda/bin", "path"]
