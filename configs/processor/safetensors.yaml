_target_: trainhooks.SafetensorsProcessor
skip_saving_parameters: []
skip_frozen: false
output_from: null
