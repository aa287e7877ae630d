from tests.support.buckets import service  # noqa: F401
from tests.support.rig import rig  # noqa: F401
from tests.support.servers import servers  # noqa: F401
from tests.support.snapshots import run, runs  # noqa: F401
