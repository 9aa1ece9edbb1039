"""The checked restore: what the objects hold after a load is compared with what was stored, and put right."""
