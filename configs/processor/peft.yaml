_target_: trainhooks.integrations.peft.PeftProcessor
skip_saving_parameters: []
skip_frozen: true
output_from: null
