"""The commands as Python functions: look into checkpoints and runs, and change them.

Each takes a path, a URL or a `Checkpoint`, returns a frozen record or a list, and prints nothing. Warnings go to the
`trainhooks` logger. `progress`, if given, is called as `progress(label, done, total)` while the work goes on: `label`
names the stage, and `total` is None where it is not known.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from trainhooks.tools.comparison import Comparison, Difference, diff
    from trainhooks.tools.exporting import Exported, export
    from trainhooks.tools.html_report import Report, report
    from trainhooks.tools.inspection import Inspection, TensorInfo, inspect
    from trainhooks.tools.pruning import Decision, Pruning, prune
    from trainhooks.tools.rolling_back import Rollback, rollback
    from trainhooks.tools.run_history import history
    from trainhooks.tools.run_status import Status, status
    from trainhooks.tools.verification import Check, Verification, verify

__all__ = [
    "Check",
    "Comparison",
    "Decision",
    "Difference",
    "Exported",
    "Inspection",
    "Pruning",
    "Report",
    "Rollback",
    "Status",
    "TensorInfo",
    "Verification",
    "diff",
    "export",
    "history",
    "inspect",
    "prune",
    "report",
    "rollback",
    "status",
    "verify",
]

# Each name is imported on first use, so that verifying and pruning do not wait for torch.
# No module may have the name of one of these functions: importing it would hide the function.
_HOMES = {
    "comparison": ["Comparison", "Difference", "diff"],
    "exporting": ["Exported", "export"],
    "html_report": ["Report", "report"],
    "inspection": ["Inspection", "TensorInfo", "inspect"],
    "pruning": ["Decision", "Pruning", "prune"],
    "rolling_back": ["Rollback", "rollback"],
    "run_history": ["history"],
    "run_status": ["Status", "status"],
    "verification": ["Check", "Verification", "verify"],
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(_import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
