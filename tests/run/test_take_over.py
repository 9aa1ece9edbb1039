import pytest
from torch.nn import Linear

import trainhooks as th


def test_a_run_counts_on_from_a_checkpoint_that_its_trainer_loaded(tmp_path):
    with th.Run(tmp_path, model=Linear(1, 1)) as run:
        run.take_over(epoch=2, step=8)
        for _ in run.epochs(3):
            for _ in run.batches(range(4)):
                run.step_end()

    assert [(item.name, item.progress.step) for item in th.list_checkpoints(tmp_path)] == [("epoch_3", 12)]


def test_what_was_taken_over_is_saved_and_not_taken_over_again(tmp_path):
    with th.Run(tmp_path, model=Linear(1, 1)) as run:
        run.take_over(epoch=1, step=4)

    with th.Run(tmp_path, model=Linear(1, 1)) as run:
        assert run.progress == th.Progress(1, 4, 0)
        with pytest.raises(th.UsageError, match="has not resumed or trained"):
            run.take_over(epoch=1, step=4)
