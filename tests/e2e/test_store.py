"""The workers' store, under PyTorch's real client."""

import random
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from harness import DUMP_ENV, free_port, wait_until
from machines import give_gpus, python_with_torch

HOLD = "ready('port', os.environ['MASTER_PORT']); wait_for('go')"
VALIDATE = b"\x00\xce\xf7\x85\x3c"
BRIEF = timedelta(milliseconds=30)
AMPLE = timedelta(seconds=60)


@pytest.fixture
def port(box):
    job = box.start(box.script(HOLD))
    yield box.pid("port")
    box.write("go", "")
    job.ends_with(0)


def client(port):
    return TCPStore("127.0.0.1", port, is_master=False, timeout=AMPLE)


def random_calls(seed, count):
    """Every operation, over few enough keys that they collide. Nothing here blocks for long or drops the client."""
    rng = random.Random(seed)

    def key():
        return rng.choice(["a", "b", "/a", "a//b", "", "é\0", "k" * 8000])

    def keys():
        return [key() for _ in range(rng.randint(1, 3))]

    def value():
        return rng.choice([b"", b"1", b"-7", b"text", rng.randbytes(9), rng.randbytes(rng.choice([70, 300_000]))])

    def read(store, names):
        return store.check(names) and (store.multi_get(names), store.get(names[0]))

    makers = {
        "set": lambda: (key(), value()),
        "append": lambda: (key(), value()),
        "compare_set": lambda: (key(), rng.choice(["", "1", "text"]), rng.choice(["1", "text"])),
        "add": lambda: (rng.choice(["n", "m"]), rng.randint(-(2**40), 2**40)),
        "check": lambda: ([*keys(), rng.choice(["q1", "n"])],),
        "delete_key": lambda: (rng.choice([key(), key(), "n", "q1", "gate"]),),
        "multi_set": lambda: ((names := keys()), [value() for _ in names]),
        "wait": lambda: (keys(), BRIEF),
        "num_keys": tuple,
        "list_keys": tuple,
        "queue_push": lambda: (rng.choice(["q1", "q2"]), value()),
        "queue_pop": lambda: (rng.choice(["q1", "q2"]), False),
        "queue_len": lambda: (rng.choice(["q1", "q2"]),),
        "barrier": lambda: ("gate", rng.randint(1, 4), BRIEF),
        read: lambda: ([*keys(), *rng.sample(["n", "m", "gate"], rng.randint(0, 1))],),
    }
    return [(name, makers[name]()) for name in rng.choices(list(makers), k=count)]


def outcome(store, name, arguments):
    try:
        result = name(store, *arguments) if callable(name) else getattr(store, name)(*arguments)
    except RuntimeError as error:
        return type(error)
    return sorted(result) if name == "list_keys" else result


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_random_sequence_of_every_operation_gets_pytorchs_answers(port, seed):
    reference = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=AMPLE)
    ours, theirs = client(port), client(reference.port)
    calls = random_calls(seed, 1000)
    assert len({name for name, _ in calls}) == 15
    for step, (name, arguments) in enumerate(calls):
        expected = outcome(theirs, name, arguments)
        # On a busy machine a brief wait can run out though the answer is on its way.
        patient = [AMPLE if argument is BRIEF and expected is None else argument for argument in arguments]
        assert outcome(ours, name, patient) == expected, (step, name)


def test_blocked_clients_are_woken(port):
    store = client(port)
    with ThreadPoolExecutor(6) as pool:
        getter = pool.submit(lambda: client(port).get("late"))
        poppers = [pool.submit(lambda: client(port).queue_pop("jobs")) for _ in range(2)]
        arrivals = [pool.submit(lambda: client(port).barrier("gate", 4)) for _ in range(3)]
        wait_until(lambda: store.check(["gate"]) and store.get("gate") == b"3")
        assert not any(future.done() for future in [getter, *poppers, *arrivals])
        store.barrier("gate", 4)
        store.set("late", b"v" * 2**23)
        store.queue_push("jobs", "x")
        store.queue_push("jobs", "y")
        assert getter.result() == b"v" * 2**23
        assert sorted(future.result() for future in poppers) == [b"x", b"y"]
        assert [future.result() for future in arrivals] == [None] * 3


@pytest.mark.parametrize(
    "junk",
    [
        b"POST / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\n\r\n",
        random.Random(0).randbytes(999),
        b"\x00wrong",
        VALIDATE + b"\x01" + struct.pack("<Q", 2**62),
        VALIDATE + b"\x01" + struct.pack("<Q", 1) + b"k" + struct.pack("<Q", 2**31),
        VALIDATE + b"\x0a" + struct.pack("<Q", 2**40),
        VALIDATE + b"\x63",
        VALIDATE + b"\x04" + struct.pack("<Q", 5) + b"/word" + struct.pack("<q", 1),
    ],
    ids=range(9),
)
def test_junk_loses_its_own_connection_only(port, junk):
    store = client(port)
    store.set("word", "kept")
    with socket.create_connection(("127.0.0.1", port), timeout=20) as stranger:
        stranger.sendall(junk)
        try:
            answer = stranger.recv(1)
        except ConnectionResetError:
            answer = b""
    assert answer == b""
    assert store.get("word") == b"kept"


def test_each_attempt_gets_an_empty_store_and_one_number(box):
    worker = box.script("""
        from torch.distributed import TCPStore
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        print(attempt, store.check([f"stale{rank}"]))
        store.set(f"stale{rank}", "x")
        store.wait(["stale0", "stale1"])
        if attempt == "0":
            sys.exit(5) if rank else time.sleep(999)
    """)
    for node in box.static_job(2, "--max-restarts=1", worker):
        assert node.ends_with(0).out == "0 False\n1 False\n"


@pytest.mark.parametrize(("allowed", "admitted"), [("10.1.0.0/30", False), ("fd00::/8, 10.1.0.0/24", True)])
def test_store_allow(box, lab, allowed, admitted):
    a, b, outsider = *lab.hosts("a", "b"), lab.host("c")
    lab.plug(outsider, "b-eth0", "eth0", "10.1.0.9/24")
    ping = (
        "import socket; s = socket.create_connection(('10.1.0.1', 29400));"
        f"s.sendall({VALIDATE!r} + b'\\x0dping'); assert s.recv(4) == b'ping'"
    )
    flags = ["--nnodes=2", "--rdzv-endpoint=10.1.0.1", "--store-allow", allowed]
    nodes = [box.start(*flags, box.script(f"{ping}\nready(); wait_for('go')"), on=host) for host in (a, b)]
    box.pid("rank0"), box.pid("rank1")
    box.spawn([*outsider, sys.executable, "-c", ping]).ends_with(0 if admitted else 1)
    box.write("go", "")
    assert ("refused 10.1.0.9" in nodes[0].ends_with(0).err) != admitted


@pytest.mark.parametrize(
    ("version", "env", "served"),
    [
        ("2.3.0", {}, True),
        ("2.10.0a0+git1", {}, True),
        ("2.2.2+cu121", {}, False),
        ("1.13.1", {}, False),
        ("", {}, False),
        ("2.16.0", {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}, False),
        ("2.16.0", {"TORCH_TCPSTORE_TLS_PSK": "secret"}, False),
    ],
)
def test_one_node_that_cannot_use_our_store_leaves_it_to_rank_zero(box, version, env, served):
    python, _ = python_with_torch(box.directory / "env", version)
    bind = "    import socket\n    socket.create_server(('127.0.0.1', int(os.environ['MASTER_PORT'])))"
    flags = ["--nodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    nodes = [
        box.start(*flags, "--node-rank=0", box.write("0/w.py", DUMP_ENV + ("" if served else bind))),
        box.start(*flags, "--node-rank=1", box.write("1/w.py", DUMP_ENV), env=env | {"PYTHON_EXEC": python}),
    ]
    for rank, node in enumerate(nodes):
        node.ends_with(0)
        assert box.worker_env(rank)["TORCHELASTIC_USE_AGENT_STORE"] == str(served)


def test_rank_zero_away_from_the_endpoint_hosts_the_store_on_its_own_address(box, lab):
    hosts = lab.hosts("a", "b")
    flags = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=10.1.0.1"]
    show = ["--no-python", "printenv", "MASTER_ADDR"]
    nodes = [box.start(*flags, f"--node-rank={1 - index}", *show, on=host) for index, host in enumerate(hosts)]
    assert [node.ends_with(0).out for node in nodes] == ["10.1.0.2\n"] * 2


def test_a_script_with_a_port_of_its_own_under_an_older_torch_gets_a_hint(box):
    python, _ = python_with_torch(box.directory / "env", "2.13.0")
    box.start(box.script("wait_for('go')"), env={"PYTHON_EXEC": python}).wait_for(
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    )


def test_jax_gets_a_port_of_its_own_and_one_gpu_for_each_worker(box):
    packages = give_gpus(box, 2)
    (packages / "jax.py").touch()
    box.run("--nodes=1", box.write("w.py", DUMP_ENV))
    first, second = box.worker_env(0), box.worker_env(1)
    assert first["JAX_COORDINATOR_ADDRESS"] == second["JAX_COORDINATOR_ADDRESS"] != f"127.0.0.1:{first['MASTER_PORT']}"
    assert (first["JAX_LOCAL_DEVICE_IDS"], second["JAX_LOCAL_DEVICE_IDS"]) == ("0", "1")
