import gc

import pytest


@pytest.fixture(scope="session", autouse=True)
def _quick_collections():
    """The Trainer collects garbage at each launch, which takes half a second if it walks all that was imported."""
    gc.freeze()
