"""The checks of tests/test_public_api.py and tests/test_docs.py, for the integrations that need a stack."""

import os

import pytest

from tests import test_docs, test_public_api
from tests.stacks.names import STACKS
from tests.stacks.zero import installation


@pytest.mark.parametrize("name", [name for name in test_public_api.INTEGRATIONS if name in STACKS])
def test_public_names_and_signatures_are_as_pinned(name):
    module = f"trainhooks.integrations.{name}"
    pinned = [line for line in test_public_api.PINNED.read_text().splitlines() if line.startswith(f"{module}.")]
    assert list(test_public_api.surface([module])) == pinned


@pytest.mark.parametrize("page", [page for page in test_docs.PAGES if page.stem in STACKS], ids=lambda page: page.name)
def test_code_on_the_page_runs(tmp_path, monkeypatch, page):
    if page.stem == "deepspeed":
        monkeypatch.setenv("PYTHONPATH", str(installation.FOLDER), prepend=os.pathsep)
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    test_docs.test_code_on_the_page_runs(tmp_path, page)
