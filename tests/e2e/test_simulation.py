"""The state machines through seeded faults in simulated time, and a job of simulated nodes."""

import re

import pytest

from harness import BUILD

SIMULATION = BUILD / "tests" / "simulation"


def test_no_duplicate_rank_no_two_attempts_at_once_and_no_endless_wait(box):
    run = box.spawn([SIMULATION, 10_000])
    assert run.process.wait() == 0, run.out
    outlived_node_0 = re.findall(r"\d+", run.out.splitlines()[-1])
    assert min(map(int, outlived_node_0)) > 20, run.out


@pytest.mark.parametrize("bug", ["keeper-ignores-lease", "reset-taken-for-close"])
def test_a_planted_bug_is_found(box, bug):
    assert "two attempts train at once" in box.spawn([SIMULATION, 10_000, bug]).ends_with(1).out


def test_a_job_of_simulated_nodes_passes_every_real_decision_without_an_alarm(box):
    figures = box.spawn([BUILD / "swarm", 100, 0]).ends_with(0).json
    summaries = "\n".join(figures["summaries"])
    assert "RDMA over InfiniBand through 8 ports" in summaries
    assert "UCX 1.19.0 transfer around 100 nodes" in summaries
    assert "all-reduce on 800 ranks, every element right" in summaries
    assert "checked flash_attn" in summaries
    assert not [alarm for alarm in figures["alarms"] if "silent" not in alarm and "is back" not in alarm]
