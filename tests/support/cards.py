"""An nvidia-smi for a loopback host, whose cards other people may be using."""

import json
import sys
import uuid

NVIDIA_SMI = """#!{python} -IS
import json, sys
cards = json.load(open(sys.argv[0] + ".json"))
if sys.argv[1:] == ["-q", "-x"]:
    print('<?xml version="1.0" ?>\\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">')
    print("<nvidia_smi_log>")
    for card in cards:
        listed = "".join(f"<process_info><type>{{kind}}</type></process_info>" for kind in card["processes"])
        print(f"<gpu><uuid>{{card['uuid']}}</uuid><processes>{{listed}}</processes></gpu>")
    print("</nvidia_smi_log>")
    sys.exit()
kind, _, columns = sys.argv[1].partition("=")
for card in cards:
    if kind == "--query-gpu" or any("C" in each for each in card["processes"]):
        print(", ".join(str(card[column]) for column in columns.split(",")))
"""


class Cards:
    def __init__(self, home, count):
        self._program = home.parent / "bin/nvidia-smi"
        self._cards = [
            {
                "pci.device_id": "0x1EB810DE",
                "name": "Tesla T4",
                "compute_cap": 7.5,
                "uuid": (name := f"GPU-{uuid.uuid4()}"),
                "gpu_uuid": name,
                "memory.total": 15360,
                "memory.used": 3,
                "utilization.gpu": 0,
                "mig.mode.current": "[N/A]",
                "processes": [],
            }
            for _ in range(count)
        ]
        self.install(home)

    def install(self, home):
        """Also for another account on the same machine."""
        program = home.parent / "bin/nvidia-smi"
        program.write_text(NVIDIA_SMI.format(python=sys.executable))
        program.chmod(0o755)
        self._save(program)

    def use(self, number, process=True, used_mib=300, types=("C",)):
        self._cards[number] |= {"processes": list(types) if process else [], "memory.used": used_mib}
        self._save(self._program)

    def _save(self, program):
        (partial := program.with_suffix(".partial")).write_text(json.dumps(self._cards))
        partial.replace(program.with_suffix(".json"))
