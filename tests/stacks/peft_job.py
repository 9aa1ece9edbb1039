"""A tiny GPT-2 with adapters, and a job that tunes it."""

import copy

import peft
import torch
import transformers

import trainhooks as th
from tests.training import StopAt
from trainhooks.integrations.peft import PeftProcessor

PROBE = torch.arange(1, 13).reshape(2, 6)
CAUSAL = transformers.AutoModelForCausalLM


def save_base(folder):
    torch.manual_seed(1)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, pad_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "lora_dropout": 0.1, "target_modules": ["c_attn", "c_fc"], **options})


def adapted(base, config=None, seed=0):
    torch.manual_seed(seed)
    return peft.get_peft_model(CAUSAL.from_pretrained(base), copy.deepcopy(config) or lora(task_type="CAUSAL_LM"))


def logits(model):
    was_training = model.training
    with torch.no_grad():
        result = model.eval()(input_ids=PROBE).logits
    model.train(was_training)
    return result


def tune(folder, model, *, stop=None, processor=None, hooks=(), scores=(2, 1, 3), **arguments):
    """Three epochs of two steps, of which the second is the best. Returns the logits after each that this call ran."""
    optimizer = torch.optim.AdamW([value for value in model.parameters() if value.requires_grad], lr=0.05)
    hooks = [th.CheckpointHook(), th.BestCheckpointHook("loss", "min"), StopAt(stop), *hooks]
    seen = {}
    model.train()
    torch.manual_seed(0)
    try:
        with th.Run(
            folder, model=model, optimizer=optimizer, hooks=hooks, processor=processor or PeftProcessor(), **arguments
        ) as run:
            for epoch in run.epochs(len(scores)):
                for _ in run.batches(range(2)):
                    (model(input_ids=torch.randint(1, 32, (2, 6))).logits - 1).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    run.step_end()
                seen[epoch + 1] = logits(model)
                run.epoch_end({"loss": scores[epoch]})
    except SystemExit as stopped:
        assert stopped.code == 75
    return seen


def opened(base, folder):
    return peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), str(folder))
