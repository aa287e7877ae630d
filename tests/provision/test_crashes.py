"""The crash campaign: at each mutating call of `up` and `down`, kill the process or lose the reply.

A seeded sample runs by default, and the whole of it under the `chaos` marker.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import pytest

from tests.provision.steps import inventory, planned, quiet, up
from tests.support.rehearsal import eventually
from trainrig.provision import ledger
from trainrig.provision.cleanup import delete_orphans, survey
from trainrig.provision.client import connect
from trainrig.provision.provider import LaunchRequest
from trainrig.provision.teardown import teardown

LATE = 0.5
DONE = (200, 204)


@dataclass(frozen=True)
class Scenario:
    provider: str
    up: str
    down: str
    machines: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)


AWS_GROUP = "CreateSecurityGroup AuthorizeSecurityGroupIngress AuthorizeSecurityGroupIngress"
AWS_ROLE = "CreateRole PutRolePolicy"
AWS_SCHEDULES = f"{AWS_ROLE} CreateSchedule"
AWS_UNSCHEDULE = "DeleteSchedule DeleteRolePolicy DeleteRole"
AWS_BUCKET = "CreateBucket PutBucketLifecycleConfiguration"
ALIBABA_UP = "CreateVpc CreateVSwitch CreateSecurityGroup AuthorizeSecurityGroup RunInstances"
ALIBABA_DOWN = "DeleteInstance DeleteSecurityGroup DeleteVSwitch DeleteVpc"
SCENARIOS = {
    "aws": Scenario(
        "aws",
        f"{AWS_ROLE} CreateInstanceProfile AddRoleToInstanceProfile {AWS_BUCKET} "
        f"{AWS_GROUP} RunInstances RunInstances {AWS_SCHEDULES} CreateSchedule",
        "TerminateInstances TerminateInstances DeleteSecurityGroup DeleteSchedule DeleteSchedule "
        "DeleteRolePolicy DeleteRole RemoveRoleFromInstanceProfile DeleteInstanceProfile "
        "DeleteRolePolicy DeleteRole DeleteBucket",
        machines={"count": 2, "bucket": True},
    ),
    "aws-users-role": Scenario(
        "aws",
        f"{AWS_BUCKET} PutBucketPolicy {AWS_GROUP} RunInstances {AWS_SCHEDULES}",
        f"TerminateInstances DeleteSecurityGroup {AWS_UNSCHEDULE} DeleteBucket",
        machines={"role": "trainer", "bucket": True},
    ),
    "aws-own-network": Scenario(
        "aws",
        "CreateVpc CreateInternetGateway AttachInternetGateway CreateRoute CreateSubnet "
        f"{AWS_GROUP} RunInstances {AWS_SCHEDULES}",
        "TerminateInstances DeleteSecurityGroup DeleteSubnet "
        f"DetachInternetGateway DeleteInternetGateway DeleteVpc {AWS_UNSCHEDULE}",
        settings={"default_vpc": False},
    ),
    "alibaba": Scenario(
        "alibaba",
        f"CreateRole CreatePolicy AttachPolicyToRole PutBucket PutBucketLifecycle {ALIBABA_UP} RunInstances",
        f"DeleteInstance {ALIBABA_DOWN} DetachPolicyFromRole DeletePolicy DeleteRole DeleteBucket",
        machines={"count": 2, "bucket": True},
    ),
    "alibaba-users-role": Scenario(
        "alibaba",
        f"PutBucket PutBucketLifecycle CreatePolicy AttachPolicyToRole {ALIBABA_UP}",
        f"{ALIBABA_DOWN} DetachPolicyFromRole DeletePolicy DeleteBucket",
        machines={"role": "trainer", "bucket": True},
    ),
    "tpu": Scenario(
        "tpu",
        "CreateServiceAccount CreateRole SetIamPolicy InsertBucket SetBucketPolicy "
        f"{'InsertFirewall ' * 3}CreateNode",
        f"DeleteNode {'DeleteFirewall ' * 3}SetIamPolicy DeleteRole DeleteServiceAccount DeleteBucket",
        machines={"bucket": True},
    ),
    "tpu-queued": Scenario(
        "tpu",
        "InsertFirewall " * 3 + "CreateQueuedResource",
        "DeleteQueuedResource" + " DeleteFirewall" * 3,
        machines={"queued": True},
    ),
}
CASES = [
    (name, command, action, earlier, mishap, cleanup)
    for name, scenario in SCENARIOS.items()
    for command in ("up", "down")
    for action, times in Counter(getattr(scenario, command).split()).items()
    for earlier, mishap, cleanup in product(
        range(times), ("stall_before", "stall_after", "lost_reply"), ("down", "cleanup")
    )
]
SAMPLE = [
    random.Random(name).choice([case for case in CASES if case[0] == name])
    for name in SCENARIOS
    if "role" not in name
]


@pytest.fixture(scope="module")
def victims():
    command = [sys.executable, "-m", "tests.provision.victim"]
    pipe, root = subprocess.PIPE, Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True) as parent:
        yield parent


def bystander(provider, machines):
    """A machine and its network that carry none of trainrig's ownership tags."""
    offer = planned(provider, **machines).offers[0]
    client = connect(inventory(provider, **machines), rehearse=True)
    order = LaunchRequest(
        offer=offer,
        prefix="trainrig-lookalike",
        tags={"team": "other"},
        authorized_key="ssh-ed25519 AAAA",
        allow_from=("198.51.100.0/24",),
        image=None,
        requested_at=time.time(),
        deadline=time.time() + 7200,
        create=lambda kind, name, call: call(),
        pause=lambda: time.sleep(0.05),
    )
    client.provider.start(
        order, client.retry(lambda: client.provider.prepare(order)), "trainrig-lookalike-1", ""
    )


def namesake(scenario, home, monkeypatch):
    """Another person's cluster of the same name, under the same login."""
    with monkeypatch.context() as theirs:
        theirs.setenv("TRAINRIG_HOME", str(home))
        theirs.setenv("TRAINRIG_OWNER", "someone-else")
        up(scenario.provider, **scenario.machines)


def suffer(cloud, victims, scenario, command, mishap):
    env = {name: os.environ[name] for name in ("TRAINRIG_HOME", "TRAINRIG_REHEARSAL")}
    order = {"env": env, "command": command, "provider": scenario.provider, "machines": scenario.machines}
    print(json.dumps(order), file=victims.stdin, flush=True)
    pid = int(victims.stdout.readline())
    try:
        eventually(lambda: any(call.fault == mishap for call in cloud.calls()), 60)
    finally:
        if mishap != "lost_reply":
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        code = int(victims.stdout.readline())
    assert code == (0 if mishap == "lost_reply" else -signal.SIGKILL)


def assert_struck(calls, action, earlier, mishap):
    """On the intended call, and not on an earlier try of it that the cloud refused."""
    (struck,) = [call for call in calls if call.fault]
    before = calls[: calls.index(struck)]
    assert (struck.action, struck.fault) == (action, mishap)
    assert struck.status in ([None] if mishap == "stall_before" else DONE)
    assert sum(call.action == action and call.status in DONE for call in before) == earlier


def crash_and_clean_up(cloud, victims, tmp_path, monkeypatch, case):
    name, command, action, earlier, mishap, cleanup = case
    scenario = SCENARIOS[name]
    cloud.configure(**scenario.settings, user_is_owner=True)
    bystander(scenario.provider, scenario.machines)
    cloud.configure(user_is_owner=False)
    namesake(scenario, tmp_path / "theirs", monkeypatch)
    before, theirs = cloud.resources(given=True), len(cloud.machines())
    if command == "down":
        up(scenario.provider, **scenario.machines)
    cloud.configure(visibility_delay=LATE)
    cloud.calls(forget=True)
    cloud.fail(mishap, action, times=1, after=earlier)

    suffer(cloud, victims, scenario, command, mishap)

    assert_struck(cloud.calls(), action, earlier, mishap)
    if (command, mishap) == ("up", "lost_reply"):
        assert len(cloud.machines()) == theirs + scenario.machines.get("count", 1)
    if cleanup == "down":
        for cluster in ledger.clusters():
            teardown(cluster, quiet)
    else:
        shutil.rmtree(ledger.home())
        # With no record, nothing can be known of a resource until the cloud lists it.
        time.sleep(LATE)
        delete_orphans(survey(inventory(scenario.provider), rehearse=True), quiet)
    regions = {held.region for held in before}
    assert [h for h in cloud.resources(given=True) if h.region in regions or not h.given] == before
    assert ledger.clusters() == []


def label(case):
    return "-".join(map(str, case))


@pytest.mark.parametrize("case", SAMPLE, ids=label)
def test_a_sample_of_crashes_leaves_nothing(cloud, victims, tmp_path, monkeypatch, case):
    crash_and_clean_up(cloud, victims, tmp_path, monkeypatch, case)


@pytest.mark.chaos
@pytest.mark.parametrize("case", CASES, ids=label)
def test_no_crash_leaves_anything(cloud, victims, tmp_path, monkeypatch, case):
    crash_and_clean_up(cloud, victims, tmp_path, monkeypatch, case)


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.chaos
def test_the_campaign_covers_every_mutating_call(cloud, name):
    scenario = SCENARIOS[name]
    cloud.configure(**scenario.settings)

    def effective():
        return [call.action for call in cloud.calls(forget=True) if call.mutating and call.status in DONE]

    cluster = up(scenario.provider, **scenario.machines)
    assert effective() == scenario.up.split()
    teardown(cluster, quiet)
    assert effective() == scenario.down.split()
