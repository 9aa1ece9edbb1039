"""What cannot be saved whole is refused before anything is written."""

import pytest
import torch

import trainhooks as th
from tests.stacks.zero.installation import import_deepspeed
from tests.stacks.zero.jobs import BF16, Job, config_for
from trainhooks.integrations.deepspeed import DeepSpeedProcessor

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_engine_needs_its_processor(folder, stage):
    engine, other = Job(None, stage).engine, torch.nn.Linear(1, 1)
    for objects in ({"model": engine}, {"model": engine.module}, {"model": other, "optimizer": engine.optimizer}):
        with pytest.raises(th.UsageError, match=r"engine itself as model, with processor=DeepSpeedProcessor\(\)"):
            th.Run(folder, **objects)
        with pytest.raises(th.UsageError, match="DeepSpeedProcessor"):
            th.ShardedProcessor().save_checkpoints(th.TrainingState(**objects), folder / "by_hand")
    with pytest.raises(th.UsageError, match="takes the engine as model, and this is a Net"):
        th.Run(folder, model=engine.module, processor=DeepSpeedProcessor())
    with pytest.raises(th.UsageError, match=r"components\['teacher'\] holds a DeepSpeedEngine.*one engine"):
        Job(folder, stage).open(components={"teacher": engine})
    assert not folder.exists()


def test_an_engine_without_zero_is_an_ordinary_model_only_in_full_precision(folder):
    job = Job(folder, 0)
    given = {"processor": None, "optimizer": job.engine.optimizer, "lr_scheduler": job.engine.lr_scheduler}
    job.open(**given)
    with pytest.raises(th.UsageError, match="DeepSpeedProcessor"):
        Job(folder, 0, **BF16).open(processor=None)
    with pytest.raises(th.UsageError, match="stage to 1"):
        job.open()


def pipeline(deepspeed):
    layers = [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]
    model = deepspeed.PipelineModule(layers, num_stages=1, loss_fn=torch.nn.MSELoss())
    return model, model.parameters(), {}


def experts(deepspeed):
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    model = MoE(2, torch.nn.Linear(2, 2), num_experts=2, ep_size=2)
    return model, split({"params": list(model.parameters()), "name": "all"}), {}


def curriculum(deepspeed):
    model = torch.nn.Linear(2, 2)
    return model, model.parameters(), {"data_efficiency": {"enabled": True}}


@pytest.mark.parametrize(
    ("build", "named"), [(experts, "mixture-of-experts"), (curriculum, "curriculum"), (pipeline, "PipelineEngine")]
)
def test_a_feature_with_state_elsewhere_is_refused_by_name(folder, build, named):
    model, parameters, config = build(deepspeed := import_deepspeed())
    groups = dict(vars(deepspeed.utils.groups))
    try:
        optimizer = torch.optim.AdamW(parameters)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config_for(1, **config))[0]
        with pytest.raises(th.UsageError, match=f"cannot save.*{named}.*save_checkpoint"):
            th.Run(folder, model=engine, processor=DeepSpeedProcessor())
    finally:
        # DeepSpeed keeps the pipeline's process groups for every later engine.
        vars(deepspeed.utils.groups).update(groups)


def test_offload_to_nvme_is_refused(folder):
    job = Job(folder, 3, zero={"offload_optimizer": {"device": "cpu"}})
    # Set afterwards, since it needs libaio and a compiled op.
    job.engine.zero_offload_optimizer().device = "nvme"
    with pytest.raises(th.UsageError, match="offload to NVMe"):
        job.open()


def test_another_release_is_refused(folder, monkeypatch):
    job = Job(folder, 2)
    monkeypatch.setattr(job.deepspeed, "__version__", "0.18.9")
    with pytest.raises(th.UsageError, match=r"this is 0\.18\.9.*trainhooks\[deepspeed\]"):
        job.open()
