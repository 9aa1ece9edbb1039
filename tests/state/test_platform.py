"""A resume says when it computes with something else than the saved run did."""

import pytest
import torch

import trainhooks as th
from tests.training import Job


def test_same_platform_says_nothing(tmp_path, caplog):
    for epochs in (1, 2):
        Job(tmp_path).train(epochs)
    assert not caplog.records


def test_another_number_of_threads_is_named(tmp_path, caplog):
    Job(tmp_path).train(1)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        Job(tmp_path).train(1)
    finally:
        torch.set_num_threads(threads)
    assert f"number of threads was {threads} and is now {threads + 1}, so the bits may differ" in caplog.text


def test_another_torch_or_processor_is_named(tmp_path, caplog, monkeypatch):
    with monkeypatch.context() as then:
        then.setattr(torch, "__version__", "2.5.0")
        then.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "VSX")
        Job(tmp_path).train(1)
    Job(tmp_path).train(1)
    assert "torch version was 2.5.0" in caplog.text and "instruction set was VSX" in caplog.text


@pytest.mark.parametrize(("dropout", "on_cudnn"), [(0.5, True), (0.0, True), (0.5, False)])
def test_dropout_that_cudnn_draws_is_named(tmp_path, caplog, monkeypatch, dropout, on_cudnn):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: on_cudnn)
    with th.Run(tmp_path, model=torch.nn.ModuleDict({"rnn": torch.nn.GRU(2, 2, 2, dropout=dropout)})):
        assert ("model.rnn.dropout is drawn by cuDNN" in caplog.text) == bool(dropout and on_cudnn)
