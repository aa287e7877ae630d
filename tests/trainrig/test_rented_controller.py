"""The controller that `run --detach` rents by default: its role, its cost, its deadline and its end."""

from dataclasses import replace

import pytest

import trainrig
from tests.support.controller import ENDLESS, ControllerHost, detach
from tests.support.rehearsal import eventually
from tests.support.spot import CLOUDS
from tests.support.trees import below
from trainrig.provision.aws.api import Api, tag_specifications
from trainrig.provision.errors import Denied
from trainrig.provision.provider import Access


@pytest.mark.chaos
@pytest.mark.parametrize("provider", CLOUDS)
def test_with_the_laptop_gone_a_run_comes_through_two_reclaims_and_a_reboot(rig, spot, inbox, provider):
    spot.inventory(provider, storage="own", limits={"budget": 60})
    before = spot.cloud.resources()
    rig.env |= dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"), "http://127.0.0.1:9")
    rig("run", "--rehearse", "--detach", "--", "python", "chain.py", 900, env={"TRAINRIG_NOTIFY": inbox.url})
    host, following = ControllerHost(rig, spot.cloud), rig.start("logs", "--follow").shows("step ")
    following.kill()
    away = {place: place.rename(place.with_suffix(".away")) for place in (rig.project, rig.state)}

    host.await_attempt(1)
    host.reclaim(notice=15)
    host.await_attempt(2)
    host.lose_power()
    host.boot()
    eventually(host.worker)
    host.reclaim()
    eventually(lambda: not spot.cloud.machines() and "succeeded" in inbox.messages[-1], 240)
    assert sum("reclaimed" in message for message in inbox.messages) == 2
    assert "loss" in inbox.messages[-1] and "Cost: about" in inbox.messages[-1]

    assert not any(place.exists() for place in away)
    for place, moved in away.items():
        moved.rename(place)
    rig("down")
    spot.assert_finished(900)
    assert spot.statuses() == ["reclaimed", "reclaimed", "succeeded"] and "\0" not in rig.log()
    assert spot.cloud.resources() == before and spot.cloud.refusals() == []


def test_the_plan_counts_the_controller_within_the_budget(rig, spot):
    spot.inventory(storage="own", limits={"lifetime": "48h", "budget": 10})
    project = trainrig.Project(project=rig.project, rehearse=True)
    alone, detached = project.plan(), project.plan(wait=False)
    assert alone.controller is None and 0.5 < detached.controller_cost() < 1.2
    assert detached.worst_case() == pytest.approx(10) == alone.worst_case()
    assert detached.lifetime(detached.offers[0]) < alone.lifetime(alone.offers[0])
    assert project.plan(wait=False, controller="none").controller is None


@pytest.mark.parametrize(
    ("overrides", "options", "said"),
    [
        ({"limits.budget": 0.5, "limits.lifetime": "48h"}, {}, "the whole budget"),
        ({"machines.security_groups": ["sg-1234abcd"]}, {}, "your own security groups"),
        ({"job.storage": "none"}, {"controller": "rented"}, "this run has none"),
        ({}, {"controller": "two words"}, "is no controller"),
        ({}, {"controller": "rented", "wait": True}, "applies to --detach only"),
    ],
)
def test_a_controller_that_cannot_work_is_refused_before_anything_is_made(
    rig, spot, overrides, options, said
):
    spot.inventory(storage="own")
    with pytest.raises(trainrig.TrainrigError, match=said):
        trainrig.run(
            None,
            ["true"],
            project=rig.project,
            rehearse=True,
            overrides=overrides,
            **{"wait": False, **options},
        )
    spot.assert_empty()


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("provider", "action"), [("alibaba", "ram:CreateRole"), ("tpu", "iam.serviceAccounts.setIamPolicy")]
)
def test_a_login_that_may_not_make_the_role_is_told_its_policy(rig, spot, provider, action):
    spot.inventory(
        provider,
        {"role": "trainer@my.iam.gserviceaccount.com" if provider == "tpu" else "trainer"},
        storage=True,
    )
    spot.cloud.configure(user_lacks=[action])
    said = rig("run", "--rehearse", "--detach", "--", "true", code=1).text
    assert "Your login needs" in said and "--controller none" in said
    assert not any(call.launch for call in spot.cloud.calls())
    spot.assert_empty()


@pytest.mark.chaos
@pytest.mark.parametrize("provider", CLOUDS)
def test_the_api_detaches_with_a_role_and_a_bucket_of_ones_own(rig, spot, provider):
    role = "trainer@my.iam.gserviceaccount.com" if provider == "tpu" else "trainer"
    spot.inventory(provider, {"role": role}, storage=True)
    project = trainrig.Project(project=rig.project, rehearse=True)
    run = project.run(
        ["sh", "-c", f"until [ -e {rig.gate} ]; do sleep 0.1; done; python chain.py 50"], wait=False
    )
    host, (cluster,) = ControllerHost(rig, spot.cloud), project.clusters(everywhere=True)
    cluster.extend("3h")
    deadlines = {machine.id: machine.details["deadline"] for machine in spot.cloud.machines()}
    assert deadlines.pop(host.machine_id) >= cluster.record.deadline + 1800
    assert list(deadlines.values()) == [cluster.record.deadline]
    host.reclaim(notice=10)
    eventually(lambda: len(host.records()[0]["attempts"]) == 2, 90)
    rig.gate.touch()
    assert run.wait().status == "succeeded" and len(run.record.attempts) == 2
    eventually(lambda: not spot.cloud.machines())
    cluster.down()
    spot.assert_finished(50)
    (month,) = project.costs()
    alone = replace(cluster.record, controller_rentals=()).cost()
    assert month.project == rig.project and month.amount == pytest.approx(run.record.cost["amount"], abs=1e-4)
    assert alone < cluster.record.cost() and spot.cloud.refusals() == []


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("provider", "then"), [("aws", "deadline"), ("alibaba", "down"), ("tpu", "deadline"), ("aws", "resume")]
)
def test_with_a_rented_controller_dead(rig, spot, provider, then):
    spot.inventory(provider, storage="own", limits={"lifetime": "1h"})
    host = detach(rig, spot, steps=900 if then == "resume" else ENDLESS, place="rented")
    host.await_attempt(1)
    host.reclaim(notice=10)
    host.await_attempt(2)
    host.lose_power()
    host.server.kill()
    assert "not answering" in rig("status").text
    if then == "deadline":
        spot.cloud.configure(clock_ahead=2 * 3600 + 600)
        eventually(lambda: not spot.cloud.machines())
    if then == "resume":
        rig("run", "--rehearse", "--yes", "--resume", "latest")
        assert spot.steps_taken() == list(range(1, 901))
    else:
        rig("down", "--yes")
        assert len(rig.record["attempts"]) == 2 and list(rig.latest.glob("output/ckpt-*.check"))
    spot.assert_empty()


@pytest.mark.chaos
def test_the_controllers_role_reaches_nothing_of_another_cluster(rig, spot):
    spot.inventory(storage="own")
    other = rig("up", "--rehearse", "--name", "other", "--json").json["hosts"][0]["machine_id"]
    rig("run", "--rehearse", "--detach", "--", "sleep", 600)
    host = ControllerHost(rig, spot.cloud)
    api, token = (
        Api(Access(spot.cloud.url, key=host.server.environ()["AWS_ACCESS_KEY_ID"])),
        {"MinCount": 1, "MaxCount": 1},
    )
    ours = tag_specifications({"trainrig-cluster": host.cluster.id}, "x", "instance")
    calls = [
        ("ec2:TerminateInstances", {"InstanceIds": [other]}),
        ("ec2:RunInstances", token),
        ("ec2:RunInstances", {**token, "TagSpecifications": ours, "IamInstanceProfile": {"Name": "admin"}}),
        ("iam:CreateRole", {"RoleName": "trainrig-mine", "AssumeRolePolicyDocument": "{}"}),
    ]
    for action, parameters in calls:
        with pytest.raises(Denied):
            api.call("us-east-1", action, **parameters)
    refused = ["ec2:TerminateInstances", "ec2:RunInstances", "iam:PassRole", "iam:CreateRole"]
    assert [action for _, action in spot.cloud.refusals()] == refused
    rig("down", "--all", "--yes", "--discard")
    spot.assert_empty()


@pytest.mark.chaos
def test_the_controller_counts_traffic_to_a_distant_bucket(rig, spot):
    spot.inventory("alibaba", {"traffic_price": 1000}, limits={"budget": 30, "lifetime": "9h"}, storage=True)
    spot.cloud.create_bucket("results", region="ap-northeast-1")
    job = rig.waiting_job(
        "open(os.environ['TRAINRIG_OUTPUT'] + '/model', 'wb').write(os.urandom(28_000_000))\ntime.sleep(300)"
    )
    rig("run", "--rehearse", "--detach", *job)
    host = ControllerHost(rig, spot.cloud)
    rig.gate.touch()
    eventually(lambda: host.cluster.deadline < host.cluster.launched_at + 3 * 3600, 90)
    assert rig("status", "--json").json["clusters"][0]["cost"]["traffic"] == pytest.approx(28, abs=1)


@pytest.mark.chaos
def test_a_controller_gives_a_replacement_the_data_of_a_folder_that_it_never_saw(rig, spot):
    rig.write("pictures/cat", "meow")
    spot.inventory(storage="own", job={"data": {"input": "pictures"}})
    job = f"until [ -e {rig.gate} ]; do sleep 0.1; done; cp input/cat $TRAINRIG_OUTPUT"
    rig("run", "--rehearse", "--detach", "--", "sh", "-c", job)
    host = ControllerHost(rig, spot.cloud)
    assert not below(host.state, "cat")
    host.reclaim()
    eventually(lambda: len(host.records()[0]["attempts"]) == 2, 90)
    rig.gate.touch()
    eventually(lambda: not spot.cloud.machines(), 90)
    status = rig("status").text
    assert "no machine up" in status and "holds the only copy" in status
    assert "already ended" in rig("run", "--rehearse", "--detach", "--", "sh", "-c", job).text
    assert (rig.latest / "output/cat").read_text() == "meow"
    spot.assert_empty()


@pytest.mark.chaos
def test_a_resumed_run_keeps_its_checkpoint_through_a_reclaim_before_its_first_save(rig, spot):
    spot.inventory(storage="own")
    saves = "cat $TRAINRIG_OUTPUT/ckpt || { echo kept >$TRAINRIG_OUTPUT/ckpt; exit 1; }"
    rig(
        "run", "--rehearse", "--", "sh", "-c", f"{saves}; until [ -e {rig.gate} ]; do sleep 0.1; done", code=1
    )
    rig("run", "--rehearse", "--detach", "--resume", "latest")
    host = ControllerHost(rig, spot.cloud)
    host.reclaim()
    eventually(lambda: len(host.records()[0]["attempts"]) == 3, 90)
    rig.gate.touch()
    rig("logs", "--follow")
    assert spot.statuses() == ["failed", "reclaimed", "succeeded"]
    assert (rig.latest / "output/ckpt").read_text() == "kept\n"
    rig("down")
    spot.assert_empty()
