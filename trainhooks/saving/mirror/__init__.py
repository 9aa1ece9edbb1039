"""A second, safer folder that follows the run's own. Only the leader touches it. docs/mirror.md has the rules."""

from trainhooks.saving.mirror.mirror import Mirror

__all__ = ["Mirror"]
