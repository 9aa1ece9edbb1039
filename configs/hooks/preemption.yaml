preemption:
  _target_: trainhooks.PreemptionHook
  signals: [SIGTERM, SIGUSR1, SIGUSR2, SIGINT]
  exit_code: 75
  deadline_minutes: null
  # Warn if a step and a save take longer than this.
  grace_seconds: null
  # Have saved this long before SLURM's time limit. null turns that off.
  slurm_margin_seconds: 10
  # aws, gcp or azure: stop on that cloud's termination notice. A null address is its metadata service.
  notices: null
  notices_address: null
