"""Fuzz the parsers with atheris: python -m tests.fuzz [--seconds N] [TARGET ...]

Inputs that reach new code stay in .fuzz/TARGET/corpus for the next run, and findings go to .fuzz/TARGET/findings.
"""

import argparse
import re
import resource
import shutil
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

WORK = Path(".fuzz")
SECONDS_PER_INPUT = 10
MEMORY_MB = 2048


def fuzz(name, seconds):
    """Run one target in this process, which libFuzzer ends."""
    import atheris

    with atheris.instrument_imports(include=["trainhooks", "pickletools"]):
        from tests.fuzz.targets import TARGETS

    target, corpus, findings = TARGETS[name], WORK / name / "corpus", WORK / name / "findings"
    for index, seed in enumerate(target.seeds):
        (corpus / f"seed-{index}").write_bytes(seed)

    def run(data):
        try:
            target.run(data)
        except Exception as error:
            # The run goes on, and keeps the first input for each line that raises.
            place = traceback.extract_tb(error.__traceback__)[-1]
            path = findings / f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            if not path.exists():
                path.write_bytes(data)
                traceback.print_exc()

    warnings.simplefilter("ignore")
    # libFuzzer looks at the memory once a second, which is too late for one huge allocation.
    resource.setrlimit(resource.RLIMIT_DATA, (2 * MEMORY_MB << 20,) * 2)
    limits = [f"-max_total_time={seconds}", f"-timeout={SECONDS_PER_INPUT}", f"-rss_limit_mb={MEMORY_MB}"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={findings}/", "-print_final_stats=1", *limits], run)
    atheris.Fuzz()


def passes(name, seconds):
    """Run one target in a process of its own, and print what came of it."""
    folder = WORK / name
    shutil.rmtree(folder / "findings", ignore_errors=True)
    for part in ("corpus", "findings"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-c", f"from tests.fuzz.__main__ import fuzz; fuzz({name!r}, {seconds})"]
    with open(folder / "log", "wb") as log:
        status = subprocess.run(command, stdout=log, stderr=log).returncode
    count = re.search(rb"number_of_executed_units: (\d+)", (folder / "log").read_bytes())
    findings = sorted(path.name for path in (folder / "findings").iterdir())
    failed = status != 0 or bool(findings)
    verdict = f"FAILED, see {folder}/log: {' '.join(findings)}" if failed else "no findings"
    print(f"{name}: {int(count[1]) if count else 0:,} inputs, {verdict}", flush=True)
    return not failed


def main():
    from tests.fuzz.targets import TARGETS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"by default all: {', '.join(TARGETS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.targets if name not in TARGETS]:
        parser.error(f"no target {unknown[0]!r}. Choose from {', '.join(TARGETS)}")
    results = [passes(name, arguments.seconds) for name in arguments.targets or TARGETS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
