"""The real kernel, libibverbs and UCX, on software RoCE."""

import json

import pytest

from guests import run_in_guests
from harness import finding_ids, message, variables

pytestmark = pytest.mark.slow

# rxe lists a macvlan's GIDs and carries no traffic for them, while ping and TCP work. UCX needs its check of the
# destination GID turned off on rxe; with it on, UCX times out and aborts.
SCRIPT = """
    printf '[plugin.network]\\nucx_timeout = 60\\nconnect_timeout = 3\\n' >/tmp/slow.toml
    export PYTHON_EXEC=/usr/bin/true GPULAUNCH_CONFIG=/tmp/slow.toml GPULAUNCH_CHECK_TIMEOUT=150
    export UCX_UD_VERBS_ETH_DGID_CHECK=n
    endpoint=10.72.1.1
    port=29400
    check() {
        local name=$1; shift
        port=$((port + 1))
        echo "== $name"
        gpulaunch doctor --nodes 2 --rdzv-endpoint $endpoint:$port --report /share/$name.$NODE.json "$@" || true
    }
    check healthy --require-rdma
    UCX_UD_VERBS_ETH_DGID_CHECK=y UCX_UD_TIMEOUT=3s check ucx_aborts
    gpulaunch topo
    gpulaunch snapshot /tmp/saved
    gpulaunch env --json >/share/live.$NODE.json
    gpulaunch env --json --sysroot /tmp/saved >/share/replayed.$NODE.json

    echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
    ip address del 10.72.1.$NODE/24 dev eth0
    ip link add mv0 link eth0 type macvlan mode bridge
    ip address add 10.72.2.$NODE/24 dev mv0
    ip link set mv0 up
    endpoint=10.72.2.1
    check dead
    check dead_and_required --require-rdma

    ip address add 10.72.1.$NODE/24 dev eth0
    endpoint=10.72.1.1
    check dead_gid_first --require-rdma
"""


def test_doctor_between_two_guests(box):
    share = run_in_guests(box, SCRIPT)
    print((share / "log.1").read_text())

    def reports(name):
        return [json.loads((share / f"{name}.{node}.json").read_text()) for node in (1, 2)]

    def details(report, phase):
        return next(c["details"] for c in report["checks"] if (c["plugin"], c["phase"]) == ("network", phase))

    for report in reports("healthy") + reports("dead_gid_first"):
        found = variables(report)
        assert (report["status"], finding_ids(report, "error", "warning")) == (0, [])
        assert (found["NCCL_IB_HCA"], found["NCCL_NET"]) == ("=rxe0:1", "IB")
        assert found["UCX_NET_DEVICES"].startswith("rxe0:1,")
        assert details(report, "choose")["ports"]["used"][0]["gid"]["address"] == "10.72.1.1"
        assert details(report, "choose")["rdma_proven"]
        assert "rc_verbs/rxe0:1" in details(report, "verify")["lanes"]

    for report in reports("dead_gid_first"):
        found, table = variables(report), report["inventory"]["rdma_ports"][0]["gids"]
        assert [gid["netdev"] for gid in table if ":" not in gid["address"]] == ["mv0", "eth0"]
        (right,) = (str(gid["index"]) for gid in table if gid["address"].startswith("10.72.1."))
        # Which of the two NCCL gets depends on the release that this machine has.
        assert found.get("NCCL_IB_GID_INDEX") == right or found["NCCL_IB_ADDR_RANGE"] == "10.72.0.0/23"
        assert found["UCX_IB_GID_INDEX"] == right

    for report in reports("ucx_aborts"):
        assert (report["status"], finding_ids(report, "error", "warning")) == (0, ["network.ucx_failed"])
        assert any("SIGABRT" in finding["message"] for finding in report["findings"])

    for report, required in zip(reports("dead"), reports("dead_and_required"), strict=True):
        assert "10.72.2.1" in message(report, "network.rdma_dead")
        assert (report["status"], variables(report)["NCCL_NET"], required["status"]) == (0, "Socket", 69)

    for live, replayed in zip(reports("live"), reports("replayed"), strict=True):
        assert (replayed["env"], replayed["inventory"]["rdma_ports"]) == (live["env"], live["inventory"]["rdma_ports"])
