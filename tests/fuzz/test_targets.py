import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_fuzz_target_starts_from_inputs_that_its_parser_accepts(name):
    """A target whose seeds are refused would spend its whole run on the parser's first check."""
    target = TARGETS[name]
    assert target.seeds
    for seed in target.seeds:
        target.parse(seed)
