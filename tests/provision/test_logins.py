"""Logins that expire, lose their network or lack certificates."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.certificates import serving_tls
from trainrig.inventories.logins import alibaba_keys, forget_logins
from trainrig.provision.alibaba.api import Api
from trainrig.provision.errors import TryAgain, Unreachable
from trainrig.provision.ingress import _caller_address
from trainrig.provision.provider import Access
from trainrig.remote.agent.records import write_record

# In a process of its own, since the SDK reads its variables as it is imported.
ALIBABA = """
import sys
from alibabacloud_credentials import client
from Tea.core import TeaCore
from trainrig.provision.alibaba.api import Api
from trainrig.provision.provider import Access
from trainrig.remote.agent.protocol import Storage
from trainrig.remote.storage import open_storage

def offline(request, options=None, send=TeaCore.do_action):
    request.headers["host"] = "127.0.0.1:9"
    return send(request, options)

def counted(make=client.DefaultCredentialsProvider):
    print("a new chain")
    return make()

TeaCore.do_action, client.DefaultCredentialsProvider = staticmethod(offline), counted
profile = sys.argv[1] or None

def use_machines():
    Api.shared(Access("http://127.0.0.1:9", profile)).call_plain("us-west-1", "sts:GetCallerIdentity")

def use_bucket():
    with open_storage(Storage("oss://b-1", profile=profile)) as bucket:
        bucket.sizes()

for use in (use_machines, use_bucket) * 2:
    try:
        use()
    except Exception as error:
        print(type(error).__name__, error.message)
"""
ROLE = {"name": "work", "mode": "RamRoleArn", "ram_role_arn": "acs:ram::1:role/work"}


def with_alibaba_profiles(home, monkeypatch, profiles, chosen=""):
    (home / ".aliyun").mkdir()
    (home / ".aliyun/config.json").write_text(json.dumps({"current": "work", "profiles": profiles}))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("ALIBABA_CLOUD_CLI_PROFILE_DISABLED", "false")
    command = [sys.executable, "-c", ALIBABA, chosen]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout.splitlines()


@pytest.mark.parametrize("chosen", ["work", ""])
def test_an_alibaba_role_that_cannot_be_renewed_is_an_outage_and_shows_no_signature(
    tmp_path, monkeypatch, chosen
):
    profile = {**ROLE, "access_key_id": "id", "access_key_secret": "secret"}
    assert with_alibaba_profiles(tmp_path, monkeypatch, [profile], chosen)[-2:] == [
        "Unreachable Alibaba Cloud's login service does not answer.",
        "RemoteError Cannot fetch from the bucket. Alibaba Cloud's login service does not answer. "
        "Check your network.",
    ]


def test_waiting_for_an_alibaba_login_makes_one_chain_as_each_would_start_a_thread(tmp_path, monkeypatch):
    said = with_alibaba_profiles(tmp_path, monkeypatch, [])
    assert said.count("a new chain") == 1 and sum("no valid login" in line for line in said) == 4


def test_an_alibaba_outage_does_not_quote_the_request():
    with pytest.raises(Unreachable, match="Connection refused") as raised:
        Api(Access("http://127.0.0.1:9", key="key")).call("us-west-1", "ecs:RunInstances", UserData="hostkey")
    assert "hostkey" not in str(raised.value)


def test_a_new_alibaba_login_is_read_after_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("alibabacloud_credentials.utils.auth_constant.HOME", str(tmp_path))
    monkeypatch.setattr("alibabacloud_credentials.utils.auth_util.environment_cli_profile_disabled", "false")
    for key in ("old", "new"):
        profile = {"name": "renewed", "mode": "AK", "access_key_id": key, "access_key_secret": key}
        write_record(f"{tmp_path}/.aliyun/config.json", {"profiles": [profile]})
        assert alibaba_keys("renewed")[0] == "old"
    forget_logins("ALIBABA_CLOUD_")
    assert alibaba_keys("renewed")[0] == "new"


def test_the_callers_address_is_learnt_by_a_python_without_certificates(tmp_path, monkeypatch):
    with serving_tls(tmp_path, b"203.0.113.9\n") as (url, certificate):
        with pytest.raises(TryAgain, match="CERTIFICATE_VERIFY_FAILED"):
            _caller_address(url)
        monkeypatch.setattr("certifi.where", lambda: certificate)
        assert _caller_address(url) == "203.0.113.9"
