"""What the fork server loads once for all the processes that tests start."""

import gc
import importlib
import sys

# The server inherits `-B` from pytest, and each process would compile what it imports.
sys.dont_write_bytecode = False
for name in ("tensorflow", "tensorboard.summary.writer.event_file_writer"):
    importlib.import_module(name)
# Otherwise each process's first full collection would walk, and so copy, all of TensorFlow's objects.
gc.freeze()
