import io

import pytest
import torch
import torch.distributed.checkpoint as dcp

from trainhooks.compat.torch_dcp import StorageInfo


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_places_a_chunk_by_file_offset_and_length(tmp_path):
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
    (place,) = dcp.FileSystemReader(tmp_path).read_metadata().storage_data.values()
    assert place == StorageInfo(place.relative_path, place.offset, place.length)
    chunk = (tmp_path / place.relative_path).read_bytes()[place.offset :][: place.length]
    assert torch.load(io.BytesIO(chunk)).tolist() == [1, 1]
