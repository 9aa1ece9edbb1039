"""Select names with glob patterns, and say what was probably meant when one selects nothing."""

import difflib
import fnmatch
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from trainhooks.errors import UsageError
from trainhooks.tensors.names import metadata_of, set_metadata

Patterns = str | Iterable[str] | None


def as_patterns(patterns: Patterns, *, argument: str) -> tuple[str, ...]:
    """Patterns as a tuple, from None, one string, or any list of them (Hydra's too)."""
    if patterns is None:
        return ()
    if isinstance(patterns, str):
        return (patterns,)
    if isinstance(patterns, Iterable) and not isinstance(patterns, Mapping):
        listed = tuple(patterns)
        if all(isinstance(pattern, str) for pattern in listed):
            return listed
    raise UsageError(f"{argument} takes a glob pattern or a list of them, such as ['backbone.*'], not {patterns!r}.")


def require_state_dict(state_dict: object) -> None:
    """Refuse anything but a mapping from names."""
    if not isinstance(state_dict, Mapping):
        raise UsageError(
            f"state_dict must map names to tensors, but is a {type(state_dict).__name__}. "
            "Pass model.state_dict() or load_weights(path), and pass a model by keyword, as model=."
        )
    for name in state_dict:
        if not isinstance(name, str):
            raise UsageError(f"state_dict has the key {name!r}, which is not a name. Pass a model's state dict.")


def matches(pattern: str, names: Collection[str]) -> list[str]:
    """The names that one pattern selects. A name always selects itself, even one with brackets."""
    if not any(letter in pattern for letter in "*?["):
        return [pattern] if pattern in names else []
    fits = re.compile(fnmatch.translate(pattern)).match
    return [name for name in names if fits(name) or name == pattern]


def matching_names(patterns: Patterns, names: Iterable[str], *, argument: str) -> list[str]:
    """The names that any pattern selects, in the order given. Each pattern must select something."""
    ordered = dict.fromkeys(names)
    selected: set[str] = set()
    for pattern in as_patterns(patterns, argument=argument):
        found = matches(pattern, ordered)
        if not found:
            raise UsageError(f"{argument} pattern {pattern!r} matches no key. {closest(pattern, ordered)}")
        selected.update(found)
    return [name for name in ordered if name in selected]


def closest(pattern: str, names: Collection[str]) -> str:
    """A sentence that offers the working patterns nearest to one that failed."""
    if not names:
        return "There are no keys at all."
    counts = Counter(name[: index + 1] + "*" for name in names for index, letter in enumerate(name) if letter == ".")
    counts.update(iter(names))
    unwrapped = re.sub(r"(?<![^.])(module|_orig_mod)\.", "", pattern)
    for repair in (f"{pattern.rstrip('.')}.*", unwrapped, f"*.{pattern}", f"*.{pattern}.*"):
        if found := matches(repair, names):
            return f"Closest: {repair!r} ({count_keys(len(found))})."
    near = difflib.get_close_matches(pattern, counts, n=3, cutoff=0.4) or [name for name, _ in counts.most_common(3)]
    scores = [difflib.SequenceMatcher(None, name, pattern).ratio() for name in near]
    best = [name for name, score in zip(near, scores, strict=True) if score >= max(scores) - 0.08]
    return "Closest: " + ", ".join(f"{name!r} ({count_keys(counts[name])})" for name in best) + "."


def count_keys(count: int) -> str:
    """'1 key' or '12 keys'."""
    return f"{count} key{'' if count == 1 else 's'}"


def subset(state_dict: Mapping[str, Any], names: Iterable[str]) -> OrderedDict[str, Any]:
    """A new state dict of these names, with the same tensors and the same `_metadata`."""
    return set_metadata(OrderedDict((name, state_dict[name]) for name in names), metadata_of(state_dict))


def select(patterns: Patterns, state_dict: Mapping[str, Any], *, keep: bool, argument: str) -> OrderedDict[str, Any]:
    """The entries that match, or with `keep=False` those that do not."""
    require_state_dict(state_dict)
    found = set(matching_names(patterns, state_dict, argument=argument))
    return subset(state_dict, (name for name in state_dict if (name in found) == keep))


def unix_pattern_to_parameter_names(constraints: Patterns, all_parameter_names: Iterable[str]) -> set[str]:
    """The names that any of the glob patterns selects. A pattern that selects nothing is an error."""
    return set(matching_names(constraints, all_parameter_names, argument="constraints"))


def filter_params_matching_unix_pattern(patterns: Patterns, state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """A new state dict of the entries that match. A pattern that matches nothing is an error."""
    return select(patterns, state_dict, keep=True, argument="The include")


def exclude_params_matching_unix_pattern(patterns: Patterns, state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """A new state dict without the entries that match. A pattern that matches nothing is an error."""
    return select(patterns, state_dict, keep=False, argument="The exclude")
