from tests.ranks.launching import start
from tests.stacks.trainer_job import Tokens, trainer_for, until_done


def test_two_ranks_stopped_at_every_step_end_as_the_plain_trainer(tmp_path):
    process = start(2, "-m", "tests.stacks.trainer_ranks", tmp_path)
    output, _ = process.communicate()

    assert process.returncode == 0, output[-6000:]
    assert len(list(tmp_path.glob("rank_*_is_done"))) == 2

    def on_one_rank():
        return trainer_for(tmp_path / "map" / "resumed", data=lambda: Tokens(10, noise=True), max_steps=15)

    # At an epoch's end the number of ranks may change.
    assert until_done(on_one_rank, signalled=False)[0].state.global_step == 4 + 5
