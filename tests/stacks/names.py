"""The integrations whose libraries `make test` does without.

`trainhooks.integrations.NAME`, its lines in data/public_api.txt and docs/NAME.md are checked from this folder alone.
"""

STACKS = ("deepspeed", "ignite", "mmengine", "peft")
