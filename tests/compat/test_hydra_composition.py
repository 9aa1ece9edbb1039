import yaml
from hydra import compose, initialize_config_dir

from trainhooks.compat.hydra_composition import watching


def test_a_watcher_sees_each_file_and_each_interpolation_and_nothing_afterwards(tmp_path):
    (tmp_path / "mine.yaml").write_text("a: 1\nb: ${a}\nc: ${oc.decode:'2'}\n")
    files, resolved = [], []

    class Watcher:
        def compose(self, call):
            composed = call()
            resolved.clear()
            assert (composed.b, composed.c) == (1, 2)
            return composed

        def resolve(self, call):
            resolved.append(call())
            return resolved[-1]

        def read(self, source):
            files.append((source.name, source.tell()))

    with initialize_config_dir(str(tmp_path), version_base="1.3"), watching(Watcher):
        composed = compose("mine")
        assert composed.b == yaml.safe_load("1")
    assert (str(tmp_path / "mine.yaml"), 0) in files
    assert resolved == [1, 2]
