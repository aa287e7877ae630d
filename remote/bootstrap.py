"""Sent to a host that lacks this version of the agent. It unpacks what follows it, then runs `entry.py`."""

import marshal
import os
import sys
import zlib


def unpack_and_serve(entry: str) -> None:
    if sys.hexversion < 0x03080000:
        sys.exit("trainrig needs Python 3.8 or later as python3, and found " + sys.version.split()[0])
    bundle = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
    os.makedirs(os.path.expanduser("~/.trainrig"), mode=0o700, exist_ok=True)
    folder = os.path.dirname(entry)
    partial = folder + "." + os.urandom(4).hex()
    for name, content in marshal.loads(zlib.decompress(bundle)):
        os.makedirs(os.path.dirname(partial + "/" + name), exist_ok=True)
        with open(partial + "/" + name, "wb") as file:
            file.write(content)
    try:
        os.rename(partial, folder)
    except OSError:
        # Another login to the same home folder came first.
        import shutil

        shutil.rmtree(partial)
    with open(entry, "rb") as source:
        program = source.read()
    exec(program, {"__name__": "__main__", "__file__": entry})


if __name__ == "__main__":
    unpack_and_serve(__file__)  # The command has set it to the place of `entry.py`.
