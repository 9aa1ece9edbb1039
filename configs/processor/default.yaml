_target_: trainhooks.CheckpointProcessor
skip_saving_parameters: []
skip_frozen: false
output_from: null
