"""The copy of optimizer state on a side stream, which ``TRAINHOOKS_DEFER=cuda`` turns on."""

import pytest
import torch

from tests.saving.deferring import Wide, writer_held
from tests.training import names


@pytest.mark.parametrize("choice", ["", "cuda"])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_saves_hold_their_own_step(tmp_path, monkeypatch, choice, options):
    monkeypatch.setenv("TRAINHOOKS_DEFER", choice)
    job, expected = Wide(tmp_path, device="cuda", frozen=True, **options), {}
    with job.open(every=1):
        for step in range(1, 6):
            expected[f"iter_{step}"] = job.steps(1)
            assert job.is_deferred == (choice == "cuda" and "capturable" not in options)
    for name, state in expected.items():
        job.assert_stored(name, state)


@pytest.mark.parametrize(
    "reset", [torch.Tensor.zero_, lambda moment: torch._foreach_zero_([moment.data])], ids=["plain", "foreach"]
)
def test_moments_reset_after_step_end_are_stored_as_they_were_or_the_save_is_taken_again(tmp_path, monkeypatch, reset):
    monkeypatch.setenv("TRAINHOOKS_DEFER", "cuda")
    job, expected = Wide(tmp_path, device="cuda"), {}
    with job.open() as run:
        with writer_held():
            expected["iter_2"] = job.steps(2)
            reset(job.moment)
            torch.cuda.synchronize()
        run.wait()
        expected["iter_3"] = job.steps(1)
    (name,) = names(tmp_path)
    job.assert_stored(name, expected[name])
