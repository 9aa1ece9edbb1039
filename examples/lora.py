"""Tune distilgpt2 with LoRA, storing only the adapter.

    python examples/lora.py runs/lora

Stop it with Ctrl-C or SIGTERM and run the same command: it ends with the same bits. The output is a PEFT adapter.
"""

import argparse
import inspect
import logging
import textwrap

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainhooks as th
from trainhooks.integrations.peft import PeftProcessor

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run_dir")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 style model, by name or folder")
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("trainhooks").setLevel(logging.INFO)

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora).train()

# Any text will do, and every machine that runs this has Python's own source.
tokens = torch.tensor(tokenizer(inspect.getsource(textwrap), truncation=True, max_length=256).input_ids).view(-1, 32)
loader = th.ResumableLoader(tokens, batch_size=2, shuffle=True, seed=0)
optimizer = torch.optim.AdamW([value for value in model.parameters() if value.requires_grad], lr=2e-3)
processor = PeftProcessor(tokenizer=tokenizer)
hooks = [th.CheckpointHook(keep_last=1), th.PreemptionHook()]

with th.Run(args.run_dir, model=model, optimizer=optimizer, processor=processor, hooks=hooks) as run:
    for _ in run.epochs(args.epochs):
        for batch in run.batches(loader):
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {run.progress.step + 1}: loss {loss.item():.3f}", flush=True)
            run.step_end({"loss": loss})

tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(args.model), f"{run.directory}/output")
with torch.no_grad():
    assert torch.equal(tuned(tokens[:1]).logits, model.eval()(tokens[:1]).logits)
print("The output gives the logits of the live model.")
