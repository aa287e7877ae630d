"""The stand-in itself: its machines, its storage, its strictness and its process."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import boto3
import psutil
import pytest
from botocore.exceptions import ClientError

from tests.images.stacks import rented, stack_for
from tests.provision.steps import inventory, launches, on_clouds, run_on, up
from tests.support.processes import has_ended
from tests.support.rehearsal import eventually
from trainrig.images.boot import render_boot
from trainrig.inventories.boot import BootRequest
from trainrig.provision.alibaba.api import Api as AlibabaApi
from trainrig.provision.aws.api import Api as AwsApi
from trainrig.provision.client import connect, connect_to
from trainrig.provision.errors import LoginExpired, NotYet, ProvisionError, Refused
from trainrig.provision.provider import Access
from trainrig.provision.rehearsal import client as rehearsal
from trainrig.provision.rehearsal.user_data import read_user_data
from trainrig.provision.tpu.api import Api as TpuApi
from trainrig.remote.agent.notices import has_notice
from trainrig.remote.launchers import notice_source


@on_clouds
def test_a_reclaim_warns_in_the_clouds_format_then_ends_and_wipes_the_host(cloud, provider, monkeypatch):
    cloud.configure(boots_hosts=True)
    cluster = up(provider)
    (host,) = cluster.hosts
    script = (
        "nohup sleep 600 >/dev/null 2>&1 & echo $! $TRAINRIG_NOTICE_URL; cat ~/.trainrig/{cloud,deadline}"
    )
    pid, notices, *told = run_on(host, script).split()
    job, (home,) = psutil.Process(int(pid)), cloud.homes(host.machine_id)
    assert told == [provider, str(int(cluster.deadline))] and notices.startswith("http://127.0.0.1:")
    monkeypatch.setenv("TRAINRIG_NOTICE_URL", notices)
    assert not has_notice(notice_source(provider))

    cloud.reclaim(host.machine_id, notice=600)
    assert has_notice(notice_source(provider)) and home.exists()
    cloud.configure(clock_ahead=600)

    assert not home.exists()
    assert has_ended(job.pid)


def test_the_hosts_own_deadline_file_decides(cloud):
    cloud.configure(boots_hosts=True)
    cluster = up("aws", limits={"lifetime": "1h"})
    deadline = cloud.homes(cluster.hosts[0].machine_id)[0] / ".trainrig/deadline"
    deadline.write_text(str(int(cluster.deadline) + 3600))
    cloud.configure(clock_ahead=3700)
    assert cloud.machines()[0].details["state"] == "running"
    deadline.write_text(str(int(time.time())))
    eventually(lambda: not cloud.machines())


def test_an_on_demand_machine_is_never_reclaimed(cloud):
    with pytest.raises(ProvisionError, match="on-demand"):
        cloud.reclaim(up("tpu", spot=False).hosts[0].machine_id)


def test_user_data_is_read_and_never_run(tmp_path):
    user = f"$(touch {tmp_path}/ran)"
    boot_settings = read_user_data(
        render_boot(BootRequest("aws", "machine", user, "ssh-ed25519 AAAA", deadline=5))
    )
    assert (boot_settings.user, boot_settings.authorized_key, boot_settings.deadline) == (
        user,
        "ssh-ed25519 AAAA",
        5,
    )
    assert read_user_data("#!/bin/sh\nreboot") is None
    assert not (tmp_path / "ran").exists()


def test_no_public_address_of_motos_gets_out(cloud):
    up("aws")
    sent = launches(cloud)[0].parameters
    api, request = AwsApi(cloud.access()), {"ImageId": sent["ImageId"], "InstanceType": "g4dn.xlarge"}
    replies = [
        api.call("us-east-2", "ec2:RunInstances", MinCount=1, MaxCount=1, **request),
        api.call("us-east-2", "ec2:DescribeInstances"),
    ]
    assert "127.77." in str(replies) and "54.214." not in str(replies) and "54-214-" not in str(replies)


@pytest.mark.parametrize("provider", ["aws", "alibaba"])
def test_nothing_that_a_machine_relies_on_can_be_deleted(cloud, provider):
    cloud.configure(default_vpc=False)
    cluster = up(provider)
    client = connect_to(cluster)
    others = [r for r in client.resources_of(cluster, cluster.offer.region) if r.kind != "machine"]
    assert len(others) >= 3
    for resource in others:
        with pytest.raises(NotYet, match="DependencyViolation"):
            client.provider.delete(resource)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"AutoReleaseTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}, "InvalidAutoReleaseTime"),
        ({"UserData": "#cloud-config"}, "InvalidUserData"),
        ({"SystemDisk": {"Category": "cloud"}}, "InvalidSystemDiskCategory"),
        ({"Tag": [{"Key": "acs:team"}]}, "InvalidTagKey"),
        ({"InstanceType": "ecs.gn5-c4g1.xlarge"}, "NoStock"),
    ],
)
def test_alibaba_rejects_what_its_docs_reject(cloud, change, code):
    cloud.seed_account(inventory("alibaba", subnet="vsw-1", security_groups=["sg-1"], image="m-1"))
    good = {
        "VSwitchId": "vsw-1",
        "SecurityGroupId": "sg-1",
        "ImageId": "m-1",
        "InstanceType": "ecs.gn6i-c4g1.xlarge",
    }
    api = AlibabaApi(cloud.access())
    api.call("ap-southeast-1", "ecs:RunInstances", ClientToken="first", **good)
    with pytest.raises(Refused, match=code):
        api.call("ap-southeast-1", "ecs:RunInstances", **good | change)
    with pytest.raises(Refused, match="IdempotentParameterMismatch"):
        api.call("ap-southeast-1", "ecs:RunInstances", ClientToken="first", **good | change)
    assert len(cloud.machines()) == 1


def test_alibaba_listings_are_paged_to_the_end(cloud):
    api, region = AlibabaApi(cloud.access()), "ap-southeast-1"
    cloud.seed_account(inventory("alibaba", subnet="vsw-1", security_groups=[f"sg-{n}" for n in range(120)]))
    assert len(api.call(region, "ecs:DescribeSecurityGroups")["SecurityGroups"]["SecurityGroup"]) == 10
    for walk in (api.by_token, api.by_page):
        assert (
            len({g["SecurityGroupId"] for g in walk(region, "ecs:DescribeSecurityGroups", "SecurityGroup")})
            == 120
        )


@pytest.mark.parametrize(
    "change", [{"maxRunDuration": "1s"}, {"labels": {"Team": "x"}}, {"acceleratorType": "v2-8"}]
)
def test_google_rejects_what_its_docs_reject(cloud, change):
    api, good = (
        TpuApi(cloud.access()),
        {"acceleratorType": "v5litepod-8", "runtimeVersion": "v2-alpha-tpuv5-lite"},
    )
    url = f"{api.tpu_url}/{api.zone_path('us-west4-a')}/nodes"
    api.send("POST", url, good, nodeId="first")
    with pytest.raises(Refused, match="400"):
        api.send("POST", url, good | change, nodeId="second")


def test_a_call_needs_the_key_and_the_hosts_key_opens_storage_only(cloud):
    with pytest.raises(LoginExpired):
        TpuApi(Access(cloud.url, project="rehearsal", key="wrong")).send(
            "GET", f"{cloud.url}/v2/projects/p/locations"
        )
    with pytest.raises(ClientError):
        boto3.client("ec2", **cloud.storage_client()).describe_vpcs()
    assert cloud.calls() == []


def test_hosts_and_the_laptop_share_the_buckets_that_the_inventory_names(cloud):
    cloud.configure(boots_hosts=True)
    (host,) = up("tpu", job={"storage": "s3://results/runs", "data": {"data": "oss://inputs/set"}}).hosts
    put = "import boto3; boto3.client('s3').put_object(Bucket='results', Key='runs/a b/ü+%', Body=b'saved')"
    run_on(host, f'{sys.executable} -c "{put}"')
    s3 = boto3.client("s3", **cloud.storage_client())
    assert s3.get_object(Bucket="results", Key="runs/a b/ü+%")["Body"].read() == b"saved"
    assert s3.head_object(Bucket="results", Key="runs/a b/ü+%")["ContentLength"] == 5
    assert {bucket["Name"] for bucket in s3.list_buckets()["Buckets"]} == {"results", "inputs"}


@pytest.fixture
def own_stand_in(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINRIG_HOME", str(tmp_path / "state"))
    yield
    if running := rehearsal.running_stand_in():
        running.stop()


def test_it_serves_successive_commands_and_ends_after_the_last_down(own_stand_in):
    def command(code):
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)

    command("from tests.provision.steps import up; up('tpu')")
    running = rehearsal.running_stand_in()
    time.sleep(0.5)
    assert len(running.machines()) == 1
    command("from trainrig.provision import ledger, teardown; teardown.teardown(*ledger.clusters(), print)")
    eventually(lambda: not running.is_running(), 10)


def test_buckets_outlive_it(own_stand_in):
    connect(inventory("tpu", job={"storage": "s3://results/runs"}), rehearse=True)
    first = rehearsal.stand_in()
    boto3.client("s3", **first.storage_client()).put_object(Bucket="results", Key="../model", Body=b"kept")
    first.release()
    eventually(lambda: not first.is_running())
    s3 = boto3.client("s3", **rehearsal.stand_in().storage_client())
    assert s3.get_object(Bucket="results", Key="../model")["Body"].read() == b"kept"


@pytest.mark.parametrize("mishap", ["killed", "folder deleted"])
def test_its_hosts_do_not_outlive_it(own_stand_in, mishap):
    up("tpu")
    first = rehearsal.stand_in()
    (host,) = psutil.Process(first.pid).children()
    if mishap == "killed":
        os.kill(first.pid, 9)
        eventually(lambda: not first.is_running())
        assert rehearsal.stand_in().pid != first.pid
    else:
        psutil.Process(first.pid).suspend()  # It would clear its folder while we do.
        try:
            subprocess.run(["rm", "-r", os.environ["TRAINRIG_HOME"]], check=True)
        finally:
            psutil.Process(first.pid).resume()
        eventually(lambda: not first.is_running())
    assert has_ended(host.pid)


@pytest.mark.parametrize(
    ("provider", "machines", "settings", "said"),
    [
        ("alibaba", {}, {}, "exit 0"),
        ("tpu", {}, {}, "exit 0"),
        ("tpu", {"queued": True}, {}, "exit 0"),
        ("alibaba", {}, {"deadline_timer": False}, "timer is not active"),
        ("tpu", {"role": "node@lab.example"}, {"node_may_delete": False}, "Grant node@lab.example"),
    ],
)
def test_hosts_answer_the_real_proof_of_the_deadline(cloud, tmp_path, provider, machines, settings, said):
    cloud.configure(boots_hosts=True, **settings)
    (host,) = up(provider, **machines).hosts
    step = stack_for(replace(rented("T4"), has_deadline=True)).steps[0]
    (tmp_path / "proof").write_text(step.script)
    output = run_on(host, f"bash {tmp_path}/proof 2>&1; echo exit $?")
    assert step.name == "deadline" and said in output and ("exit 0" in output) == (not settings)
    assert cloud.machines()[0].details["state"] == "running"
