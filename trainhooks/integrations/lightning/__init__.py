"""``TrainhooksCallback``: a ``Run`` around a Lightning trainer's fit."""

from trainhooks.integrations.lightning.callback import TrainhooksCallback

__all__ = ["TrainhooksCallback"]
