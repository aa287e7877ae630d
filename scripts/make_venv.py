"""Usage: FOLDER. Makes a virtual environment with uv in it, also where Python comes without pip."""

import io
import os
import platform
import sys
import venv
import zipfile
from pathlib import Path


def main(folder: Path) -> None:
    if sys.hexversion < 0x030A0000:
        sys.exit(f"Python {platform.python_version()} is older than 3.10. Try: make PYTHON=python3.12")
    sys.path.insert(0, str(Path(__file__).parents[1]))
    os.environ.setdefault("UV_DEFAULT_INDEX", os.environ.get("PIP_INDEX_URL", ""))
    from trainrig.images.matrix import UV_SHA256
    from trainrig.images.onhost.fetch import main as download

    system = platform.system(), platform.machine().replace("aarch64", "arm64")
    if system not in UV_SHA256:
        sys.exit(f"trainrig runs on Linux and macOS, on x86_64 or arm64, and this is {' '.join(system)}.")
    if not (folder / "bin/python").exists():
        venv.create(folder, symlinks=True)
    partial = folder / "bin/uv.partial"
    download("uv", UV_SHA256[system], str(partial))
    with zipfile.ZipFile(io.BytesIO(partial.read_bytes())) as wheel:
        partial.write_bytes(
            wheel.read(next(name for name in wheel.namelist() if name.endswith("/scripts/uv")))
        )
    partial.chmod(0o755)
    partial.replace(folder / "bin/uv")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
