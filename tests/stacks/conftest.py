"""What must be done once, before pytest starts its parallel workers."""

import subprocess
import sys


def pytest_configure(config):
    """mmengine imports yapf, whose first import on a machine fills a cache that another process can find half done."""
    if not hasattr(config, "workerinput"):
        # Where it is not installed, the tests that need it say so.
        subprocess.run([sys.executable, "-c", "import yapf"], check=False, capture_output=True)
