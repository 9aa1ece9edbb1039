from tests.ranks.launching import torchrun


def test_two_ranks_stopped_at_every_step_end_as_plain_ones(tmp_path):
    done = torchrun(2, "-m", "tests.stacks.engine_ranks", tmp_path, CUDA_VISIBLE_DEVICES="")

    assert done.returncode == 0, done.stdout[-6000:]
    assert [(tmp_path / f"rank_{rank}").read_text() for rank in (0, 1)] == ["[8, 8, 7]"] * 2
