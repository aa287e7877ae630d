"""The `trainrig` command."""

from __future__ import annotations

import gc


def main() -> None:
    gc.set_threshold(50_000)  # Imports make next to no garbage.
    from fabric import Config, Executor

    from trainrig.cli.program import Program
    from trainrig.tasks import ns

    Program(
        name="trainrig", binary="trainrig", namespace=ns, executor_class=Executor, config_class=Config
    ).run()
