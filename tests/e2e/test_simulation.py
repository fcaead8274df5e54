"""The state machines through seeded faults, in simulated time."""

import pytest

from harness import BUILD

SIMULATION = BUILD / "tests" / "simulation"


def test_no_duplicate_rank_no_two_attempts_at_once_and_no_endless_wait(box):
    run = box.spawn([SIMULATION, 10_000])
    assert run.process.wait() == 0, run.out


@pytest.mark.parametrize("bug", ["keeper-ignores-lease", "reset-taken-for-close"])
def test_a_planted_bug_is_found(box, bug):
    assert "two attempts train at once" in box.spawn([SIMULATION, 10_000, bug]).ends_with(1).out
