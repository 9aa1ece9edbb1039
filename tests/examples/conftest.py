import pytest

from tests.training import audit_findings


@pytest.fixture(autouse=True)
def _the_audit_is_silent(caplog):
    """For the examples that run in this process."""
    yield
    assert audit_findings("\n".join(record.getMessage() for record in caplog.get_records("call"))) == []
