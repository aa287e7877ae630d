"""Runs `up` or `down` in processes that the crash campaign can kill.

Each is forked from this one, which has already paid for importing the SDKs. It reads one order a line, and
answers with the child's process id and then its exit code.
"""

import json
import os
import sys
import traceback

import trainrig.provision.alibaba.provider
import trainrig.provision.aws.provider
import trainrig.provision.rehearsal.client
import trainrig.provision.tpu.provider  # noqa: F401
from tests.provision.steps import quiet, up
from trainrig.provision import ledger
from trainrig.provision.aws.api import Api
from trainrig.provision.provider import Access
from trainrig.provision.teardown import teardown


def obey(order):
    os.environ.update(order["env"])
    if order["command"] == "up":
        up(order["provider"], **order["machines"])
    else:
        (cluster,) = ledger.clusters()
        teardown(cluster, quiet)


def main():
    Api(Access(key="unused"))._client("ec2", "us-east-1")
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            try:
                obey(json.loads(line))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
