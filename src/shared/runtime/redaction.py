"""Telling secrets from other text, and keeping them out of all that is stored or shown.

A secret is known by its name (`api_key`), by its place in a URL, or by its form (`sk-...`). `redacted` takes them out
of settings. `hide` takes them out of any text, together with those of this process's variables and configs.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "<hidden-secret>"
MIN_LENGTH = 6  # a shorter one is hidden where it is set, but would be found all over other text

_CERTAIN_NAME = re.compile(
    r"(?:^|_)(?:secret|pass(?:word|wd|phrase)|credentials?|auth(?:orization)?|cookie|bearer"
    r"|(?:api|access|auth|secret|private|subscription|license|refresh|session|bearer|hf|hub)_?(?:key|token))s?(?:_\d+)?$"
)
_POSSIBLE_NAME = re.compile(r"(?:^|_)(?:key|token|pass(?:word)?|pw|pat|jwt|sig|signature|secret)s?(?:_|$)")
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:(?:answer|label|solution|target|column|field|sort|prompt|input|output|text)_key"
    r"|(?:stop|eos|bos|pad|unk|sep|mask|start|end)_token)s?$|_(?:variable|env|name|file|path|column)$"
)
_TABLE_OF_SECRETS = re.compile(r"credentials?|secrets?|api_?keys?|passwords?", re.IGNORECASE)
_PLACEHOLDERS = ("empty", "none", "dummy")  # as a client of vLLM has for its key
_WORDS = re.compile(r"[A-Z]?[a-z]{1,12}(?:[_.][a-z]{1,12})*(?:_\d\d?)?")
_ONE_PIECE = re.compile(r"[\w.~+/%=!@*^:-]{8,}")
_RANDOM = re.compile(r"(?<![^\W_])(?![0-9a-f]{40}\b)(?=[^\W_]*\d)(?=[^\W_]*[A-Za-z])[^\W_]{16,}")  # but no commit
_VARIABLE = re.compile(r"\$\{?[A-Z_]+\}?")

_KNOWN_FORM = re.compile(
    r"(?<![\w-])(?:(?:sk|xox[abp]|glpat)-|(?:hf|gh[opsu]|gsk|github_pat|wandb_v1)_|AIza|AKIA)(?=[\w-]*[A-Z\d])[\w-]{16,}"
    r"|(?<=Bearer )(?=[\w.~+/=-]*\d)[\w.~+/=-]{8,}"
)
_URL = re.compile(
    r"""://(?:(?P<user>[^\s/:@]*:(?!\d+(?:[/\s"',]|$))[^\s"]{0,256}|[^\s/@"']*)@)?"""
    r"""(?P<host>[^\s/?#"'<>]*)(?P<rest>[^\s"'<>]*)"""
)
_URL_PART = re.compile(r"(?<=/)(?P<segment>[^/?#]+)|(?<=[?&#])(?:(?P<name>[^=&#]*)=)?(?P<value>[^&#]+)")
_ASSIGNMENT = re.compile(  # in a command, a header, a connection string or JSON
    r"""(?<![\w-])(?P<name>[\w-]+)(?P<sign>["']? ?[=:] ?| )["']?(?=(?P<value>[\w.~+/%=!@*^-]++)(?![(\[]))"""
)

_of_configs: set[str] = set()
_known: list[str] = []  # with those of the variables


def redacted(settings: Any) -> Any:
    """A copy of these tables, lists and values, with HIDDEN in place of each secret."""
    keys = [secret for secret in _known if _looks_like_a_key(secret)]
    return _map_texts(settings, lambda text, secrets: _without(text, [*secrets, *keys]))


def hide(text: str) -> str:
    """For messages, logs and all else that people read."""
    text = _URL.sub(lambda url: _without(url[0], _by_form(url[0])), text)
    return _without(_KNOWN_FORM.sub(HIDDEN, text), _known)


def remember(settings: Any) -> None:
    """From now on `hide` knows the secrets in these settings, and those in the process's variables."""
    _of_configs.update(secrets_in(settings))
    found = _of_configs | set(secrets_in(dict(os.environ)))
    found |= {re.split("[: ]", secret, maxsplit=1)[-1] for secret in found}  # of "user:password" and "Bearer token"
    found |= set(map(unquote, found))
    _known[:] = [secret for secret in found if len(secret) >= MIN_LENGTH]


def secrets_in(settings: Any) -> list[str]:
    found: list[str] = []
    _map_texts(settings, lambda text, secrets: found.extend(secrets))
    return found


def has_key(settings: Any) -> bool:
    """Whether these hold a secret that is no mere word, and so can hardly be anything else."""
    return any(map(_looks_like_a_key, secrets_in(settings))) or has_known_key(str(settings))


def has_known_key(text: str) -> bool:
    """Whether it has the form of a well-known service's key, or a key of this process's variables and configs."""
    return bool(_KNOWN_FORM.search(text)) or any(secret in text and _looks_like_a_key(secret) for secret in _known)


def _map_texts(value: Any, change: Callable[[str, list[str]], Any], name: str = "") -> Any:
    """`change` gets each text with the secrets in it."""
    if isinstance(value, Mapping):
        is_all_secret = _TABLE_OF_SECRETS.fullmatch(name)
        return {key: _map_texts(each, change, name if is_all_secret else str(key)) for key, each in value.items()}
    if isinstance(value, list | tuple):  # in a command line, a flag names the word after it
        names = [name, *(each if isinstance(each, str) and re.fullmatch(r"--[\w-]+", each) else name for each in value)]
        return [_map_texts(each, change, its_name) for each, its_name in zip(value, names, strict=False)]
    if isinstance(value, int) and len(str(value)) >= MIN_LENGTH and _CERTAIN_NAME.search(name.lower()):
        value = str(value)
    if not isinstance(value, str):
        return value
    whole = [value] if _is_secret(name, value) else []
    if name == "api_key_variable" and os.environ.get(value):  # whatever that variable is called
        whole.append(os.environ[value])
    return change(value, [*whole, *_by_form(value), *_assigned(value)])


def _is_secret(name: str, value: str) -> bool:
    is_reference = value.startswith("--") or _VARIABLE.fullmatch(value.rpartition(" ")[2])
    if not value or HIDDEN in value or is_reference or value.lower() in _PLACEHOLDERS:
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    is_key = _ONE_PIECE.fullmatch(value) if name == "token" else _looks_like_a_key(value)
    is_named = _CERTAIN_NAME.search(name) or (
        _POSSIBLE_NAME.search(name) and not _HARMLESS_NAME.search(name) and is_key
    )
    return bool(is_named) and not (value.startswith("/") and os.path.exists(value))  # noqa: PTH110


def _looks_like_a_key(text: str) -> bool:
    """Unlike a column's name, a special token or a sentence."""
    return bool(_ONE_PIECE.fullmatch(text)) and not _WORDS.fullmatch(text)


def _by_form(text: str) -> Iterator[str]:
    yield from _KNOWN_FORM.findall(text)
    for url in _URL.finditer(text):
        if (user := url["user"]) and not _WORDS.fullmatch(user) and HIDDEN not in user:
            yield user
        for part in _URL_PART.finditer(url["rest"]):
            value, name = part["segment"] or part["value"], part["name"] or ""
            if _RANDOM.search(value) or _is_secret(name, value) or name.lower() in ("key", "token"):
                yield value


def _assigned(text: str) -> Iterator[str]:
    for name, sign, value in _ASSIGNMENT.findall(text):
        is_setting = "=" in sign or name.startswith("--") or (sign != " " and _looks_like_a_key(value))
        if is_setting and _is_secret(name, value):
            yield value


def _without(text: str, secrets: Iterable[str]) -> str:
    """A short secret, or one that is a word, may also be part of another word, which stays."""
    for secret in sorted(set(secrets), key=lambda each: (-len(each), each)):
        if secret in text:
            pattern = re.escape(secret) if _looks_like_a_key(secret) else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(f"{HIDDEN}|{pattern}", HIDDEN, text)
    return text


remember({})
