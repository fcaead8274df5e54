"""--exec, and binding workers to processors."""

import os

import pytest

from harness import TRAIN, free_port
from machines import give_gpus


def test_the_entrypoint_takes_over_the_process_with_the_nodes_place_and_a_free_port(box):
    program = box.write(
        "own_workers.py",
        """
        import os, socket, sys
        env = os.environ
        if env["NODE_RANK"] == "0":
            socket.create_server(("127.0.0.1", int(env["MASTER_PORT"])))
        print(os.getpid(), *map(env.get, ["NODE_RANK", "NNODES", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME"]))
        print("RANK" in env, sys.argv[1:], repr(open(f"/proc/self/task/{os.getpid()}/children").read()))
        sys.exit(3)
    """,
    )
    port = free_port()
    nodes = [box.static_node(rank, 2, port, "--exec", program, "", "$local_rank") for rank in (0, 1)]
    for rank, node in enumerate(nodes):
        assert node.ends_with(3).out == f"{node.pid} {rank} 2 127.0.0.1 {port} lo\nFalse ['', '$local_rank'] ''\n"


def test_exec_can_hand_over_to_torchrun_itself(box):
    flags = ["--nodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}", "--exec"]
    nodes = [box.start(*flags, "torchrun", TRAIN, "--steps=2") for _ in range(2)]
    assert "with 2 workers" in "".join(node.ends_with(0).out for node in nodes)


@pytest.mark.parametrize("flag", ["--max-restarts=1", "--tee=3", "--log-dir=logs", "--nnodes=1:2", "--nodes=2"])
def test_what_needs_a_supervisor_is_refused(box, flag):
    assert "--exec" in box.run("--exec", flag, "true", status=2).err


def test_a_failed_check_still_stops_it(box):
    box.run("--exec", "--strict", "touch", "ran", env={"GLOO_SOCKET_IFNAME": "nosuch"}, status=69)
    assert not box.exists("ran")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_numa_binding_needs_no_numactl(box):
    show = box.write("w.py", "import os; print(*sorted(os.sched_getaffinity(0)))")
    assert "there are 0 GPUs" in box.run("--numa-binding=node", show, status=2).err
    give_gpus(box, 1)
    cpu = min(os.sched_getaffinity(0))
    for mode in ("node", "socket", "exclusive", "core-complex"):
        assert box.run("--numa-binding", mode, show, on=["taskset", "-c", cpu]).out == f"{cpu}\n"
