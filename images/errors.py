"""What `images` raises."""

from trainrig.inventories.errors import TrainrigError


class StackError(TrainrigError):
    """No stack fits both the machine and the request."""
