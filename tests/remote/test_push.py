import os
import random

import pytest

from tests.support.rehearsal import eventually


def push(rig, **options):
    return rig("push", "--hosts", "a", "--json", **options)


def test_modes_names_and_inner_links_survive_and_outer_links_are_named(rig, servers):
    server = servers.add("a")
    rig.write("bin/run me.sh", "#!/bin/sh\n").chmod(0o751)
    rig.write("données/模型 'x' $(y).txt", "é")
    rig.write(os.fsdecode(b"latin\xe9"), "not UTF-8")
    (rig.project / "empty").mkdir()
    (rig.project / "short").symlink_to("bin/run me.sh")
    (rig.project / "absolute").symlink_to(rig.project / "bin")
    (rig.project / "out").symlink_to(rig.home)
    assert f"Not sent: out -> {rig.home}" in push(rig).text
    copy = server.pushed()
    assert (copy / "bin/run me.sh").stat().st_mode & 0o777 == 0o751
    assert (copy / "données/模型 'x' $(y).txt").read_text() == "é"
    assert (copy / os.fsdecode(b"latin\xe9")).exists()
    assert (copy / "empty").is_dir()
    assert (os.readlink(copy / "short"), os.readlink(copy / "absolute")) == ("bin/run me.sh", "bin")
    assert not os.path.lexists(copy / "out")


def test_only_changes_travel_and_deletions_spare_what_the_host_made(rig, servers):
    server = servers.add("a")
    same_size, gone, turns = rig.write("a.txt", "one"), rig.write("old/b.txt", "b"), rig.write("c", "file")
    push(rig)
    (server.pushed() / "made here").write_text("by the host")
    assert push(rig).json["hosts"] == [{"name": "a", "sent": 0, "bytes": 0, "deleted": 0}]

    before = same_size.stat()
    same_size.write_text("two")
    os.utime(same_size, ns=(before.st_atime_ns, before.st_mtime_ns))
    gone.unlink(), gone.parent.rmdir(), turns.unlink()
    rig.write("c/d", "now a folder")
    assert push(rig).json["hosts"][0]["sent"] == 2
    copy = server.pushed()
    assert sorted(os.listdir(copy)) == ["a.txt", "c", "fabfile.py", "inventories", "made here"]
    assert (copy / "a.txt").read_text() == "two"

    (copy / "a.txt").write_text("edited on the host")
    push(rig)
    assert (copy / "a.txt").read_text() == "two"


def test_a_cut_upload_is_finished_and_a_partial_file_never_has_its_name(rig, servers):
    server = servers.add("a")
    content = random.Random(0).randbytes(12_000_000)
    (rig.project / "big").write_bytes(content)
    server.relay.cut_at = 6_000_000
    pushing = rig.start("push", "--hosts", "a")
    eventually(lambda: server.relay.connections)
    server.relay.refusing = True
    eventually(lambda: server.relay.cut_at is None)
    assert not (server.pushed() / "big").exists()
    server.relay.refusing = False
    pushing.ends()
    assert (server.pushed() / "big").read_bytes() == content
    assert server.relay.connections == 2


def test_a_large_upload_is_asked_about_first(rig, servers):
    server = servers.add("a")
    with open(rig.write("data/huge", ""), "wb") as file:
        file.truncate(600_000_000)
    declined = rig.at_terminal("push", "--hosts", "a", answer="n").ends(1)
    assert "data (600.0 MB)" in declined.text and ".trainrigignore" in declined.text
    assert server.relay.bytes_passed < 1_000_000


def test_the_home_folder_is_never_taken_for_a_project(rig, servers):
    servers.add("a")
    refused = rig("push", "--hosts", "a", program="trainrig", cwd=rig.home, code=1)
    assert "project's own folder" in refused.text


def test_what_the_host_made_in_the_way_of_a_push_is_kept(rig, servers):
    server = servers.add("a")
    gone, _ = rig.write("gone.py", "old"), rig.write("file", "")
    (rig.project / "results").symlink_to("file")
    push(rig)
    copy = server.pushed()
    for name in ("results", "file"):
        (copy / name).unlink(), (copy / name).mkdir()
    made = ["results/model", "file/model", "gone.py", "new.txt", "folder", "empty"]
    for path in made:
        (copy / path).write_text("by the host")
    (
        gone.unlink(),
        rig.write("new.txt", "mine"),
        rig.write("folder/a", "mine"),
        (rig.project / "empty").mkdir(),
    )

    said = push(rig).text
    (shelf,) = copy.parent.glob("kept/*")
    assert "Kept the folder results" in said and f"moved to {shelf}" in said
    places = [copy / made[0], *(shelf / path for path in made[1:])]
    assert {place.read_text() for place in places} == {"by the host"}
    assert (copy / "new.txt").read_text() == "mine" and not (copy / "gone.py").exists()
    assert push(rig).json["hosts"][0]["sent"] == 0


def cut_push(rig, server, at):
    """The command is killed once the link has failed."""
    server.relay.cut_at = at
    pushing = rig.start("push", "--hosts", "a")
    eventually(lambda: server.relay.connections)
    server.relay.refusing = True
    eventually(lambda: server.relay.cut_at is None)
    pushing.kill()
    server.relay.refusing = False
    (partial,) = server.home.glob(".trainrig/hosts/*/incoming/*copy/partial")
    return partial


@pytest.mark.parametrize("mishap", [None, "damaged", pytest.param("edited", marks=pytest.mark.chaos)])
def test_a_large_file_goes_on_where_an_earlier_command_stopped_if_both_ends_agree(rig, servers, mishap):
    server = servers.add("a", openssh=True)
    (big := rig.project / "big").write_bytes(random.Random(0).randbytes(40_000_000))
    partial = cut_push(rig, server, 30_000_000)
    eventually(lambda: partial.stat().st_size > 15_000_000)
    if mishap:
        with open(partial if mishap == "damaged" else big, "r+b") as file:
            file.write(b"other")
    before = server.relay.bytes_passed
    push(rig)
    assert (server.pushed() / "big").read_bytes() == big.read_bytes()
    assert (server.relay.bytes_passed - before > 26_000_000) == bool(mishap)
    assert not list(partial.parent.iterdir())
    eventually(lambda: not list(server.home.glob(".trainrig/hosts/*/upload-*")))


@pytest.mark.parametrize("sessions", [1, pytest.param(4, marks=pytest.mark.chaos)])
def test_a_host_that_allows_few_channels_takes_a_large_file_through_one(rig, servers, sessions):
    server = servers.add("a", openssh=True, sshd_settings=f"MaxSessions {sessions}")
    (big := rig.project / "big").write_bytes(random.Random(0).randbytes(40_000_000))
    push(rig)
    assert (server.pushed() / "big").read_bytes() == big.read_bytes() and server.relay.connections == 1
