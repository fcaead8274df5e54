"""The proof of the RDMA plan between nodes, on test hosts with a stand-in libibverbs."""

import pytest

from fabrics import WITHOUT_IPC_LOCK, fabric, port_lists
from harness import alarms, finding_ids, message, variables
from hosts import doctor
from machines import give_gpus


def test_every_port_is_proved_and_each_node_gets_its_own_names(box, lab):
    hosts = fabric(box, lab, {"mlx5_0": 1, "mlx5_1": 2}, {"ibp1": 1, "ibp2": 2}, {"x": 2, "y": 1})
    reports = doctor(box, hosts, "--require-rdma", "--strict")
    assert port_lists(reports) == ["=mlx5_0:1,mlx5_1:1", "=ibp1:1,ibp2:1", "=x:1,y:1"]
    assert all("checked RDMA write" in report["env"]["NCCL_IB_HCA"]["why"] for report in reports)


def test_a_dead_port_takes_only_itself_out_of_a_flat_fabric(box, lab):
    reports = doctor(box, fabric(box, lab, {"p": 1, "q": 1}, {"p": 1, "q": 0}, {"p": 1, "q": 1}))
    assert port_lists(reports) == ["=p:1,q:1", "=p:1", "=p:1,q:1"]
    assert "b has 1 port with 400 Gb/s; a, c have 2 ports" in message(reports[0], "network.rdma_uneven")


def test_a_dead_port_takes_its_whole_rail_where_rails_do_not_meet(box, lab):
    reports = doctor(box, fabric(box, lab, {"p": 1, "q": 2}, {"p": 1, "q": 0}, {"p": 1, "q": 2}))
    assert port_lists(reports) == ["=p:1"] * 3
    assert alarms(reports[0]) == ["network.rdma_port_unreachable"]


def test_a_fast_direct_cable_gives_way_to_the_network_that_reaches_everyone(box, lab):
    cluster = {"lid": 1, "rate": 100}
    reports = doctor(
        box, fabric(box, lab, {"cable": 7, "net": cluster}, {"cable": 7, "net": cluster}, {"net": cluster})
    )
    assert port_lists(reports) == ["=net:1"] * 3


def test_a_dead_fabric_moves_every_node_to_tcp_unless_rdma_is_required(box, lab):
    hosts = fabric(box, lab, {"mlx5_0": 1}, {"mlx5_0": 2})
    for report in doctor(box, hosts):
        assert "a mlx5_0:1 to b mlx5_0:1: completion error 12" in message(report, "network.rdma_dead")
        assert (variables(report)["NCCL_NET"], variables(report)["UCX_NET_DEVICES"]) == ("Socket", "eth0")
    doctor(box, hosts, "--require-rdma", status=69)


def test_a_node_without_rdma_is_named_before_nccl_can_hang(box, lab):
    give_gpus(box, 1)
    hosts = fabric(box, lab, {"mlx5_0": 1}, {})
    for report in doctor(box, hosts):
        assert "b has none (it has no InfiniBand or RoCE port)" in message(report, "network.rdma_not_everywhere")
        assert variables(report)["NCCL_NET"] == "Socket"
    for report in doctor(box, hosts, env={"NCCL_IB_HCA": "mlx5"}, status=69):
        assert "network.rdma_not_everywhere" in finding_ids(report, "error")


def test_one_nodes_variables_cannot_split_the_job(box, lab):
    hosts = fabric(box, lab, {"mlx5_0": 1}, {"mlx5_0": 1})
    reports = doctor(box, [hosts[0], [*hosts[1], "env", "NCCL_IB_DISABLE=1"]])
    assert [variables(report)["NCCL_NET"] for report in reports] == ["Socket"] * 2
    reports = doctor(box, [[*hosts[0], "env", "NCCL_NET=IB"], [*hosts[1], "env", "NCCL_NET=Socket"]])
    assert "a has IB; b has Socket" in message(reports[0], "network.transports_differ")


def test_a_users_port_that_reaches_nobody_is_named(box, lab):
    hosts = fabric(box, lab, {"p": 1, "q": 2}, {"p": 1, "q": 3})
    for report in doctor(box, hosts, env={"NCCL_IB_HCA": "=p,q"}):
        assert "selects q:1, which does not reach" in message(report, "network.user_port_unreachable")


def test_an_rdma_write_that_arrives_damaged_stops_the_launch(box, lab):
    hosts = fabric(box, lab, {"good": 1}, {"bad": 1}, env={"STANDIN_DAMAGING_DEVICE": "bad"})
    for report in doctor(box, hosts, status=69):
        assert "from b bad:1 to a good:1 arrived damaged" in message(report, "network.wrong_values")


@pytest.mark.parametrize("flaps", [True, False])
def test_a_link_that_goes_down_during_the_checks_is_named_and_old_totals_are_not(box, lab, flaps):
    hosts = fabric(box, lab, *[{"mlx5_0": {"counters/link_downed": 7}}] * 2)
    counter = "/sys/class/infiniband/mlx5_0/ports/1/counters/link_downed"
    for report in doctor(box, [hosts[0], [*hosts[1], "env", f"STANDIN_GROWING_COUNTER={counter * flaps}"]]):
        found = [(f["node"], f["message"]) for f in report["findings"] if f["severity"] == "warning"]
        assert found == [("b", "link_downed of RDMA port mlx5_0:1 grew from 7 to 8 during the checks")] * flaps


def test_a_test_that_crashes_sets_nothing_and_warns(box, lab):
    hosts = fabric(box, lab, {"mlx5_0": 1}, {"mlx5_0": 1})
    for report in doctor(box, [hosts[0], [*hosts[1], "env", "STANDIN_VERBS_ABORTS=1"]]):
        assert alarms(report) == ["network.rdma_inconclusive"]
        assert "on b, its process was killed by SIGABRT" in message(report, "network.rdma_inconclusive")
        assert sorted(variables(report)) == ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]


def test_memory_that_cannot_be_pinned_is_blamed_on_memlock(box, lab):
    hosts = fabric(box, lab, {"mlx5_0": 1}, {"mlx5_0": 1}, env={"STANDIN_REGISTRATION_ERROR": 12})
    for report in doctor(box, [[*host, "prlimit", "--memlock=65536", *WITHOUT_IPC_LOCK] for host in hosts]):
        assert "under a memlock limit of 64 KiB" in message(report, "network.rdma_unusable")
        assert variables(report)["NCCL_NET"] == "Socket"


@pytest.mark.parametrize(
    ("via", "findings"),
    [("IB/0/GDRDMA", []), ("IB/0", ["health.gpudirect_off"]), ("Socket/0", ["health.wrong_transport"])],
)
def test_nccls_own_log_must_confirm_the_plan(box, lab, via, findings):
    give_gpus(box, 1)
    hosts = fabric(box, lab, {"mlx5_0": 1}, {"mlx5_0": 1}, env={"STANDIN_NCCL_VIA": via})
    for report in doctor(box, hosts, "--require-rdma", status=69 if via.startswith("Socket") else 0):
        assert [name for name in finding_ids(report) if name.startswith("health.")] == findings
