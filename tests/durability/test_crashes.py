"""A kill or a power cut after any storage operation loses nothing that was reported as saved."""

import re
from pathlib import Path

import pytest

import trainhooks
from tests.durability.crashes import BrokenPromise, Campaign
from tests.durability.stamped import PROCESSORS


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    # The soak command resumes every folder. Here the processors that share the default one's protocol get a sample.
    return Campaign(tmp_path_factory.mktemp("crashes"), {"safetensors": 6, "sharded": 12})


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_crash_while_saving_saving_again_linking_or_pruning(campaign, processor, background):
    events = campaign.saving(processor, background)
    assert events[-1].reported == 3
    campaign.crash(events, processor)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_crash_while_setting_aside_deletes_no_damaged_file(campaign, processor):
    events = campaign.setting_aside(processor)
    assert any("damaged" in entries for entries in events[-1].folders.values())
    campaign.crash(events, processor)


def test_crash_while_recovering_from_a_crash(campaign):
    campaign.crash_in_recovery(campaign.saving("plain", False), "plain", every=9)
    campaign.crash_in_recovery(campaign.setting_aside("plain"), "plain", every=9)
    assert campaign.counts["recoveries crashed"] > 10


@pytest.mark.parametrize(("processor", "background"), [("plain", True), ("safetensors", False), ("sharded", True)])
def test_crash_after_any_request_to_an_object_store(campaign, processor, background):
    assert campaign.crash_on_object_store(processor, background) > 30


def sync_sites():
    package = Path(trainhooks.__file__).parent
    for path in [*sorted(package.glob("folder/*.py")), *package.glob("saving/*.py"), package / "storage/local.py"]:
        function = None
        for number, line in enumerate(path.read_text().splitlines(), 1):
            function = found[1] if (found := re.match(r"\s*def (\w+)", line)) else function
            # test_going_back.py crashes the journal's and a rollback's writes.
            # `place` syncs the subfolders of an output, which these jobs have none of.
            is_elsewhere = function in ("sync", "write_from", "withdraw", "place") or path.name == "rollback.py"
            if re.search(r"\.f?sync\(", line) and not is_elsewhere:
                yield pytest.param(f"{path.name}:{number}", function, id=f"{path.stem}.{function}")


@pytest.mark.parametrize(("site", "function"), list(sync_sites()))
def test_no_sync_can_be_left_out(campaign, site, function):
    """Each costs time on every save, so each has to earn its place."""
    with pytest.raises(BrokenPromise):
        if function in ("copy_aside", "make_folder"):
            campaign.crash(campaign.setting_aside("plain"), "plain", without=site)
        elif function == "recover":
            campaign.crash_in_recovery(campaign.saving("plain", False), "plain", without=site)
        elif function == "fill":
            # A link syncs the output folder too, so only weights that are written there show both of these.
            campaign.crash(campaign.saving("sharded", False, ("new",)), "sharded", without=site)
        else:
            campaign.crash(campaign.saving("plain", False), "plain", without=site)
