import pytest
from omegaconf import OmegaConf

from trainhooks.compat.omegaconf_nodes import as_typed, draws_on_secret


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        *(("${hub.token}", True), ("${..hub.token}", True), ("${alias.token}", True), ("${users[0]}", True)),
        *(("${hub.name}", False), ("${.value}", False), ("${nowhere.token}", False), ("plain", False)),
    ],
)
def test_an_interpolation_is_followed_to_its_sources_without_being_resolved(text, secret):
    hub = {"token": "a", "name": "b"}
    config = OmegaConf.create({"hub": hub, "alias": "${hub}", "users": ["${oc.env:UNSET}"], "inner": {"value": text}})
    assert draws_on_secret(config.inner, "value", lambda name, value: (name, value) == ("token", "a")) == secret
    assert as_typed(config.inner, "value") == text
