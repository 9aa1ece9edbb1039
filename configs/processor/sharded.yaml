_target_: trainhooks.ShardedProcessor
skip_saving_parameters: []
skip_frozen: false
output_from: null
