"""How an attempt ended, when its machines are gone by the time that anyone looks."""

import pytest

from trainrig.results.outcome import HostOutcome, combine_outcomes

VANISHED = HostOutcome("host", "running", machine="gone")


def ended(code, reason=None, fetched=True, machine="gone"):
    return HostOutcome("host", "ended", code, reason, 1, machine, fetched=fetched)


@pytest.mark.parametrize(
    ("hosts", "status", "code"),
    [
        ([ended(139)], "failed", 139),
        ([ended(137)], "failed", 137),
        ([ended(1), ended(0)], "failed", 1),
        ([ended(143, "peer"), ended(3)], "failed", 3),
        ([ended(143, "move")], "moved", 143),
        ([ended(0, "move"), ended(130, "move")], "moved", 143),
        ([ended(143, "fault")], "faulted", 143),
        ([ended(143)], "failed", 143),
        ([ended(139, machine="reclaimed")], "failed", 139),
        ([ended(2, machine="reclaimed"), ended(0, "peer", machine="reclaimed")], "failed", 2),
        ([ended(143, machine="reclaimed")], "reclaimed", 143),
        ([ended(0, "shutdown", machine="reclaimed")], "reclaimed", 143),
        ([ended(1), HostOutcome("host", "running", machine="reclaimed")], "reclaimed", 143),
        ([ended(143, "shutdown")], "lost", 255),
        ([ended(0, fetched=False)], "lost", 255),
        ([ended(1), VANISHED], "lost", 255),
    ],
)
def test_a_machine_that_ended_after_its_job_does_not_change_the_verdict(hosts, status, code):
    outcome = combine_outcomes(hosts, deadline_passed=False)
    assert (outcome.status, outcome.exit_code) == (status, code)


@pytest.mark.parametrize(
    ("other", "status"),
    [
        (ended(0), "succeeded"),
        (ended(0, "notice"), "reclaimed"),
        (ended(0, "deadline"), "deadline"),
        (ended(0, "fault"), "faulted"),
        (ended(0, "user"), "stopped"),
        (ended(0, "shutdown"), "lost"),
        (ended(0, "peer"), "lost"),
        (VANISHED, "lost"),
        (HostOutcome("host", "running", machine="reclaimed"), "reclaimed"),
    ],
)
def test_the_first_hosts_success_speaks_for_the_others_only_under_mpi(other, status):
    assert combine_outcomes([ended(0), other], deadline_passed=False).status == status
    assert combine_outcomes([ended(0), other], deadline_passed=False, under_mpi=True).status == "succeeded"


@pytest.mark.parametrize("code", [0, 143])
def test_a_host_that_was_stopped_because_a_finished_peer_was_reclaimed_goes_on(code):
    hosts = [ended(0, machine="reclaimed"), ended(code, "peer", machine=None)]
    assert combine_outcomes(hosts, deadline_passed=False).status == "reclaimed"
