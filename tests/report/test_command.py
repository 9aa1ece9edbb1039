"""What can be told of a report without a browser."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainhooks as th
from tests.cli.commands import bucket, cli
from tests.report.runs import Interrupt, launch
from tests.training import contents
from trainhooks import tools
from trainhooks.tools.html_report.curves import curves_of


@pytest.fixture
def run(tmp_path):
    launch(tmp_path / "run", epochs=2)
    return tmp_path / "run"


def drawn(report):
    return json.loads(re.search(r'id="data">(.*?)</script>', Path(report.path).read_text())[1])["runs"]


def test_it_changes_nothing_in_the_run_and_imports_no_torch(run, tmp_path):
    before = contents(run)
    code = "import sys; from trainhooks.cli import main; main(['report', 'run']); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"Wrote {tmp_path / 'report.html'}: 1 run")
    assert contents(run) == before


def test_bad_input_is_named_and_nothing_is_written(run, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    (tmp_path / "folder.html").mkdir()
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    assert "no folder" in cli("report", run, "typo", status=2).err
    assert f"no run in {tmp_path / 'empty'}" in cli("report", run, "empty", status=2).err
    assert "is one checkpoint" in cli("report", run / "epoch_1", status=2).err
    for output in (run / "epoch_1.json", "folder.html"):
        assert "--output takes a file" in cli("report", run, "-o", output, status=2).err
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert "needs plotly, from the report extra. Run `pip install '.[report]'`" in cli("report", run, status=2).err
    assert contents(tmp_path) == before


def test_a_run_and_its_report_may_be_on_an_object_store():
    with bucket() as url:
        launch(f"{url}/run", epochs=1)
        report = tools.report(url, output=f"{url}/pages/report.html")
        assert report.runs == (f"{url}/run",)
        assert fsspec.filesystem("memory").size(report.path) == report.size


def test_damage_is_told_on_the_page(tmp_path, caplog):
    run = tmp_path / "run"
    launch(run, Interrupt(preempt=13))
    launch(run)
    (run / "journal" / "launch_0001_0000.jsonl").unlink()
    (run / "epoch_6.pth").unlink()
    (run / "epoch_5.json").write_text((run / "epoch_5.json").read_text().replace("50", "51"))
    page = Path(tools.report(run, output=tmp_path / "report.html").path).read_text()
    assert "history up to step 13 is missing" in page and "history up to step 13 is missing" in caplog.text
    assert page.count(">damaged<") == 2


def test_a_live_run_is_running(tmp_path):
    class Report(th.Hook):
        def after_epoch(self, context):
            tools.report(context.directory, output=tmp_path / "report.html")

    launch(tmp_path / "run", Report(), epochs=1)
    assert (tmp_path / "report.html").read_text().count('class="state running"') == 2


def test_odd_characters_in_a_name_are_spelt_out(tmp_path):
    run = tmp_path / "größe\u202e\udcff"
    launch(tmp_path / "run", epochs=1, loss="a\x00\ud800")
    (tmp_path / "run").rename(run)
    report = tools.report(run, output=tmp_path / "report.html")
    assert drawn(report)[0]["name"] == "größe\\u202e\\udcff"
    assert "<b>a\\x00\\ud800</b>" in Path(report.path).read_text("utf-8")


def test_saves_of_launches_behind_which_the_run_went_back_are_not_marked(tmp_path):
    run = tmp_path / "run"
    for step in (12, 14, 16):
        launch(run, Interrupt(preempt=step))
    tools.rollback(run, "epoch_1")
    launch(run, Interrupt(preempt=18))
    marks = drawn(tools.report(run, output=tmp_path / "report.html"))[0]["marks"]
    assert sorted(mark["x"] for mark in marks if mark["kind"] in ("save", "ranked")) == [10, 18]


@given(st.lists(st.floats(), min_size=1, max_size=40), st.integers(1, 12))
def test_thinning_keeps_the_extremes_and_counts_every_value_that_is_not_finite(pattern, repeats):
    values = pattern * repeats
    rows = [{"step": step, "epoch": 0, "loss": value} for step, value in enumerate(values)]
    curve = curves_of(rows, "step", 1)["loss"]
    finite, shown = list(filter(math.isfinite, values)), [y for y in curve.y if y is not None]
    assert sum(hole.count for hole in curve.holes) == len(values) - len(finite)
    assert len(curve.x) <= 3 * 40 + 2 and curve.x == sorted(set(curve.x))
    assert all(y is None or y == pytest.approx(values[x]) for x, y in zip(curve.x, curve.y, strict=True))
    if finite:
        assert (min(shown), max(shown)) == pytest.approx((min(finite), max(finite)))
    json.dumps([curve.y, curve.mean_y], allow_nan=False)
