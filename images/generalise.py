"""The script that generalises a machine before it is imaged: no keys, user data or deadline stay on disk."""

from __future__ import annotations

from trainrig.images.rendering import render


def generalise_script() -> str:
    return render("generalise.sh.j2")
