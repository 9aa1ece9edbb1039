rollback:
  _target_: trainhooks.RollbackHook
  metric_key: loss
  spike: null
  max_rollbacks: 3
