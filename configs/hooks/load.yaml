load:
  _target_: trainhooks.LoadCheckpointHook
  # false refuses a folder that has checkpoints, and must refuses one that has none.
  resume: true
  resume_from: null
  load_all_state: true
  strict: true
  model_weight_initializer: null
  initialize_after_preemption: null
  # The settings that a resume takes from this launch, as in [lr,lr_scheduler].
  override: []
