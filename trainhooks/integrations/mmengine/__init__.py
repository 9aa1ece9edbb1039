"""``TrainhooksHook``: a ``Run`` around an mmengine runner's training."""

try:
    import mmengine  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "mmengine":
        raise
    raise ModuleNotFoundError(
        "trainhooks.integrations.mmengine needs mmengine. Install it with: pip install 'trainhooks[mmengine]'",
        name="mmengine",
    ) from error

from trainhooks.integrations.mmengine.hook import TrainhooksHook

__all__ = ["TrainhooksHook"]
