"""Sent to a host that lacks this version of the agent. It unpacks what follows it, then runs `entry.py`."""

import marshal
import os
import sys


def unpack_and_serve(entry: str) -> None:
    if sys.hexversion < 0x03080000:
        sys.exit("trainrig needs Python 3.8 or later as python3, and found " + sys.version.split()[0])
    files = dict(marshal.loads(sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))))
    folder = os.path.dirname(entry)
    partial = folder + "." + os.urandom(4).hex()
    try:
        os.makedirs(os.path.expanduser("~/.trainrig"), mode=0o700, exist_ok=True)
        for name, content in files.items():
            os.makedirs(os.path.dirname(partial + "/" + name), exist_ok=True)
            with open(partial + "/" + name, "wb") as file:
                file.write(content)
        os.rename(partial, folder)
    except OSError:
        # Another login came first, or the disk is full. Stopping a job and fetching work from memory.
        import shutil

        shutil.rmtree(partial, ignore_errors=True)
        sys.dont_write_bytecode = True
    exec(files["entry.py"], {"__name__": "__main__", "__file__": entry, "modules": files["modules"]})


if __name__ == "__main__":
    unpack_and_serve(__file__)  # The command has set it to the place of `entry.py`.
