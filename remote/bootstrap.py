"""The first thing that a host's Python reads: it unpacks the agent once for each version, then serves."""

import gc
import marshal
import os
import sys


def unpack_and_serve(version: str, size: int) -> None:
    if sys.hexversion < 0x03080000:
        sys.exit("trainrig needs Python 3.8 or later as python3, and found " + sys.version.split()[0])
    gc.set_threshold(50_000)  # Collections during the imports would find nothing, and delay every command.
    bundle = sys.stdin.buffer.read(size)
    root = os.path.expanduser("~/.trainrig")
    folder = root + "/agent/" + version
    if not os.path.isdir(folder):
        import zlib

        os.makedirs(root, mode=0o700, exist_ok=True)
        partial = folder + "." + os.urandom(4).hex()
        for name, source in marshal.loads(zlib.decompress(bundle)):
            path = partial + "/" + name
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(source)
        try:
            os.rename(partial, folder)
        except OSError:
            # Another login to the same home folder came first.
            import shutil

            shutil.rmtree(partial)
    sys.argv = [folder + "/entry.py", "agent.serve"]
    with open(sys.argv[0], "rb") as entry:
        program = entry.read()
    exec(program, {"__name__": "__main__", "__file__": sys.argv[0]})


if __name__ == "__main__":
    unpack_and_serve(sys.argv[1], int(sys.argv[2]))
