"""Finding the bad node or link among eight test hosts, over TCP, and doctor's account of it."""

import html.parser
import os
import re
import sys

import pytest

from harness import DUMP_ENV, alarms, details, message, variables
from hosts import JOB, doctor


@pytest.fixture
def hosts(box, lab):
    box.env["GPULAUNCH_CONFIG"] = box.write("quick.toml", "[plugin.health]\nconnect_timeout = 2")
    # Or the full check would import torch on every host.
    box.env["PYTHON_EXEC"] = os.path.realpath(sys.executable)
    return lab.hosts(*(f"n{number}" for number in range(1, 9)), rate="100mbit")


def shape(host, rate):
    host.sh(f"tc qdisc replace dev eth0 root tbf rate {rate} burst 32kb latency 50ms")


def blamed(report):
    return [(f["id"], f["node"]) for f in report["findings"] if f["id"] in alarms(report) and "health." in f["id"]]


def test_a_node_whose_fast_link_is_dead_is_named(box, lab, hosts):
    lab.wire(hosts, "net1", "10.2.0.{}/24")
    for host in hosts:
        shape(host, "20mbit")
    hosts[4].drop("iifname net1")
    assert "n5" in message(doctor(box, hosts)[0], "network.faster_network_broken")
    for report in doctor(box, hosts, env={"GLOO_SOCKET_IFNAME": "net1"}, status=69):
        assert blamed(report) == [("health.link_dead", "n5")]


def test_a_node_at_a_tenth_of_the_speed_is_named(box, hosts):
    shape(hosts[2], "10mbit")
    for report in doctor(box, hosts):
        assert blamed(report) == [("health.node_slow", "n3")]
        assert re.match(r"this node reaches (\d|1\d)(\.\d+)? Mb/s at best", message(report, "health.node_slow"))


def test_only_the_full_check_finds_one_broken_pair(box, hosts):
    hosts[5].drop("ip saddr 10.1.0.3")
    assert alarms(doctor(box, hosts)[0]) == []
    for report in doctor(box, hosts, "--check=full", status=69):
        assert blamed(report) == [("health.link_dead", "")]
        assert message(report, "health.link_dead").startswith("the link between n3 and n6 fails")
        links = details(report, "health")["links"]
        assert (len(links), [link[:2] for link in links if link[2] == 0]) == (28, [[2, 5]])


@pytest.mark.slow
@pytest.mark.parametrize("shaped", [True, False])
def test_healthy_runs_on_busy_cores_blame_nobody(box, hosts, shaped):
    for host in [] if shaped else hosts:
        host.sh("tc qdisc del dev eth0 root")
    box.busy_the_cores(2)
    for _ in range(10):
        assert alarms(doctor(box, hosts)[0]) == []


@pytest.mark.parametrize("fault", ["dead", "slow", "dead fast link"])
def test_an_elastic_job_starts_without_the_bad_node(box, lab, hosts, fault):
    if fault == "dead fast link":
        lab.wire(hosts, "net1", "10.2.0.{}/24")
        for host in hosts:
            shape(host, "20mbit")
        hosts[3].drop("iifname net1")
    else:
        hosts[3].drop("tcp flags == syn") if fault == "dead" else shape(hosts[3], "10mbit")
    script = box.write("w.py", DUMP_ENV)
    nodes = [box.start("--nodes=7:8", *JOB, f"--report={n}.json", script, on=host) for n, host in enumerate(hosts)]
    for node in nodes:
        node.ends_with(69 if node is nodes[3] else 0)
    assert re.search(r"warning on n4: .*\.host_excluded\]", nodes[0].err)
    assert [box.worker_env(rank)["WORLD_SIZE"] for rank in range(7)] == ["7"] * 7
    assert variables(box.read_json("0.json"))["GLOO_SOCKET_IFNAME"] == ("net1" if "fast" in fault else "eth0")


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def test_doctor_shows_progress_and_ends_in_a_table_and_its_page_keeps_text_as_text(box, lab):
    name, said = 'a"><img src=x>', "</td><script>alert(1)</script> &amp;"
    hosts = lab.hosts("a", "b", "c")
    box.spawn([*hosts[0], "python3", "-c", f"import socket; socket.sethostname({name!r})"]).ends_with(0)
    reply = {"protocols": [1], "hooks": ["inspect"], "findings": [{"id": "x", "message": said}]}
    box.write("p.py", f"#!/usr/bin/env python3\nimport json\nprint(json.dumps({reply!r}))")
    config = box.write("c.toml", "[plugin.mine]\ncommand = ['./p.py']")
    nodes = [
        box.start("doctor", "--nodes=3", *JOB, "--config", config, f"--html={n}.html", on=host)
        for n, host in enumerate(hosts)
    ]
    assert "checking" in nodes[0].ends_with(0).err
    assert re.search(r"^health +partly skipped +TCP exchange around 3 nodes", nodes[0].out, re.MULTILINE)
    page = Page((box.directory / "0.html").read_text())
    assert name in page.text
    assert said in page.text
    assert "svg" in page.tags
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
