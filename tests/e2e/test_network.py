"""The network plugin and the TCP check, on test hosts."""

import os
import re
import sys

import pytest

from harness import finding_ids, message, variables
from hosts import JOB, doctor


def test_the_fast_network_is_set_in_each_librarys_grammar(box, lab):
    for report in doctor(box, lab.case_a()):
        assert variables(report) == {
            "NCCL_SOCKET_IFNAME": "=net1",
            "GLOO_SOCKET_IFNAME": "net1",
            "UCX_NET_DEVICES": "net1",
        }
        assert re.search(
            r"net1 measured .*not used: eth0 measured \d+ Mb/s", report["env"]["NCCL_SOCKET_IFNAME"]["why"]
        )
        assert finding_ids(report) == ["health.collective_skipped"]


def test_the_default_network_is_kept_when_it_is_the_fast_one(box, lab):
    hosts = lab.hosts("a", "b")
    lab.wire(hosts, "net1", "10.2.0.{}/24", rate="100mbit")
    assert [variables(report)["NCCL_SOCKET_IFNAME"] for report in doctor(box, hosts)] == ["=eth0"] * 2


def test_equally_good_networks_are_all_kept(box, lab):
    hosts = lab.hosts("a", "b", rate="50mbit")
    lab.wire(hosts, "net1", "10.2.0.{}/24", rate="50mbit")
    for report in doctor(box, hosts):
        assert variables(report)["NCCL_SOCKET_IFNAME"] == "=eth0,net1"
        assert variables(report)["GLOO_SOCKET_IFNAME"] == "eth0"


@pytest.mark.slow
def test_an_answer_queued_behind_the_peers_data_does_not_halve_a_rate(box, lab):
    """Whether it queues depends on how the two senders fall into step, and busy cores vary that."""
    hosts = lab.hosts("a", "b", rate="50mbit")
    lab.wire(hosts, "net1", "10.2.0.{}/24", rate="50mbit")
    box.busy_the_cores(len(os.sched_getaffinity(0)))
    for _ in range(60):
        why = doctor(box, hosts)[0]["env"]["NCCL_SOCKET_IFNAME"]["why"]
        assert [int(rate) > 30 for rate in re.findall(r"measured (\d+) Mb/s", why)] == [True, True], why


def test_each_host_gets_its_own_name_for_the_network(box, lab):
    hosts = lab.hosts("a", "b", rate="100mbit")
    for number, (host, name) in enumerate(zip(hosts, ["ens5", "enp3s0"], strict=True), 1):
        lab.plug(host, "fast", name, f"10.2.0.{number}/24")
    assert [variables(report)["GLOO_SOCKET_IFNAME"] for report in doctor(box, hosts)] == ["ens5", "enp3s0"]


def test_a_routed_network_with_no_common_subnet_is_found(box, lab):
    hosts = lab.hosts("a", "b", "c", rate="100mbit")
    lab.wire(hosts, "net1", "10.2.{}.1/32")
    for host in hosts:
        host.sh("ip route add 10.2.0.0/16 dev net1")
    assert {variables(report)["NCCL_SOCKET_IFNAME"] for report in doctor(box, hosts)} == {"=net1"}


def test_bridges_and_dead_ends_are_passed_over_without_an_alarm(box, lab):
    hosts = [lab.host("a"), lab.host("b")]
    for number, host in enumerate(hosts, 1):
        lab.plug(host, f"own{number}", "cni0", "172.17.0.1/16")
        lab.plug(host, f"cut{number}", "ib0", f"10.3.0.{number}/24")
    lab.wire(hosts, "eth0", "10.1.0.{}/24")
    for report in doctor(box, hosts, "--strict"):
        assert variables(report)["NCCL_SOCKET_IFNAME"] == "=eth0"
        assert "ib0 does not reach every node" in report["env"]["NCCL_SOCKET_IFNAME"]["why"]


@pytest.mark.parametrize(
    ("fault", "finding"), [("dropped", "network.faster_network_broken"), ("down", "network.faster_network_missing")]
)
def test_falling_back_to_the_slow_network_is_never_silent(box, lab, fault, finding):
    pods = lab.case_a()
    pods[2].drop("iifname net1") if fault == "dropped" else pods[2].sh("ip link set net1 down")
    for report in doctor(box, pods):
        assert variables(report)["NCCL_SOCKET_IFNAME"] == "=eth0"
        assert finding_ids(report, "warning") == [finding]
        assert "pod3" in message(report, finding)


def test_the_users_interface_wins_and_the_other_variables_follow_it(box, lab):
    for report in doctor(box, lab.case_a(), env={"NCCL_SOCKET_IFNAME": "eth"}):
        assert variables(report) == {
            "NCCL_SOCKET_IFNAME": "eth",
            "GLOO_SOCKET_IFNAME": "eth0",
            "UCX_NET_DEVICES": "eth0",
        }
        assert "net1 measured" in message(report, "network.user_interface_slow")


def test_a_setting_in_nccl_conf_is_not_overridden(box):
    conf = box.write("nccl.conf", "# site\nNCCL_SOCKET_IFNAME=lo\n")
    job = box.run(
        "--no-python", "sh", "-c", "echo ${NCCL_SOCKET_IFNAME-unset} $GLOO_SOCKET_IFNAME", env={"NCCL_CONF_FILE": conf}
    )
    assert job.out == "unset lo\n"


@pytest.mark.parametrize("env", [{"NCCL_SOCKET_IFNAME": "=nosuch"}, {"GLOO_SOCKET_IFNAME": "^docker"}])
def test_a_setting_that_selects_nothing_is_a_warning_that_strict_makes_fatal(box, env):
    assert "warning" in box.run("--no-python", "true", env=env).err
    assert (
        "--ignore network.user_interface_missing" in box.run("--strict", "--no-python", "true", env=env, status=69).err
    )
    box.run("--strict", "--ignore=network.user_interface_missing", "--no-python", "true", env=env)


def test_a_dead_link_on_the_only_network_stops_every_node_before_the_entrypoint(box, lab):
    hosts = lab.hosts("a", "b", "c")
    hosts[2].drop("tcp flags == syn")
    config = box.write("c.toml", "[plugin.network]\nconnect_timeout = 0.5\n[plugin.health]\nconnect_timeout = 2\n")

    def launch(*flags):
        return [
            box.start("--nodes=3", *JOB, "--config", config, *flags, "--no-python", "touch", "ran", on=h) for h in hosts
        ]

    for node in launch():
        assert "error on c: this node fails with b, a, which work with others" in node.ends_with(69).err
        assert "b cannot send to c at 10.1.0.3: connection timed out" in node.err
        assert "--ignore health.link_dead" in node.err
    assert not box.exists("ran")
    for node in launch("--check=off"):
        node.ends_with(0)
    assert box.exists("ran")


def test_a_link_that_damages_data_is_caught(box, lab):
    hosts = lab.hosts("a", "b")
    # Rewrites a word of every large segment, and mends the checksum as a faulty middlebox would.
    hosts[1].sh(
        "nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; "
        "add rule ip t c tcp sport > 29400 ip length > 1000 @th,800,32 set 0'"
    )
    for report in doctor(box, hosts, status=69):
        assert "data sent to b at 10.1.0.2 arrived damaged" in message(report, "health.wrong_values")


def test_env_prints_a_script_for_a_job_of_nodes_like_this_one(box, lab):
    (host,) = lab.hosts("a")
    lab.plug(host, "other", "ib0", "10.3.0.1/24")
    script = box.run("env", on=host).out
    assert (
        box.spawn(["sh", "-c", f"{script}echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME"]).ends_with(0).out
        == "=ib0 ib0\n"
    )
    report = box.run("env", "--json", on=host).json
    assert report["version"] == 1
    assert all(entry["why"] for entry in report["env"].values())
    assert variables(report)["UCX_NET_DEVICES"] == "ib0"


def test_a_veth_and_a_bridge_on_the_host_are_never_chosen_and_a_list_that_takes_them_is_explained(box, lab):
    hosts = [lab.host("a"), lab.host("b")]
    for number, host in enumerate(hosts, 1):
        lab.plug(host, f"own{number}", "veth1a2b", f"fe80::{number}/64")
        lab.plug(host, f"own{number}", "docker0", "172.17.0.1/16")
    lab.wire(hosts, "eth0", "10.1.0.{}/24")
    for report in doctor(box, hosts, "--strict"):
        assert (variables(report)["NCCL_SOCKET_IFNAME"], variables(report)["GLOO_SOCKET_IFNAME"]) == ("=eth0", "eth0")
    for report in doctor(box, hosts, "--strict", env={"NCCL_SOCKET_IFNAME": "^lo,docker,veth"}):
        assert variables(report)["GLOO_SOCKET_IFNAME"] == "eth0"
    for report in doctor(box, hosts, env={"NCCL_SOCKET_IFNAME": "^lo"}):
        assert "also selects docker0" in message(report, "network.user_matches_too_much")


def test_loopback_is_a_fault_only_across_hosts(box, lab):
    env = {"NCCL_SOCKET_IFNAME": "lo"}
    box.run("doctor", "--nodes=2", "--strict", env=env)
    for report in doctor(box, lab.hosts("a", "b"), env=env):
        assert "from the environment, selects lo" in message(report, "network.user_interface_loopback")


def test_an_mtu_that_differs_is_named(box, lab):
    hosts = lab.hosts("a", "b")
    hosts[1].sh("ip link set eth0 mtu 1400")
    for report in doctor(box, hosts):
        assert "1400 on b and 1500 on a" in message(report, "network.mtu_mismatch")


def test_the_full_check_sends_data_through_the_real_ucx_on_the_chosen_network(box, lab):
    pods = lab.case_a()
    box.env["PYTHON_EXEC"] = os.path.realpath(sys.executable)
    # Between these hosts, a rate only says who had the processor.
    flags = ["--check=full", "--ignore=health.node_slow,health.link_slow"]
    for report in doctor(box, pods, *flags, "--strict"):
        assert [c["details"]["lanes"] for c in report["checks"] if "UCX" in c["summary"]] == [["tcp/net1"]]
    for report in doctor(box, pods, *flags, env={"UCX_TLS": "rc"}):
        assert [name for name in finding_ids(report, "error", "warning") if "_slow" not in name] == [
            "network.ucx_failed"
        ]
