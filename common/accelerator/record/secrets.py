"""Secrets stay out of files, trackers and messages. An option is a secret by its name, or as a password in a URL."""

import re
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "<secret>"
SECRET_NAME = re.compile(
    r"(^|_)(token|password|passwd|passphrase|secret|credentials?|apikey"
    r"|(api|access|secret|private|auth|license|wandb|hf|hub|openai)_key)$"
)
# A vocabulary has tokens too, and those shape the run.
VOCABULARY_TOKEN = re.compile(
    r"(^|_)(pad|padding|bos|eos|eot|unk|sep|cls|class|mask|start|end|stop|special|image|placeholder|initializer)_token$"
)
ASSIGNMENT = re.compile(r"""([\w.-]+)=('[^']*'|"[^"]*"|[^\s&,)]+)""")
URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)([^/@\s]+)(?=@)")


def hidden(value: Any) -> Any:
    """A config or a command's words, as they may be written."""
    return replaced(value, lambda _: HIDDEN)


def blanked(value: Any) -> Any:
    """As if no secret had been given, for comparing."""
    return replaced(value, lambda _: None)


def values_in(value: Any) -> set[str]:
    found: set[str] = set()
    replaced(value, lambda secret: found.add(str(secret).strip("'\"")))
    return found - {""}


def hidden_in_command(words: list[str], values: set[str]) -> list[str]:
    """Also by value, since a flag may be abbreviated."""
    shown = []
    for word in hidden(words):
        flag, equals, value = word.rpartition("=")
        shown.append(flag + equals + HIDDEN if value in values else word)
    return shown


def hidden_in_source(source: bytes, values: set[str]) -> bytes:
    """A script may hold a secret as a flag's default."""
    for value in values:
        source = re.sub(rb"(?<=['\"])" + re.escape(value.encode(errors="replace")) + rb"(?=['\"])", b"<secret>", source)
    return source


def is_secret(name: Any, value: Any) -> bool:
    """A switch is none, and neither is a number of tokens."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", str(name)).lower()
    if not SECRET_NAME.search(words) or VOCABULARY_TOKEN.search(words):
        return False
    if value is None or isinstance(value, bool) or str(value) in ("None", "True", "False"):
        return False
    return not (words.endswith("token") and re.fullmatch(r"[\d.]{1,7}", str(value)))


def replaced(value: Any, replace: Callable[[Any], str | None]) -> Any:
    if isinstance(value, Mapping):
        return {name: replace(x) if is_secret(name, x) else replaced(x, replace) for name, x in value.items()}
    if isinstance(value, list):
        return replaced_in_words(value, replace)
    if not isinstance(value, str):
        return value

    def in_assignment(match: re.Match[str]) -> str:
        name, text = match.groups()
        return f"{name}={replace(text) if is_secret(name, text) else replaced(text, replace)}"

    value = URL_PASSWORD.sub(lambda match: f"{match[1]}{replace(match[2])}", value)
    return ASSIGNMENT.sub(in_assignment, value)


def replaced_in_words(words: list[Any], replace: Callable[[Any], str | None]) -> list[Any]:
    kept: list[Any] = []
    for before, word in zip([None, *words], words):
        follows_flag = str(before).startswith("-") and not str(word).startswith("--")
        if not (follows_flag and is_secret(before, word)):
            kept.append(replaced(word, replace))
        elif replacement := replace(word):
            kept.append(replacement)
        else:
            kept.pop()  # its flag goes too
    return kept
