"""The stand-in's buckets and a metadata service, in the test's own process."""

import json
import threading

import pytest

from trainrig.provision.rehearsal import storage_oss
from trainrig.provision.rehearsal.storage import Storage as Buckets
from trainrig.provision.rehearsal.wire import Reply, Server
from trainrig.remote.agent.protocol import Storage
from trainrig.remote.buckets.bucket import Endpoint
from trainrig.remote.buckets.clients import connect

KEY, USER_KEY, ROLE_KEY = "key", "user", "role"
SCHEMES = ["s3", "oss", "gs"]


class Service:
    def __init__(self, folder, server):
        self.buckets, self.seen = Buckets(folder, {KEY: "owner", USER_KEY: "user", ROLE_KEY: "machine"}), []
        self.endpoint = Endpoint(server.url, KEY)
        self.buckets.create_bucket("b-1")
        self.fails = lambda request: False
        self.is_silent = False

    def metadata(self, request):
        return storage_oss.role_keys(request.path, KEY) if request.method == "GET" else Reply(200, b"t")

    def answer(self, request):
        if self.is_silent:
            return "hang up"
        if request.path.startswith("/latest/"):
            return self.metadata(request)
        if request.headers.get("metadata-flavor") == "Google":
            account = {"email": "node@example.com", "scopes": [], "access_token": KEY, "expires_in": 3600}
            text = "googleapis.com" if "universe" in request.path else json.dumps(account)
            kind = (
                "text/plain"
                if "universe" in request.path or "project" in request.path
                else "application/json"
            )
            return Reply(200, text.encode(), {"Metadata-Flavor": "Google", "Content-Type": kind})
        reply = Reply(403) if self.fails(request) else self.buckets.answer(request)
        self.seen.append((request, getattr(reply, "status", None)))
        return reply

    def open(self, url, region=None):
        return connect(Storage(url, region), endpoint=self.endpoint)

    def fill(self, objects):
        for key, data in objects.items():
            self.buckets._backend.put_object("b-1", key, data)

    def hosts(self):
        return [request.headers["host"] for request, status in self.seen if status == 200]


@pytest.fixture
def service(tmp_path):
    with Server() as server:
        service = Service(tmp_path / "buckets", server)
        server.answer = service.answer
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield service
        server.shutdown()
    service.buckets.empty()
