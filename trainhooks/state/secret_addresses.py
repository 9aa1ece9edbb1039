"""Take the credentials out of URLs and database addresses. The time taken is linear in the length of the text."""

import re

MASK = "***"

_USER = re.compile(r"(?<=://)(?:[^/:]*:.*|[^/@]+)@")
_PARAMETER = re.compile(r"(?<=[?&])([\w-]+)=([^&]*)")
_SECRET_PARAMETER = re.compile("token|key|secret|password|sig|credential", re.I)
# With a short value, as in code=en, these names mean something else.
_DOUBTFUL_PARAMETER = re.compile(r"(?<![a-z])(h?mac|code|ticket|session|verify|hdn[a-z]*)(?![a-z])", re.I)
_HTTP = re.compile(r"(https?://([^/?#]*))([^?#\"']*)", re.I)
# Whoever knows a path on such a host may post to it.
_HOOK_HOST = re.compile(r"(^|\.)((web)?hooks?|ntfy|hc-ping)\.", re.I)
_BEFORE_SECRET = re.compile(r"(incoming)?(web)?hooks?|(api_?)?key|token|secret", re.I)
_IDENTIFIER = re.compile(r"(?=.*\d)[\w@-]{16,}")
_CONTENT_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}|Qm[A-Za-z0-9]{44}")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{20,}")
_WORD = re.compile(r"[A-Z]?(?=[a-z]{0,2}[aeiouy])[a-z]{3,}")
# What follows the @ tells user:password@host from image:tag@digest and model:variant@revision.
_SOCKET = re.compile(r"(tcp[46]?|unix)\(|/\w|([\w.-]+|\[[\da-f:]+\]):\d{2,5}\b")
_HOST = re.compile(r"(localhost|\d+(\.\d+){3}|[\w.-]+\.[a-z]{2,})(?![\w.-])|(?!refs/)[\w-]+/")


def without_credentials(text: str) -> str:
    return re.sub(r"\S+", lambda word: _clean(word[0]), text)


def _clean(word: str) -> str:
    login, at, host = word.rpartition("@")
    if at:
        word = (_USER.sub("", login + at) if "://" in login else _masked_login(login, host) + at) + host
    return _HTTP.sub(_masked_path, _without_secret_parameters(word))


def _masked_login(login: str, host: str) -> str:
    """For an address without a scheme. Oracle writes user/password, and the others user:password."""
    user, colon, password = login.partition(":")
    if _SOCKET.match(host):
        user, separator, password = (user, colon, password) if colon else login.partition("/")
        return user + separator + MASK if password else login
    is_login = password and "/" not in password and user != "mailto" and _HOST.match(host)
    return user + colon + MASK if is_login or _looks_random(password) else login


def _without_secret_parameters(word: str) -> str:
    def kept(parameter: re.Match[str]) -> str:
        name, value = parameter.groups()
        # A value may be a URL with a query of its own.
        secret_names = map(_SECRET_PARAMETER.search, (name, *re.findall(r"\?([\w-]+)=", value)))
        is_secret = any(secret_names) or (len(value) >= 16 and _DOUBTFUL_PARAMETER.search(name))
        return "" if is_secret or ("://" in word[:32] and _looks_random(value)) else parameter[0]

    return _PARAMETER.sub(kept, word)


def _masked_path(url: re.Match[str]) -> str:
    start, host, path = url.groups()
    if _HOOK_HOST.search(host) and path.strip("/"):
        return f"{start}/{MASK}"
    parts, announced = path.split("/"), False
    for index, part in enumerate(parts):
        if _looks_random(part) or (announced and _IDENTIFIER.fullmatch(part) and not _CONTENT_HASH.fullmatch(part)):
            parts[index] = MASK
        announced = announced or bool(_BEFORE_SECRET.fullmatch(part))
    return start + "/".join(parts)


def _looks_random(text: str) -> bool:
    """Whether it holds a long run of both cases that is not made of words. A hash or a UUID has one case only."""
    return any(
        run.lower() != run != run.upper()
        and not _CONTENT_HASH.fullmatch(run)
        and sum(map(len, _WORD.findall(run))) < len(run) / 2
        for run in _LONG_RUN.findall(text)
    )
