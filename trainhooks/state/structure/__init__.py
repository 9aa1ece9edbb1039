"""Changes that a job makes to its own structure: noticed at a save, and made again or warned of."""
