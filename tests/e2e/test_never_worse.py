"""Whenever a job runs under the user's own environment, gpulaunch runs it, on all its GPUs and with no less network.

Each seed makes machines, users' variables, a script and probes that lie. It makes none of what is proof by itself:
wrong values, floors and flags, a site's own refusal, or a dead TCP path.
"""

import random
from dataclasses import dataclass, replace

import pytest

from fabrics import fabric
from harness import STANDINS, on_standins, wait_until
from hosts import JOB
from machines import give_gpus, networks_used, training_script

pytestmark = on_standins

LIES = [
    {"PROBE_STANDIN_FAILING_RANK": 0},
    {"PROBE_STANDIN_FAILS_FROM_SIZE": 2},
    {"PROBE_STANDIN_BAD_GPU": 0, "PROBE_STANDIN_CONTEXT_ERROR": 214},
    {"PROBE_STANDIN_UNLISTED_GPUS": 1},
    {"PROBE_STANDIN_CUDA_VERSION": 11080},
    {"PROBE_STANDIN_INIT_ERROR": 802},
    {"PROBE_STANDIN_INIT_CRASHES": 1},
    {"PROBE_STANDIN_NCCL_VERSION": 22005},
    {"PROBE_STANDIN_VERBS_ABORTS": 1},
    {"PROBE_STANDIN_REGISTRATION_ERROR": 12},
]
USERS = [
    {"NCCL_IB_HCA": "mlx5"},
    {"NCCL_IB_HCA": "=mlx5_0"},
    {"NCCL_IB_HCA": "^mlx5_1"},
    {"NCCL_IB_DISABLE": 1},
    {"NCCL_NET": "IB"},
    {"NCCL_NET": "Socket"},
    {"NCCL_NET_PLUGIN": STANDINS / "verbs/libibverbs.so.1"},
    {"NCCL_SOCKET_IFNAME": "eth"},
    {"NCCL_SOCKET_IFNAME": "ib7"},
    {"NCCL_IB_PKEY_VALUE": "0x8001"},
]
SCRIPTS = [{"NCCL_IB_DISABLE": "1"}, {"NCCL_SOCKET_IFNAME": "eth0"}, {"NCCL_IB_HCA": "=mlx5_0"}, {"NCCL_NET": "Socket"}]
# From a profile that does not fit the machine.
WRONG_SETTINGS = ['NCCL_NET = "Elsewhere"', 'NCCL_SOCKET_IFNAME = "ib7"']


@dataclass
class World:
    gpus: int
    layouts: list
    second_network: bool
    users: dict
    lies: list
    script: dict
    profile: str


def some(rng, options, chance):
    return {name: value for option in options if rng.random() < chance for name, value in option.items()}


def make_ports(rng, hosts):
    rails = rng.choice([0, 1, 2, 2])
    layouts = [{f"mlx5_{n}": {"lid": n + 1, "fabric": n + 1} for n in range(rails)} for _ in range(hosts)]
    for layout in layouts if rails and rng.random() < 0.3 else []:
        layout["mlx5_9"] = {"lid": 0, "rate": 100}
    for port in [port for layout in layouts for port in layout.values()]:
        if rng.random() < 0.25:
            port["lid"] = rng.choice([0, 7])
        if rng.random() < 0.03:
            port["fabric"] = 0
    return layouts


def make_world(seed):
    rng = random.Random(seed)
    hosts = rng.choice([1, 2, 2, 3])
    script = some(rng, SCRIPTS, 0.08)
    users = some(rng, USERS, 0.08)
    if users.get("NCCL_SOCKET_IFNAME") == "ib7":
        script["NCCL_SOCKET_IFNAME"] = "eth0"
    world = World(
        gpus=rng.choice([1, 2]) if hosts > 1 else 2,
        layouts=make_ports(rng, hosts),
        second_network=rng.random() < 0.3,
        users=users,
        lies=[some(rng, LIES, 0.08) for _ in range(hosts)],
        script=script,
        profile=rng.choice(WRONG_SETTINGS) if rng.random() < 0.15 else "",
    )
    # Any other fault brings a second opinion, which would hide a network that was dropped without one.
    return replace(world, users={}, lies=[{}] * hosts, script={}, profile="") if seed % 3 == 2 else world


def build(box, lab, world):
    give_gpus(box, world.gpus)
    hosts = fabric(box, lab, *world.layouts, env=world.users | {"STANDIN_NCCL_IS_PACED": 1})
    if world.second_network:
        for number, host in enumerate(hosts, 1):
            lab.plug(host, "second", "eth1", f"10.2.0.{number}/24", rate="100mbit")
    box.write("site/platforms/mine.toml", f'version = 1\nname = "mine"\n[[match]]\npaths = "/"\n[env]\n{world.profile}')
    return hosts, training_script(box, f"os.environ.update({world.script!r})")


def run_plainly(box, world, hosts, script):
    """As torchrun would. Each rank's network, or nothing if the job fails."""
    size = len(hosts) * world.gpus
    ranks = [
        box.spawn(
            [*hosts[rank // world.gpus], box.env["PYTHON_EXEC"], script],
            env={"RANK": rank, "LOCAL_RANK": rank % world.gpus, "WORLD_SIZE": size, "MASTER_PORT": 1},
        )
        for rank in range(size)
    ]
    wait_until(lambda: any(rank.process.poll() for rank in ranks) or not any(rank.running for rank in ranks))
    box.close()
    used = networks_used(box)
    return None if any(rank.process.returncode for rank in ranks) else used


def shortfall(box, lab, world, *flags):
    """How gpulaunch did worse; empty if it did not, and None if the job does not run in any case."""
    hosts, script = build(box, lab, world)
    if not (plain := run_plainly(box, world, hosts, script)):
        return None
    command = [f"--nodes={len(hosts)}", *JOB, "--site-dir=site", *flags, script]
    nodes = [box.start(*command, on=host, env=lies) for host, lies in zip(hosts, world.lies, strict=True)]
    wait_until(lambda: not any(node.running for node in nodes))
    ours = networks_used(box)
    if status := nodes[0].process.returncode:
        return f"status {status}\n{nodes[0].err}"
    if len(ours) != len(plain):
        return f"{len(ours)} of {len(plain)} GPUs\n{nodes[0].err}"
    if min(rate for _, rate in ours) < min(rate for _, rate in plain):
        return f"less network: {ours} against {plain}\n{nodes[0].err}"
    return ""


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 120))])
def test_a_job_that_runs_plainly_runs_no_worse(box, lab, seed):
    world = make_world(seed)
    if (found := shortfall(box, lab, world)) is None:
        pytest.skip("this job fails without gpulaunch too")
    assert not found, f"{world}\n{found}"


@pytest.mark.parametrize(
    ("hook", "reply", "verdict"),
    [
        ("inspect", '{"findings": [{"id": "guess", "severity": "error", "message": "a guess"}]}', "status 69"),
        ("configure", '{"changes": [{"name": "NCCL_IB_DISABLE", "value": "1", "why": "a guess"}]}', "less network"),
        ("prepare", '{"changes": [{"name": "CUDA_VISIBLE_DEVICES", "value": "0", "why": "a guess"}]}', "2 of 4 GPUs"),
    ],
)
def test_a_launcher_that_acts_on_a_guess_is_caught(box, lab, hook, reply, verdict):
    describe = f'{{"protocols": [1], "hooks": ["{hook}"]}}'
    box.write("bug.sh", f"#!/bin/sh\ngrep -q '\"hook\":\"describe\"' && echo '{describe}' || echo '{reply}'")
    config = box.write("bug.toml", "[plugin.health]\nmegabytes = 0.25\nmemory_megabytes = 0.25\nmatrix_size = 16\n")
    config.write_text(config.read_text() + "[plugin.bug]\ncommand = './bug.sh'")
    world = World(2, [{"mlx5_0": 1}] * 2, False, {}, [{}, {}], {}, "")
    assert shortfall(box, lab, world, "--config", config).startswith(verdict)
