"""Secrets stay out of files, trackers and messages.

Text is a secret if a word of its name can mean nothing else, or if it has a known form. So is text under a name such as
`secret_x`, and long, random text under one such as `key`. Those are guesses, so a run keeps a short digest of the text,
and asks when it changes.
"""

import argparse
import dataclasses
import json
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from .errors import warn_once

HIDDEN = "<secret>"
# A name is a path such as `hub.api_key`, in lower case and without its digits.
SURE_NAME = re.compile(
    r"""(^|[._]) (
        [a-z]*pass(word|wd|phrase) | [a-z]+[._]pwd
        | (db|database|[a-z]*sql|postgres|pg|redis|mongo|smtp|mail|ftp|ssh|proxy|admin)[._](pass|pw)
        | (secret|credential|authorization) (?=s?($|\.)) | webhook(_url)?
        | (api|access|secret|private|auth|license|wandb|openai|comet)[._]?key
        | (api|access|secret|auth|bearer|refresh|hf|hub|huggingface|github|gitlab|slack|wandb)[._]?token
    ) s? ($|[._])""",
    re.VERBOSE,
)
LIKELY_NAME = re.compile(r"(^|[._])(secret|credential|authorization)s?_")
# Such a last word makes the text a fact about a secret, as where it is kept.
ABOUT_A_SECRET = re.compile(r"_(file|path|dir|env|var|name|type|mode|col|column|field|len|length|size|count)s?$")
NUMBER = re.compile(r"[-+]?\d{1,4}(\.\d*)?")
SUSPECT_NAME = re.compile(r"(^|[._])(key|token|secret|pass|pwd?|auth|creds|cookie|sig|signature)s?($|[._])")
KNOWN_FORM = re.compile(
    r"""<secret>
    | \b(hf_|gh[pousr]_|github_pat_)[A-Za-z0-9]{20}\w*          # Hugging Face, GitHub
    | \b(glpat|xox[a-z])-[\w-]{15,}                            # GitLab, Slack
    | \bsk-[\w-]*[A-Za-z0-9]{20}[\w-]*                          # OpenAI and others
    | \bAKIA[A-Z0-9]{16} | \bAIza[\w-]{30,}                     # Amazon, Google
    | \beyJ[\w-]+\.[\w-]+\.[\w-]+                               # a JSON web token
    | -----BEGIN\ [A-Z ]*PRIVATE\ KEY-----[^-]+
    | (?<=\b[Bb]earer\ ) (?=[\w.~+/=-]*\d|[\w.~+/=-]{20}) [\w.~+/=-]{6,}
    | ((?<=hooks\.slack\.com/) | (?<=/api/webhooks/) | (?<=/webhookb2/)) [\w/@-]+
    | (?<=/bot) \d+:[\w-]+                                      # Telegram""",
    re.VERBOSE,
)
# Each has what stands before the secret, and then the secret.
PARTS_OF_URLS = [
    re.compile(r"""(://[^/:@\s'"]*:(?!\d+/))([^\s'"]+)(?=@)"""),  # a password
    re.compile(r"""(https?://)([^/:@\s'"]+)(?=@)"""),  # a token as the login
    re.compile(r"""([?&;](?:x-amz-|x-goog-)?(?:sig|signature|security-token|pwd)=)([^\s&;'"]+)""", re.IGNORECASE),
]
# As in name=value, "name": "value", Name: value and --name value.
NAMED_VALUE = re.compile(
    r"""(?<![\w.-]) (?P<name>--[\w.-]+(?=\ ) | [\w.-]+(?=['"]?\ ?[=:])) ['"]? (\ ?[=:]\ ?|\ )
    (?=(?P<value>'[^'\n]*' | "[^"\n]*" | \[[^\]]*\] | (Bearer\ |Basic\ |Token\ )?[^\s&,;)}'"]+))""",
    re.VERBOSE,
)
# Each name and each form above has one of these.
HINTS = (
    b"pass pwd _pw .pw -pw pw= pw: secret cred auth hook key token cookie sig :// bearer /bot "
    b"hf_ ghp_ gho_ ghu_ ghs_ ghr_ github_pat glpat xox sk- akia aiza eyj"
).split()
COMMAND_WORD = re.compile(r"(?P<dashes>--|-|\+*)(?P<name>[\w.][\w.-]*)(=(?P<value>.*))?", re.DOTALL)


class Secret(NamedTuple):
    name: str
    text: str
    is_sure: bool


Replace = Callable[[Secret], str | None]


def hidden(value: Any, name: str = "") -> Any:
    """As it may be written. A value without a secret comes back as the very same object."""
    return replaced(value, name, lambda _: HIDDEN)


def hidden_aloud(value: Any, name: str, what: str) -> Any:
    if (shown := hidden(value, name)) is not value:
        warn_once(f"{what} holds a secret, which is written as {HIDDEN}.")
    return shown


def blanked(value: Any) -> Any:
    """As if no secret had been given, for comparing."""
    return replaced(value, "", lambda _: None)


def may_be_in(content: bytes) -> bool:
    """Quick, and true of all content that has a secret."""
    lowered = content.lower()
    return any(map(lowered.__contains__, HINTS))


def hidden_in_lines(content: bytes) -> bytes:
    if not may_be_in(content):
        return content
    lines = content.splitlines(keepends=True)
    return b"".join(hidden(line.decode("latin-1")).encode("latin-1") if may_be_in(line) else line for line in lines)


def found_in(value: Any, in_keys: bool = False) -> list[Secret]:
    found: list[Secret] = []
    replaced(value, "", found.append)
    if in_keys:
        replaced_in_text(repr(value), "", found.append)
    return found


def hidden_in_command(words: Sequence[str], known: Sequence[Secret]) -> list[str]:
    """Also by value, since a flag may be abbreviated."""
    texts = {each.text for each in known}
    shown = []
    for word in hidden(words):
        value = re.sub(r"^--[\w-]+=|^-\w(?=.)", "", word)
        shown.append(word.removesuffix(value) + HIDDEN if {value, word} & texts else word)
    return shown


def put_back(saved: Any, live: Any) -> Any:
    """A secret that was hidden in a checkpoint stays as the script has it now."""
    if isinstance(saved, dict) and isinstance(live, dict):
        return with_entries(saved, {key: put_back(each, live.get(key)) for key, each in saved.items()})
    if isinstance(saved, str) and HIDDEN in saved and isinstance(live, str | None):
        return live if re.fullmatch(with_wildcards(saved), str(live), re.DOTALL) else saved
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        items = list(map(put_back, saved, live))
        return saved if all(map(operator.is_, items, saved)) else type(saved)(items)
    return saved


def could_be(stored: Any, value: Any) -> bool:
    """Whether the two are alike wherever the stored one is not hidden."""
    pattern = with_wildcards(json.dumps(stored, sort_keys=True), wildcard='[^"]*')
    return bool(re.fullmatch(pattern, json.dumps(value, sort_keys=True)))


def with_wildcards(text: str, wildcard: str = ".*?") -> str:
    """A pattern for what a text may have been before its secrets were hidden."""
    return wildcard.join(map(re.escape, text.split(HIDDEN)))


def words_of(name: str) -> str:
    return re.sub(r"_?\d+", "", re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name)).lower()


def digest_length(texts: set[str]) -> int:
    """A password could be guessed from a long digest. One that notices most changes tells next to nothing."""
    return 8 if all(map(is_long_and_random, texts)) else 2


def secret_by_name(name: str, text: str) -> Secret | None:
    words = words_of(name)
    if text.lower() in ("", "none", "null", "true", "false"):
        return None
    if KNOWN_FORM.fullmatch(text) or (words.rpartition(".")[2] == "auth" and ":" in text):
        return Secret(name, text, is_sure=True)
    is_small_number = NUMBER.fullmatch(text) and not re.search(r"pass(word|wd)$|pwd$", words)
    if (SURE_NAME.search(words) or LIKELY_NAME.search(words)) and not (ABOUT_A_SECRET.search(words) or is_small_number):
        return Secret(name, text, is_sure=bool(SURE_NAME.search(words)))
    if SUSPECT_NAME.search(words) and is_long_and_random(text):
        return Secret(name, text, is_sure=words == "token")
    return None


def is_long_and_random(text: str) -> bool:
    """Such text keeps changing between digits, small letters and capitals, as a model's name does not."""
    changes = len(re.findall(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])", text))
    is_mixed = changes >= max(6, len(text) / 4)
    is_unbroken = re.search(r"[A-Za-z0-9]{24}|^(?=.*[a-f])[0-9a-f-]{16,}$", text)
    return bool(re.fullmatch(r"[\w.:+/=~-]{12,}", text) and (is_mixed or is_unbroken))


def replaced(value: Any, name: str, replace: Replace) -> Any:
    if isinstance(value, Mapping):
        entries = {key: replaced(each, f"{name}.{key}".lstrip("."), replace) for key, each in value.items()}
        return with_entries(value, entries)
    if isinstance(value, list | tuple):
        is_login = words_of(name).rpartition(".")[2] == "auth" and len(value) == 2  # a user, and a password
        items = (
            [value[0], replaced(value[1], f"{name}.password", replace)]
            if is_login
            else replaced_in_words(value, name, replace)
        )
        if len(items) == len(value) and all(map(operator.is_, items, value)):
            return value
        return tuple(items) if isinstance(value, tuple) else items
    is_record = isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(value)
    is_pin = type(value) is int and value > 999 and words_of(name).endswith("password")
    if isinstance(value, str | bytes | os.PathLike) or is_record or is_pin:
        text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
        if not may_be_in(f"_{name}= {text}".encode(errors="replace")):
            return value
        secret = secret_by_name(name, text)
        shown = replace(secret) if secret else replaced_in_text(text, name, replace)
        return value if shown == text else shown
    return value


def with_entries(mapping: Mapping[Any, Any], entries: dict[Any, Any]) -> Any:
    """The mapping itself, and so its class, if nothing has changed."""
    return mapping if all(entries[key] is each for key, each in mapping.items()) else entries


def replaced_in_words(words: Any, name: str, replace: Replace) -> list[Any]:
    """A list may be a command, where a flag, or a key such as DB.PASSWORD, names the word that follows it."""
    kept: list[Any] = []
    flag = ""
    for word in words:
        match = COMMAND_WORD.fullmatch(word) if isinstance(word, str) else None
        awaits_secret = bool(flag and SURE_NAME.search(words_of(flag))) and not str(word).startswith("--")
        if match and not awaits_secret and (match["dashes"] == "--" or is_key_of_secret(match)):
            flag = match["name"] if match["value"] is None else ""
            shown = replaced(match["value"], match["name"], replace)
            kept.append(word if shown == match["value"] else f"{match['dashes']}{match['name']}={shown}")
            continue
        shown = replaced(word, flag or name, replace)
        if not (flag and shown is None):
            kept.append(shown)
        elif kept and str(kept[-1]).lstrip("-+") == flag:
            kept.pop()  # a blank takes its flag along
        flag = flag if flag.endswith("s") else ""  # --api-keys takes several
    return kept


def is_key_of_secret(match: re.Match[str]) -> bool:
    """A plain word, such as `password`, may as well be a class or a token."""
    is_key = match["dashes"] or match["value"] is not None or re.search(r"[._]|^[A-Z]+$", match["name"])
    return bool(is_key and SURE_NAME.search(words_of(match["name"])))


def replaced_in_text(text: str, name: str, replace: Replace) -> str:
    def stand_in(secret: str) -> str:
        return str(replace(Secret(name, secret, is_sure=True)))

    for pattern in PARTS_OF_URLS:
        text = pattern.sub(lambda match: match[1] + stand_in(match[2]), text)
    text = KNOWN_FORM.sub(lambda match: stand_in(match[0]), text)
    pieces = []
    done = 0
    for match in NAMED_VALUE.finditer(text):
        quote = match["value"][0] if match["value"][0] in "'\"" else ""
        secret = secret_by_name(match["name"].lstrip("-"), match["value"].strip("'\"[]"))
        if secret and match.start() >= done:
            pieces += [text[done : match.end()], f"{quote}{replace(secret._replace(name=name))}{quote}"]
            done = match.end("value")
    return "".join([*pieces, text[done:]])
