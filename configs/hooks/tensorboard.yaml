tensorboard:
  _target_: trainhooks.integrations.tensorboard.TensorBoardHook
  # null is tensorboard/ in the run folder.
  log_dir: null
