"""Results keep the bytes of their names, whatever this computer's locale."""

import os
import shutil
import subprocess
import sys

import pytest

JOB = r"""
import os
output = os.environb[b"TRAINRIG_OUTPUT"]
names = [b"\xe6\xa8\xa1/\xe5\x9e\x8b.txt", b"caf\xc3\xa9", b"raw\xff"]
if os.environ["TRAINRIG_ATTEMPT"] == "2":
    print(*(open(output + b"/" + name).read() for name in [*names, b"link"]))
    os.remove(output + b"/" + names[1])
else:
    os.mkdir(output + b"/" + os.path.dirname(names[0]))
    for number, name in enumerate(names):
        open(output + b"/" + name, "w").write(str(number))
    os.symlink(names[0], output + b"/link")
"""
NAMES = ["模/型.txt".encode(), "café".encode(), b"raw\xff"]


@pytest.fixture(params=["ascii", "iso8859-1"])
def locale(request, rig):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    if request.param != "ascii":
        compiles = ["localedef", "-i", "en_US", "-f", "ISO-8859-1", rig.folder / "latin"]
        if not shutil.which("localedef") or subprocess.run(compiles, capture_output=True).returncode:
            pytest.skip("cannot make a Latin-1 locale")
        env |= {"LC_ALL": "latin", "LOCPATH": rig.folder}
    rig.env |= env
    in_use = rig("-c", "import sys; print(sys.getfilesystemencoding())", program=sys.executable).stdout
    assert in_use == f"{request.param}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only UTF-8 names")
def test_any_name_comes_home_and_goes_back_for_a_resume(rig, servers, locale):
    def contents(folder):
        paths = (rig.project / folder / os.fsdecode(name) for name in NAMES)
        return [path.read_text() if path.exists() else None for path in paths]

    servers.add("a"), servers.add("b"), servers.add("c")
    rig.write("job.py", JOB)
    rig("train", "--hosts", "a,b", "--", "python", "job.py")
    assert contents("runs/latest/output") == contents("runs/latest/hosts/b/output") == ["0", "1", "2"]
    assert os.readlink(os.fsencode(rig.latest / "output/link")) == NAMES[0]
    assert "only copy" not in rig("runs", "--prune", "--dry-run", "--hosts", "a").text
    rig("cp", "--hosts", "a", "runs/latest/output", ":there")
    rig("cp", "a:there", "back")
    assert contents("back") == ["0", "1", "2"]
    shutil.rmtree(rig.project / "back")
    rig("train", "--hosts", "c", "--resume", "latest")
    assert rig.log("c") == "0 1 2 0\n" and contents("runs/latest/output") == ["0", None, "2"]
