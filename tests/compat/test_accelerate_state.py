from accelerate import Accelerator

from trainhooks.compat.accelerate_state import forget_settings


def test_the_next_accelerator_may_have_another_precision():
    for precision in ("bf16", "no"):
        forget_settings()
        assert Accelerator(mixed_precision=precision).mixed_precision == precision
    forget_settings()
