from torch.utils.data import DataLoader, get_worker_info

from trainhooks.compat import worker_info


def test_a_worker_shows_the_other_data_set_and_loads_from_its_own():
    loader = DataLoader(
        ["loaded"],
        num_workers=1,
        worker_init_fn=lambda _: worker_info.show_dataset(["shown"]),
        collate_fn=lambda batch: batch + get_worker_info().dataset,
    )
    assert list(loader) == [["loaded", "shown"]]
