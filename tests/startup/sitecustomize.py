"""Python runs this at the start of each process that a test begins: see `conftest.py`."""

import atexit
import gc
import os
import sys

gc.set_threshold(50_000, 20, 20)  # importing and tracing allocate so much that collections add up
atexit.register(gc.freeze)  # so do those on the way out

sys.modules.update(dict.fromkeys(os.environ.get("HIDDEN_MODULES", "").split()))
