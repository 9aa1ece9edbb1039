rollback:
  _target_: trainhooks.RollbackHook
  metric_key: train/loss
  spike: null
  max_rollbacks: 3
