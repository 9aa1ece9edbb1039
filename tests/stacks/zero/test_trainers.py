"""DeepSpeed through a loop with Accelerate, and through the Hugging Face Trainer."""

import contextlib
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import trainhooks as th
from tests.stacks.zero.installation import import_deepspeed
from tests.stacks.zero.jobs import BF16, Net, StopAt, adamw, config_for, state_of, warnings_in
from tests.training import Augmented, assert_same, seed_everything
from trainhooks.integrations.deepspeed import DeepSpeedProcessor

pytestmark = pytest.mark.ranks(2)


@pytest.fixture(autouse=True)
def _accelerate_on_cpus(monkeypatch, rank):
    """Accelerate and transformers look for DeepSpeed when they are imported."""
    if rank is not None:
        import_deepspeed()
        monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
        # They take bf16 and gloo on CPUs only with use_cpu, which turns DeepSpeed off.
        monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
        from accelerate import DistributedType, PartialState

        monkeypatch.setattr(PartialState, "_prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_CPU))


def as_in_a_new_process():
    from accelerate import state

    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


def with_accelerate(folder, stage, hooks):
    from accelerate import Accelerator, DeepSpeedPlugin

    from trainhooks.integrations.accelerate import AcceleratorState

    as_in_a_new_process()
    plugin = DeepSpeedPlugin(hf_ds_config=config_for(stage, 2), zero3_init_flag=False)
    accelerator = Accelerator(deepspeed_plugin=plugin)
    assert accelerator.num_processes == 2
    seed_everything(accelerator.process_index)
    optimizer = adamw(model := Net())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loader = DataLoader(Augmented(24), batch_size=4, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    with th.Run(
        folder,
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        components={"accelerator": AcceleratorState(accelerator)},
        hooks=[th.CheckpointHook(), *hooks],
        processor=DeepSpeedProcessor(),
        audit="error",
    ) as run:
        for _ in run.epochs(2):
            for x, y in run.batches(loader):
                with accelerator.accumulate(model):
                    accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                run.step_end()
    return {**state_of(model), "rates": scheduler.get_last_lr(), "steps": model.global_steps}


@pytest.mark.parametrize("stage", [2, 3])
def test_an_accelerate_loop_is_exact_after_every_batch(folder, caplog, stage):
    expected = with_accelerate(folder / "unbroken", stage, [])
    for stops in itertools.count():  # noqa: B007
        with contextlib.suppress(SystemExit):
            outcome = with_accelerate(folder / "stopped", stage, [StopAt(1)])
            break

    assert stops >= 6 and outcome["steps"] == 4
    assert_same(outcome, expected)
    assert not (warned := warnings_in(caplog)), warned


def trainer_with(folder, stage, **settings):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    from tests.stacks.trainer_job import Tokens, tiny_gpt2, trainer_for

    def model():
        # With an earlier trainer's config, ZeRO-3 would partition the model as it is built.
        unset_hf_deepspeed_config()
        return tiny_gpt2()

    as_in_a_new_process()
    config = config_for(stage, "auto", **BF16) | {"train_micro_batch_size_per_gpu": "auto"}
    settings |= {
        "bf16": True,
        "gradient_accumulation_steps": 2,
        "use_cpu": False,
        "ddp_backend": "gloo",
        "optim": "adamw_torch",
    }
    return trainer_for(folder, model=model, data=lambda: Tokens(12, noise=True), deepspeed=config, **settings)


def outcome_of(trainer):
    log = [
        {key: entry[key] for key in ("loss", "eval_loss", "step") if key in entry}
        for entry in trainer.state.log_history
    ]
    return {**state_of(trainer.model_wrapped), "log": log}


@pytest.mark.parametrize("stage", [2, 3])
def test_a_trainer_that_is_stopped_at_every_step_ends_as_the_plain_one(folder, caplog, stage):
    from transformers import AutoModelForCausalLM

    from tests.stacks.trainer_job import until_done

    settings = {"eval_strategy": "epoch", "logging_steps": 1}
    plain = trainer_with(folder / "plain", stage, save_strategy="no", **settings)
    plain.train()
    expected = outcome_of(plain)
    trainer, stops = until_done(lambda: trainer_with(folder / "stopped", stage, **settings))

    assert stops >= trainer.state.global_step == 4
    assert_same(outcome_of(trainer), expected)
    assert not (warned := warnings_in(caplog)), warned
    import transformers.integrations.deepspeed as integration

    integration.unset_hf_deepspeed_config()
    assert_same(
        dict(AutoModelForCausalLM.from_pretrained(folder / "stopped" / "output").state_dict()), expected["weights"]
    )


def test_the_plain_trainers_checkpoint_gives_its_weights_and_no_more(folder):
    from trainhooks.integrations.transformers import attach

    plain = trainer_with(folder, 3, max_steps=1, save_steps=1)
    plain.train()
    masters = state_of(plain.model_wrapped)["master"]
    weights = th.weights.load_weights(folder / "checkpoint-1")
    assert_same({name: weights[name] for name in masters}, masters)

    attach(trainer := trainer_with(folder, 3))
    with pytest.raises(th.UsageError, match="checkpoint-1.*load_all_state=False"):
        trainer.train()
