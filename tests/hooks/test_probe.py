import json
from dataclasses import asdict
from types import SimpleNamespace

from torch.nn import Identity

import trainhooks as th
from trainhooks.hooks.probe import PLAN_VARIABLE, Plan


def test_a_components_timings_are_not_compared_and_the_rest_of_it_is(tmp_path, monkeypatch):
    def trace(name, **state):
        (folder := tmp_path / name).mkdir()
        monkeypatch.setenv(PLAN_VARIABLE, json.dumps(asdict(Plan(str(folder), str(folder)))))
        log = SimpleNamespace(state_dict=lambda: state, load_state_dict=state.update)
        with th.Run(folder / "run", model=Identity(), components={"log": log}) as run:
            run.step_end()
        return json.loads((folder / "0.jsonl").read_text().splitlines()[-1])["values"]["components.log"]

    first = trace("first", loss=1.0, timings=[0.3])

    assert trace("slower", loss=1.0, timings=[0.4]) == first
    assert trace("worse", loss=2.0, timings=[0.3]) != first
