# run_length is the run's number of epochs, or of steps with trainer.scheduler_interval=step.
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: run_length
eta_min: 0.0
