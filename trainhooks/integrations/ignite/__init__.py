"""``attach``: a ``Run`` around an Ignite engine's ``run``."""

try:
    import ignite.engine  # noqa: F401
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "ignite":
        raise
    raise ModuleNotFoundError(
        "trainhooks.integrations.ignite needs Ignite. Install it with: pip install 'trainhooks[ignite]'", name="ignite"
    ) from error

from trainhooks.integrations.ignite.attaching import attach

__all__ = ["attach"]
