from pathlib import Path

import pytest

from tests.config import commands

train = commands.train


def tenfold(first, next_from):
    """Ten keys, each ten times as large as the one before. The largest comes last."""
    return [f"a0: {first}", *(f"a{n}: {next_from(n)}" for n in range(1, 10))]


ALIASES = tenfold("&a0 [0]", lambda n: f"&a{n} [{', '.join([f'*a{n - 1}'] * 10)}]")
LISTS = tenfold("[0]", lambda n: str([f"${{a{n - 1}}}"] * 10))
STRINGS = tenfold("''", lambda n: "${hydra:job.name}" + f"${{oc.select:a{n - 1},x}}" * 10)
FILES = {
    "brackets": (["a: " + "[" * 3000 + "]" * 3000], "mine.yaml, with its aliases expanded, is nested more than 32"),
    "stacked aliases": (["a0: &a0 []", *(f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 40))], "32 deep"),
    "alias of itself": (["a: &a [*a]"], "32 deep"),
    "aliases": (ALIASES, "mine.yaml, with its aliases expanded, has more than 100,000 keys and values"),
    "aliases in a string": (
        [f"a: ${{oc.create:'{{{', '.join(ALIASES)}}}'}}".replace("a: ", "a: |-\n  ", 1)],
        "100,000",
    ),
    "aliased text": ([f"a: &a {'x' * 10_000}", f"b: [{'*a, ' * 1001}]"], "10,000,000 characters"),
    "interpolated lists": (LISTS, "10,000 interpolations"),
    "interpolated strings": (STRINGS[::-1], "10,000 interpolations"),
    "interpolated text": ([f"a: {'x' * 20_000}", f"b: {'${a}' * 501}"], "10,000,000 characters"),
    "chain": (["a0: 1", *(f"a{n}: ${{a{n - 1}}}" for n in range(1, 40))], "32 deep"),
    "circle": (["a: {x: '${b}'}", "b: {y: '${a}'}"], "32 deep"),
    "nested interpolation": (["a: " + "${" * 500 + "seed" + "}" * 500], "32 deep"),
}


def config(lines):
    Path("mine.yaml").write_text("\n".join(["defaults: [trainhooks, _self_]", *lines]))
    return "--config-dir=.", "--config-name=mine"


def assert_refused(result, limit):
    status, output = result
    assert (status, limit in output, output.count("\n")) == (2, True, 1), output[-500:]


@pytest.mark.parametrize("name", FILES)
def test_a_file_beyond_a_limit_is_refused_in_one_line(train, name):
    lines, limit = FILES[name]
    assert_refused(train(*config(lines)), limit)


@pytest.mark.parametrize("flags", ["--multirun", "--cfg=job --resolve", "--info=defaults"])
def test_every_way_of_reading_a_file_has_the_limits(train, flags):
    assert_refused(train(*config(ALIASES), *flags.split()), "100,000")


@pytest.mark.parametrize(
    "override",
    ["+a=" + "[" * 40 + "]" * 40, "+a=" + "[" * 3000 + "]" * 3000, "+" + "a." * 40 + "a=1", "+" + "a." * 3000 + "a=1"],
    ids=["list", "long list", "key", "long key"],
)
def test_an_override_that_is_too_deep_is_refused_in_one_line(train, override):
    assert_refused(train(override), "32 deep")


def test_a_file_that_includes_itself_is_refused_in_one_line(train):
    Path("mine.yaml").write_text("defaults: [mine, _self_]")
    assert_refused(train("--config-dir=.", "--config-name=mine", base=[]), "32 deep")


def test_a_config_at_the_limit_trains_and_files_that_it_does_not_use_do_not_count(train):
    Path("unrelated.yaml").write_text("\n".join(ALIASES))
    lines = ["deep: " + "{a: " * 31 + "'${a3}'" + "}" * 31, "a3: 1", *ALIASES[:3]]
    assert train(*config(lines))[0] == 0
    assert_refused(train(*config(["deep: " + "{a: " * 32 + "1" + "}" * 32])), "32 deep")
