# null turns a trigger or a limit off.
checkpoint:
  _target_: trainhooks.CheckpointHook
  every_epochs: 1
  every_steps: null
  every_minutes: null
  max_overhead: null
  at_epochs: []
  keep_last: 3
  keep_every_epochs: null
  # A rule of your own, as {_target_: mine.policy, _partial_: true}.
  retention: null
  save_last: true
  save_optimizers: true
  max_failed_saves: 0
