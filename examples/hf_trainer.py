"""A Hugging Face Trainer that resumes by itself. Stop it at any moment, and run the same command again.

python examples/hf_trainer.py --out runs/hf
torchrun --nproc-per-node 2 examples/hf_trainer.py --out runs/hf_two_ranks
"""

import argparse
import logging

import torch
from transformers import (
    AutoModelForCausalLM,
    EarlyStoppingCallback,
    GPT2Config,
    Trainer,
    TrainingArguments,
    set_seed,
)

from trainhooks.integrations.transformers import attach


def counting(samples: int) -> list[dict[str, torch.Tensor]]:
    """Rows that count upwards from a random number. A tiny model learns them in seconds, with nothing to download."""
    rows = (torch.randint(64, (samples, 1)) + torch.arange(8)) % 64
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/hf")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trainhooks").setLevel(logging.INFO)

    set_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    settings = TrainingArguments(
        arguments.out,
        max_steps=arguments.steps,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        save_total_limit=2,
        load_best_model_at_end=True,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_config(config),
        settings,
        train_dataset=counting(200),
        eval_dataset=counting(16),
        callbacks=[EarlyStoppingCallback(3)],
    )
    attach(trainer)
    trainer.train()

    if trainer.is_world_process_zero():
        best = AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
        print("The best model counts on from 5:", best.generate(torch.tensor([[5]]), max_new_tokens=4)[0].tolist())


if __name__ == "__main__":
    main()
