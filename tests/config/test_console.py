from pathlib import Path

import pytest
import yaml

from tests.config import commands
from tests.config.commands import python

train = commands.train
ODD = "a\x1b[2J\u202e"
SHOWN = r"a\x1b[2J\u202e"
NOISY = """\
import logging, warnings

def net(name):
    warnings.warn(name)
    try:
        raise ValueError(name)
    except ValueError:
        logging.exception("first\\n%s", name)
        raise
"""


def config(**settings):
    Path("odd.yaml").write_text(yaml.safe_dump({"defaults": ["trainhooks", "_self_"], **settings}))
    return "--config-dir=.", "--config-name=odd"


def assert_spelt_out(output, times=1):
    assert output.count(SHOWN) >= times and not set(output) & set("\x1b\u202e"), ascii(output)


@pytest.mark.parametrize("logging", [[], ["hydra/job_logging=stdout"]], ids=["ours", "hydra's"])
def test_log_lines_spell_out_control_characters(train, logging):
    status, output = train(*config(run_dir=ODD), *logging)
    assert status == 0 and Path(ODD).is_dir()
    assert_spelt_out(output)


def test_errors_spell_out_control_characters(train):
    assert_spelt_out(train(*config(hooks={"load": {"resume_from": ODD}}))[1])
    assert_spelt_out(train(f"--{ODD}")[1])


def test_warnings_and_tracebacks_from_the_users_code_do_too(train, tmp_path):
    Path("noisy.py").write_text(NOISY)
    flags = config(model={"_target_": "noisy.net", "name": ODD})
    done = python("-m", "trainhooks", "train", *flags, cwd=tmp_path)
    assert done.returncode == 1 and done.stdout.count("Traceback") == 2 and f"first\n  {SHOWN}" in done.stdout
    assert_spelt_out(done.stdout, times=4)


@pytest.mark.parametrize("flags", [[], ["--resolve"]])
def test_cfg_prints_harmless_yaml_that_means_the_same(train, flags):
    notes = {"escape": ODD, "direction": "a\u202eb", "control": "a\x9bb", "number": 1e-8, "text": "010"}
    status, output = train(*config(notes=notes), "--cfg=job", *flags)
    assert status == 0 and all(map(str.isprintable, output.split("\n")))
    assert yaml.safe_load(output)["notes"] == notes
