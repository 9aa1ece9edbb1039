"""Fill the page's template. Jinja escapes all text, and page.js does so for what Plotly shows."""

from __future__ import annotations

import base64
import gzip
import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from trainhooks.tools.html_report.story import Story
from trainhooks.wording import plural, size_text

_COLOURS = ("#2563c9", "#e0701b", "#16936b", "#c93c7c", "#7a55c7", "#1a9cb7", "#8a6a3b", "#7d8f14")
_LONGEST_TEXT = 2000


def page_of(stories: Sequence[Story], warnings: Sequence[str]) -> str:
    folder = files("trainhooks.tools.html_report")
    template, style, script = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_shown
    )
    environment.filters.update(clock=_clock, duration=_duration, size=size_text, plural=plural, number="{:,}".format)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    metrics, colours, plotly = _metrics(stories), list(map(_colour, range(len(stories)))), get_plotlyjs().encode()
    keys = dict.fromkeys(key for story in stories for key in story.config)
    runs = [_drawn(story, colour, metrics) for story, colour in zip(stories, colours, strict=True)]
    return environment.from_string(template).render(
        stories=stories,
        colours=colours,
        metrics=metrics,
        differing=[key for key in keys if len({story.config.get(key) for story in stories}) > 1],
        kinds={mark.kind for story in stories for mark in story.marks},
        summary=_summary,
        warnings=warnings,
        now=time.time(),
        zone=datetime.now().astimezone().strftime("UTC%z"),
        data={"axis": stories[0].axis, "runs": runs},
        style=Markup(style),
        script=Markup(script),
        # Packed, it takes 2 MB and not 5.
        plotly=Markup(base64.b64encode(gzip.compress(plotly, 6, mtime=0)).decode()),
        # The browser runs these two scripts and no other.
        hashes=[base64.b64encode(hashlib.sha256(code).digest()).decode() for code in (plotly, script.encode())],
    )


def _metrics(stories: Sequence[Story]) -> list[str]:
    """The first that was reported, which is usually the loss, then those that rank checkpoints, then the rest."""
    names = list(dict.fromkeys(key for story in stories for key in story.curves))
    ranking = {story.status.best_metric for story in stories}
    return names[:1] + sorted(names[1:], key=lambda name: name not in ranking)


def _drawn(story: Story, colour: str, metrics: Sequence[str]) -> dict[str, Any]:
    """What page.js draws of a run. A metric goes by its number."""
    status, curves = story.status, story.curves
    return {
        "name": _shown(story.name),
        "colour": colour,
        "curves": {
            number: {**vars(curves[name]), "holes": list(map(asdict, curves[name].holes))}
            for number, name in enumerate(metrics)
            if name in curves
        },
        "ranking": metrics.index(status.best_metric) if status.best_metric in metrics else None,
        "score": f"{status.best_score}",
        "marks": [{**asdict(mark), "text": _shown(mark.text)} for mark in story.marks],
        "launches": [
            {
                "number": launch.first.launch,
                "times": [
                    _clock(moment, "%Y-%m-%d %H:%M:%S.%f")
                    for moment in (
                        launch.first.time,
                        launch.first.time + launch.last.resuming_seconds,
                        launch.last.time,
                    )
                ],
                "from": getattr(launch.first, story.axis),
                "to": getattr(launch.last, story.axis),
                "ending": launch.ending,
                "cause": _shown(launch.cause),
            }
            for launch in story.launches
        ],
    }


def _summary(story: Story) -> list[str]:
    endings = Counter(launch.ending for launch in story.launches)
    counts = {
        "preemption": endings["preempted"],
        "kill": endings["lost"],
        "error": endings["failed"],
        "rollback": sum(launch.first.rollback is not None for launch in story.launches),
    }
    return [plural(count, noun) for noun, count in counts.items() if count]


def _shown(value: Any) -> Any:
    """Control and direction-changing characters are spelt out, as are the bytes of a path that are not UTF-8."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = value if len(value) <= _LONGEST_TEXT else f"{value[:_LONGEST_TEXT]}…"
    return "".join(one if one.isprintable() or one == "\n" else one.encode("unicode_escape").decode() for one in text)


def _colour(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137 % 360}, 55%, 42%)"


def _clock(seconds: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    """In the zone as it is now, so that the time line does not jump where summer time ends."""
    try:
        return datetime.fromtimestamp(seconds, datetime.now().astimezone().tzinfo).strftime(form)
    except (OverflowError, OSError, ValueError):
        return ""


def _duration(seconds: float) -> str:
    for large, length, small, part in (("d", 86400, "h", 3600), ("h", 3600, "min", 60), ("min", 60, "s", 1)):
        if seconds >= length:
            return f"{seconds // length:.0f} {large} {seconds % length // part:.0f} {small}"
    return f"{max(seconds, 0):.{0 if seconds >= 10 else 1 if seconds >= 1 else 2}f} s"
