from tests.ranks.launching import torchrun


def test_both_ranks_leave_out_the_step_in_which_one_had_a_nan(tmp_path):
    done = torchrun(2, "-m", "tests.stacks.rollback_ranks", tmp_path, CUDA_VISIBLE_DEVICES="")

    assert done.returncode == 0, done.stdout[-6000:]
    # The history has the leader's losses, and its 3 went with the other rank's 4.
    assert [path.read_text() for path in tmp_path.glob("in_*_[01]")] == [str([1.0, 5.0] * 3)] * 4
