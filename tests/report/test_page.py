"""What a reader sees, in Chromium."""

import math
import shutil
from pathlib import Path

import pytest

import trainhooks as th
from tests.cli.commands import cli
from tests.report.browser import Page, chromium
from tests.report.runs import Interrupt, as_if_killed, launch, noisy_rows, write_journal
from trainhooks import tools

FORMAT_1 = Path(__file__).parents[1] / "data" / "format_1"
# Each is markup to HTML, to Plotly or to Jinja. None is long enough for a tooltip to wrap it.
ODD = ["</script><img src=x onerror=alert(1)>", "<a href='x'>&amp;</a><br>%{x}$a$", '<!--<script>{{7*7}}"<extra>']


@pytest.fixture(scope="module")
def browser():
    with chromium() as found:
        yield found


@pytest.fixture
def show(browser, tmp_path):
    pages = []

    def show(*folders):
        cli("report", *folders, "-o", tmp_path / "report.html")
        pages.append(Page(browser, tmp_path / "report.html"))
        return pages[-1]

    yield show
    pages[-1].assert_quiet()


def test_a_run_that_was_preempted_killed_and_rolled_back(show, tmp_path):
    run = tmp_path / "run"
    launch(run, Interrupt(preempt=13, text="SIGTERM"), config={"optim": {"lr": 0.1}})
    launch(run, Interrupt(fail=28), config={"optim": {"lr": 0.1}})
    as_if_killed(run)
    launch(run, Interrupt(preempt=35), config={"optim": {"lr": 0.1}})
    tools.rollback(run, "epoch_3")
    launch(run, Interrupt(fail=45, text="out of memory"), config={"optim": {"lr": 0.05}, "new": True})
    launch(run, config={"optim": {"lr": 0.05}, "new": True})
    page = show(run)

    assert page.texts("h1") == ["run finished"]
    assert "52 preemptions, 1 kill, 1 error, 1 rollback" in page.texts(".tiles dd")
    assert page.traces("loss", "values") == [[(step, pytest.approx(1 / step)) for step in range(1, 61)]]
    # iter_35 lies on the way that the rollback left.
    assert page.marks("loss", "save") == [13, 50, 60]
    assert page.marks("loss", "ranked") == [10, 20, 30, 40]
    assert page.traces("val/loss", "score") == [[(40, 1)]]
    marks = {kind: page.marks("loss", kind) for kind in ("best", "preempted", "lost", "failed", "rollback")}
    assert marks == {"best": [40], "preempted": [13, 35], "lost": [27], "failed": [44], "rollback": [30]}
    assert any("rolled back to here from step 35" in text for text in page.tooltips(page.chart("loss")))

    assert page.column(".launches", "Steps") == ["0 to 13", "13 to 27", "20 to 35", "30 to 44", "40 to 60"]
    assert page.column(".launches", "Undone") == ["", "7", "5", "4", ""]
    endings = ["preempted SIGTERM", "died without a word", "preempted the test", "failed CrashError: out of memory"]
    assert page.column(".launches", "Ended") == [*endings, "finished"]
    assert page.texts(".timeline .textpoint") == ["1", "2", "3", "4", "5"]
    assert page.texts(".time b") == [f"{share:.1%}" for share in tools.status(run).time_shares.values()]
    assert page.column(".checkpoints", "Name") == ["epoch_6 a resume starts here", "epoch_5", "epoch_4 ★"]
    assert page.texts(".changes td") == ["4", "30", "optim.lr", "0.1", "0.05", "4", "30", "new", "not set", "true"]


def test_a_stop_for_a_rollback_is_no_preemption(show, tmp_path):
    run = tmp_path / "run"
    launch(run, th.RollbackHook("loss"), bad_batch=(2, 4))
    page = show(run)
    assert page.texts("h1") == ["run stopped to roll back"]
    assert any(text.startswith("The next start will roll back") for text in page.texts(".notice"))
    assert page.marks("loss", "holes") == [25]

    launch(run, th.RollbackHook("loss"), bad_batch=(2, 4))
    page = show(run)
    assert [page.marks("loss", kind) for kind in ("rollback", "preempted", "holes")] == [[20], [], []]


def test_a_sweep_and_another_run_side_by_side(show, tmp_path):
    for number in range(3):
        launch(tmp_path / "sweep" / str(number), epochs=2, config={"lr": number, "seed": 0}, offset=number)
    launch(tmp_path / "other", epochs=1, config={"seed": 0}, loss="own")
    page = show(tmp_path / "sweep", tmp_path / "other", tmp_path / "sweep" / "1")

    assert page.texts(".runs a") == ["sweep/0", "sweep/1", "sweep/2", "other"]
    assert page.column(".runs", "lr") == ["0", "1", "2", "not set"]
    assert "seed" not in page.texts(".runs th")
    assert page.column(".runs", "Best") == ["3 val/loss", "4 val/loss", "5 val/loss", "4 val/loss"]
    assert [trace[0] for trace in page.traces("loss", "values")] == [(1, 1), (1, 2), (1, 3)]

    page.click("[data-only='1']")
    page.wait_for(f"{page.chart('loss')}.data.filter((trace) => trace.name === 'values').length === 1")
    assert page.traces("loss", "values")[0][0] == (1, 2)
    page.click("figure input")
    page.wait_for(f"{page.chart('loss')}.layout.yaxis.type === 'log'")
    page.click(".runs a[href='#run-3']")
    page.wait_for("document.querySelector('#run-3 .textpoint')")


def test_folders_of_the_first_release_show_what_their_manifests_know(show, tmp_path):
    page = show(shutil.copytree(FORMAT_1, tmp_path / "old"))
    assert page.texts(".runs a") == ["default", "safetensors", "sharded"]

    page, saved = show(tmp_path / "old" / "default"), th.list_checkpoints(tmp_path / "old" / "default")
    assert any("no journal" in text for text in page.texts(".notice"))
    assert [name.split()[0] for name in page.column(".checkpoints", "Name")] == ["iter_7", "epoch_1"]
    metric, value = next(iter(saved[0].metrics.items()))
    assert page.traces(metric, "values")[0][0] == (saved[0].progress.step, pytest.approx(value))
    assert sorted(page.marks(metric, "save") + page.marks(metric, "ranked")) == [item.progress.step for item in saved]


def test_a_million_steps_stay_small_and_hide_no_spike_and_no_nan(show, tmp_path):
    odd = {123_457: 90.0, 500_001: -40.0, 777_777: math.nan, 777_779: 70.0, 900_001: math.inf}
    write_journal(tmp_path / "run", noisy_rows(1_000_000, odd))
    page = show(tmp_path / "run")

    assert (tmp_path / "report.html").stat().st_size < 2_200_000
    (points,) = page.traces("loss", "values")
    assert {(123_457, 90), (500_001, -40), (777_779, 70)} < set(points)
    assert (points[0][0], points[-1][0]) == (1, 1_000_000)
    low, high = page.ask(f"{page.chart('loss')}.layout.yaxis.range")
    assert low < -40 and high > 90
    assert page.marks("loss", "holes") == [777_777, 900_001]
    assert {"NaN at step 777,777", "Inf at step 900,001"} < set(page.tooltips(page.chart("loss")))
    assert page.texts(".holes") == ["✕ 2 values NaN or Inf, first at step 777,777."]


def test_a_chart_far_down_is_drawn_when_it_is_reached(show, tmp_path):
    write_journal(tmp_path / "run", [{"step": 0, "epoch": 1, **{f"m{number}": 1.0 for number in range(60)}}])
    page = show(tmp_path / "run")
    assert page.ask(f"{page.chart('m59')}.data") is None
    page.ask(f"{page.chart('m59')}.scrollIntoView()")
    page.wait_for(f"{page.chart('m59')}.querySelector('.point')")
    assert page.texts("figure .xtitle")[0] == "epoch"
    assert page.traces("m59", "values") == [[(1, 1)]]


def test_users_text_stays_text(show, tmp_path):
    names = [text.replace("/", "") for text in ODD]
    for name, text in zip(names, ODD, strict=True):
        arguments = {"loss": text, "score": "val/loss", "epochs": 2}
        launch(tmp_path / "runs" / name, Interrupt(preempt=3, text=text), config={text: 0}, **arguments)
        launch(tmp_path / "runs" / name, Interrupt(fail=13, text=text), config={text: text}, **arguments)
    page = show(tmp_path / "runs")

    assert sorted(page.texts(".runs a")) == sorted(names)
    assert page.ask("document.querySelectorAll('img, svg a, extra').length") == 0
    assert page.ask("document.scripts.length") == 4
    for name, text in zip(names, ODD, strict=True):
        assert text in page.texts(".runs th") and text in page.texts(".changes td") and text in page.texts(".cause")
        tips = page.tooltips(page.chart(text))
        assert all(tip.startswith(name) for tip in tips)
        assert any(f"preempted by {text}" in tip for tip in tips)
        assert any(f"CrashError: {text}" in tip for tip in tips)
    page.ask("document.querySelector('.timeline').scrollIntoView()")
    page.wait_for("document.querySelector('.timeline .textpoint')")
    assert page.tooltips("document.querySelector('.timeline')")[0].endswith(ODD[2])

    assert show(tmp_path / "runs" / names[0]).browser.title == f"{names[0]} · trainhooks"
