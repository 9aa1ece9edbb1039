# What `trainhooks train` runs. A config of your own starts with `defaults: [trainhooks, _self_]`.
defaults:
  - _self_
  - model: digits
  - data: digits
  - optimizer: adamw
  - scheduler: exponential
  - processor: default
  - hooks: default
  - override hydra/job_logging: console
  - override hydra/hydra_logging: none

# The same at every launch, so that the same command resumes. Each --multirun member gets a folder inside it.
run_dir: runs/default
seed: 0

loss:
  _target_: torch.nn.CrossEntropyLoss

# DataLoader's arguments, for data sets that come without a loader. batch_size is per rank.
loader:
  batch_size: 32
  num_workers: 0

trainer:
  _target_: trainhooks.EpochTrainer
  max_epochs: 10
  max_steps: null # takes the place of max_epochs
  accumulate_batches: 1
  max_grad_norm: null
  mixed_precision: null # bf16 or fp16
  scheduler_interval: epoch # or step
  scheduler_metric: val/loss # for scheduler=plateau
  validate_every: 1
  validate_every_steps: null # takes the place of validate_every
  background: true
  audit: warn # or error, or off
  mirror: null # a safer folder or a URL, which follows run_dir

# Hydra's own files hold the command line, secrets included. A run writes none, and a sweep's stay out of run_dir.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: multirun
    subdir: .
  job:
    name: trainhooks
    chdir: false
