"""Jobs on one GPU resume to the same bits."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainhooks as th
from tests.training import Job, StopAt, assert_same

DEVICE = "cuda"


class OnDevice(Job):
    """Dropout draws from the device's generator."""

    def __init__(self, directory, *, half=False, wrap=lambda model: model, **options):
        super().__init__(directory)
        self.model = wrap(self.model.to(DEVICE))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05, **options)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        # The scale starts so high that the first steps overflow, and grows back often.
        self.scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**18, growth_interval=2, enabled=half)

    def open(self, hooks=None, **arguments):
        return super().open(hooks, components={"scaler": self.scaler}, **arguments)

    def step(self, x, y):
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16, enabled=self.scaler.is_enabled()):
            loss = nn.functional.mse_loss(self.model(x.to(DEVICE)), y.to(DEVICE))
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    @property
    def everything(self):
        return self.weights, self.optimizer.state_dict(), self.scaler.state_dict(), torch.rand(2, device=DEVICE)


def assert_resumes_exactly(folder, **options):
    expected = OnDevice(folder / "straight", **options).train(3).everything
    for step in (1, 3, 5):
        OnDevice(folder / "run", **options).train(3, [th.CheckpointHook(every_steps=1), StopAt(step)])
    assert_same(OnDevice(folder / "run", **options).train(3).everything, expected)


@pytest.mark.parametrize(
    "options", [{}, {"half": True}, {"fused": True}, {"fused": True, "half": True}, {"capturable": True}], ids=str
)
def test_job_resumes_exactly_and_hears_nothing(tmp_path, caplog, options):
    assert_resumes_exactly(tmp_path, **options)
    assert [message for message in caplog.messages if not message.startswith(("Stopped by", "Got SIG"))] == []


def test_one_nccl_rank_resumes_exactly(tmp_path):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_resumes_exactly(tmp_path, wrap=nn.parallel.DistributedDataParallel)
    finally:
        dist.destroy_process_group()


def test_background_save_holds_its_own_step_in_pinned_memory(tmp_path):
    pinned = []

    class Watching(th.CheckpointProcessor):
        def save_model_state(self, state_dict, file):
            pinned.append(state_dict["weight"].is_pinned())
            super().save_model_state(state_dict, file)

    model = nn.Linear(2048, 2048, device=DEVICE)
    with th.Run(tmp_path, model=model, processor=Watching()) as run:
        expected = copy.deepcopy(model).cpu().state_dict()
        run.save()
        nn.init.zeros_(model.weight)
    assert_same(th.load_weights(tmp_path), expected)
    assert pinned == [True]


def test_loaders_batches_draw_other_numbers_on_the_device(tmp_path):
    torch.rand(1, device=DEVICE)
    loader = th.ResumableLoader(range(4), collate_fn=lambda _: torch.rand(1, device=DEVICE).item(), seed=0)
    assert len(set(loader)) == 4


def test_saving_does_not_reseed_cudnns_dropout(tmp_path):
    def train(folder, hooks):
        torch.manual_seed(0)
        model = nn.LSTM(4, 4, num_layers=2, dropout=0.5).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with th.Run(folder, model=model, optimizer=optimizer, hooks=hooks) as run:
            for x in run.batches(torch.randn(4, 3, 2, 4)):
                model(x.to(DEVICE))[0].square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                run.step_end()
        return model.state_dict()

    assert_same(train(tmp_path / "saved", [th.CheckpointHook(every_steps=1)]), train(tmp_path / "unsaved", []))


def test_metrics_reach_the_history_with_no_wait_for_the_device(tmp_path):
    total = torch.zeros((), device=DEVICE)
    with th.Run(tmp_path, model=nn.Linear(1, 1), hooks=[]) as run:
        for step in range(20):
            # The first steps check the job, and may wait.
            torch.cuda.set_sync_debug_mode("error" if step > 5 else "default")
            try:
                run.step_end({"total": total.add_(1)})
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert [row["total"] for row in th.tools.history(tmp_path)] == list(range(1, 21))
