import random

import pytest

from trainhooks.compat import python_state


@pytest.mark.parametrize("knows_the_layout", [True, False])
@pytest.mark.parametrize("draws", [0, 1, 700])
def test_undo_gives_the_very_state_back(monkeypatch, knows_the_layout, draws):
    assert python_state._MEMORY is not None
    if not knows_the_layout:
        monkeypatch.setattr(python_state, "_MEMORY", None)
    random.seed(3)
    for _ in range(draws):
        random.gauss(0, 1)
    before, undo = random.getstate(), python_state.undo_point()
    random.seed(4)
    random.gauss(0, 1)
    undo()
    assert random.getstate() == before
