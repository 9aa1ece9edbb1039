"""Recognise secrets in a config: by an entry's name, by its neighbour, or within a text. Doubt counts as secret."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainhooks.state.secret_addresses import MASK, without_credentials

_ANYWHERE = re.compile(r"pass(word|wd|phrase)s?$|secrets?$|^credentials?$|^(api|access|account|private)keys?$|^pwd$")
_PHRASE = re.compile(
    r"\b(api|access|account|auth|bearer|github|hf|hub|license|private|refresh|sas|session|signing|wandb) "
    r"(key|token)s?\b|\b(github|gh|gitlab) pat\b|\bconn(ection)? ?str(ing)?\b"
    r"|\b(web ?hook|sas|(pre)?signed) ur[il]s?\b"
)
_ENDING = re.compile("[a-z]*token|tokens|keys?|auth|authorization|bearer|cookie|dsn|jwt|pass|pat|webhook")
# These say which secret is meant, or in what form.
_QUALIFIER = re.compile("b|base|backup|dev|local|old|prod|production|raw|staging|str|string|test|val|value")
# Before "token" or "key", these words mean a vocabulary entry or a dictionary key.
_HARMLESS = re.compile(
    "action|additional|answer|audio|batch|bos|cache|caption|chunk|ckpt|class|cls|column|cond|context|data|dict|end|eos"
    "|feature|group|image|initializer|input|instance|label|loss|mask|max|metric|min|missing|model|monitor|new|num|obs"
    "|observation|output|pad|per|placeholder|prng|prompt|question|recursive|response|reward|rng|sep|sort|special|stage"
    "|start|state|stop|target|text|unexpected|unk|video"
)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_WELL_KNOWN = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{16,}|(?:sk-|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AIza)[\w-]{16,}"
    r"|A[KS]IA[A-Z0-9]{16}|eyJ(?:(?![_-]eyJ)[\w-])+\.[\w-]+\.[\w-]*|Bearer +[\w.~+/=-]{8,}"
    r"|bot\d{5,}:[\w-]{16,})|-----BEGIN [A-Z ]*PRIVATE KEY(?s:.*)"
)
_NAME = re.compile(r"""(?<![\w.-])(?:([\w.-]+)["']? *[=:] *|(--?[A-Za-z][\w.-]*) +(?!-))""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|(?:(?:Basic|Bearer|Token) +)?[^\s;]+""", re.I)
# As in curl -u user:password. A pair of numbers is docker's user and group.
_LOGIN_FLAG = re.compile(r"-[auU]|--(?:proxy-)?user|--auth")
_LOGIN = re.compile(r"(?!\d+:\d+$)[^\s:]*:(?!//).+", re.S)
_FLAGGED_LOGIN = re.compile(rf"""(?<!\S)((?:{_LOGIN_FLAG.pattern})(?:=| +)|-u)("[^"]*"|'[^']*'|[^\s-]\S*)""")


def is_secret(name: str, value: object) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if not words or value is None or isinstance(value, bool):
        return False
    phrase = " ".join(words)
    while len(words) > 1 and _QUALIFIER.fullmatch(words[-1]):
        words.pop()
    if any(map(_ANYWHERE.search, words)) or words[-2:] == ["key", "id"] or words[-1] == "pw":
        return True
    # A count, such as num_tokens, is no secret.
    if isinstance(value, (int, float)):
        return False
    if _PHRASE.search(phrase):
        return True
    is_entry = len(words) > 1 and words[-1].startswith(("key", "token")) and _HARMLESS.fullmatch(words[-2])
    return not is_entry and bool(_ENDING.fullmatch(words[-1]))


def secret_items(container: Mapping[Any, Any] | Sequence[Any]) -> set[Any]:
    """The keys or positions whose values are secret, by their own name or by the one that stands beside them."""
    if isinstance(container, Mapping):
        labels = [item for key, item in container.items() if str(key).lower() in ("name", "key")]
        names = [label for label in labels if isinstance(label, str)]
        return {
            key
            for key, item in container.items()
            if any(is_secret(name, item) for name in (names if str(key).lower() == "value" else [str(key)]))
        }
    # ["key", "value"] names the layers of an attention block.
    is_pair = len(container) == 2 and isinstance(container[0], str) and container[0].lower() not in ("key", "keys")
    return {
        index
        for index, (name, item) in enumerate(itertools.pairwise(container), 1)
        if isinstance(name, str)
        and (_FLAG.fullmatch(name) or (is_pair and re.fullmatch(r"[\w-]+", name)))
        and not (isinstance(item, str) and item.startswith("--"))
        and (is_secret(name, _typed(item)) or (_LOGIN_FLAG.fullmatch(name) and _LOGIN.fullmatch(str(item))))
    }


def without_secrets(text: str) -> str:
    """Take the credentials out of addresses and commands, and mask well-known tokens and the values of secret names."""
    text = _WELL_KNOWN.sub(MASK, without_credentials(text))
    text = _FLAGGED_LOGIN.sub(lambda flag: flag[1] + MASK if _LOGIN.fullmatch(flag[2]) else flag[0], text)
    kept, position = [], 0
    for name in _NAME.finditer(text):
        # The cheap test of the name goes first, since a value may be as long as the text.
        if name.start() < position or not is_secret(label := name[1] or name[2], ""):
            continue
        if (value := _VALUE.match(text, name.end())) and is_secret(label, _typed(value[0])):
            kept += [text[position : value.start()], MASK]
            position = value.end()
    return "".join([*kept, text[position:]])


def _typed(value: object) -> object:
    """What a word on a command line stands for, as far as that shows it to be no secret."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false", "none", "null"):
        return None
    return int(value) if re.fullmatch(r"[0-9]{1,6}", value) else value
