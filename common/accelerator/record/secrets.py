"""Secrets stay out of files, trackers and messages. They are known by the words of a name, or by a value's look."""

import re
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "<secret>"
SECRET_WORD = re.compile(
    r"(^|_)(\w*pass(word|wd|phrase)s?|pass|pwd?|secrets?|credentials?|creds|auth|authorization|cookies?|apikeys?"
    r"|(auth|api|access)?tokens?|keys?|sig|signature)(?=_|$)"
)
# These are no secrets, and may shape the run: a vocabulary's tokens, a filter's pass, a dict's key.
ORDINARY_NAME = re.compile(
    r"(^|_)(pad|padding|bos|eos|eot|unk|sep|cls|class|mask|start|end|stop|special|image|placeholder|initializer)_token$"
    r"|(^|_)(first|second|last|forward|backward|single|multi|low|high|band|per|by|num)_pass$"
    r"|(^|_)(sort|label|text|input|target|image|metric|data|cache|split|column|group|loss|output|state|best|monitor|feature)_keys?$"
)
ALWAYS_SECRET = re.compile(
    r"(word|wd|phrase|secret|credential|creds|authorization|apikey|(api|access|secret|private|auth|license)_key)s?$"
)
KNOWN_LOOK = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|glpat-[\w-]{15,}|xox[a-z]-[\w-]{10,}"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]+\.[\w-]+\.[\w-]+)|(?<=\b[Bb]earer )[\w.~+/=-]{6,}|<secret>"
)
URL_LOGIN = re.compile(r"""(://[^/:@\s'"]*:(?!\d+/))([^\s'"]+)(?=@)|(://)([^/:@\s'"]+)(?=@)""")
QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
# As in name=value, "name": "value", Name: value, and environ["NAME"] = "value".
ASSIGNMENT = re.compile(
    rf"""(?<![\w.-])(?P<name>[\w.-]+)(?P<sign>['"]?\]?(?:: str)? ?[=:] ?)"""
    rf"""(?=(?P<value>{QUOTED}|\[[^\]]*\]|(?:Bearer |Basic |Token )?[^\s&,;)}}'"]+))"""
)

Replace = Callable[[Any], str | None]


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
    """Only text in quotes can be a secret there. `values` are those of the flags, which may stand as defaults."""
    text = source.decode("latin-1")  # keeps every byte
    for value in values:
        text = re.sub(rf"""(?<=['"]){re.escape(value)}(?=['"])""", HIDDEN, text)
    text = re.sub(
        rf"""(['"](?P<name>[\w-]+)['"],(?:[^()]*default=| ))(?P<value>{QUOTED})(?=[^\n]*\)|,\n)""", in_call, text
    )
    return replaced_in_text(text, lambda _: HIDDEN, only_quoted=True).encode("latin-1")


def in_call(match: re.Match[str]) -> str:
    """As in add_argument("--token", default="…") and getenv("TOKEN", "…")."""
    is_default = "default=" in match[1] or match["name"].isupper()
    return f'{match[1]}"{HIDDEN}"' if is_default and is_secret(match["name"], match["value"]) else match[0]


def is_secret(name: Any, value: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", str(name)).lower()
    found = list(SECRET_WORD.finditer(words))
    text = str(value).strip("'\"")
    if not found or ORDINARY_NAME.search(words) or text in ("", "None", "True", "False", "null", "true", "false"):
        return False
    is_last_word = found[-1].end() == len(words)
    if is_last_word and ALWAYS_SECRET.search(words):
        return True
    if isinstance(value, Mapping) or re.fullmatch(r"[\d.e_-]{1,13}", text):  # as in max_tokens
        return False
    is_named = is_last_word and re.search(r"(token|pass|pw|auth|(wandb|hf|hub|openai)_key)$", words)
    return bool(is_named) or text == HIDDEN or looks_random(text)


def looks_random(text: str) -> bool:
    """Not a word or a path, as in token_type="bpe" and key_file="keys/2024.pem"."""
    if re.search(r"^[/~.]|\.[a-z]{2,5}$", text):
        return False
    mixed = r"[A-Za-z]\S*\d|\d\S*[A-Za-z]|[a-z][A-Z]+[a-z]*[A-Z]|[A-Z]{6}|^hf_"
    return len(text) >= 6 and bool(re.search(mixed, text))


def replaced(value: Any, replace: Replace) -> Any:
    if isinstance(value, Mapping):
        return {name: replace(x) if is_secret(name, x) else replaced(x, replace) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return replaced_in_words(list(value), replace)
    if isinstance(value, str):
        return replaced_in_text(value, replace)
    if hasattr(value, "__dict__") and (text := replaced_in_text(str(value), replace)) != str(value):
        return text
    return value


def replaced_in_text(text: str, replace: Replace, only_quoted: bool = False) -> str:
    text = URL_LOGIN.sub(lambda match: f"{match[1] or match[3]}{replace(match[2] or match[4])}", text)
    pieces = []
    done = 0
    for match in ASSIGNMENT.finditer(text):
        value = match["value"]
        quote = value[0] if value[0] in "'\"" else ""
        is_code = only_quoted and not (quote or re.match(r"\[\s*['\"]", value) or text[match.start() - 1] in "?&")
        if match.start() >= done and not is_code and is_secret(match["name"], value):
            quote = quote or '"' * (only_quoted and value[0] == "[")
            pieces += [text[done : match.end()], f"{quote}{replace(value)}{quote}"]
            done = match.end("value")
    return KNOWN_LOOK.sub(lambda match: str(replace(match[0])), "".join([*pieces, text[done:]]))


def replaced_in_words(words: list[Any], replace: Replace) -> list[Any]:
    kept: list[Any] = []
    flag = ""
    for word in words:
        if str(word).startswith("--") or not (flag and is_secret(flag, word)):
            kept.append(replaced(word, replace))
            flag = word if str(word).startswith("-") and "=" not in str(word) else ""
            continue
        if replacement := replace(word):
            kept.append(replacement)
        elif kept[-1:] == [flag]:
            kept.pop()  # its flag goes too
        flag = flag if flag.endswith("s") else ""  # --api-keys takes several
    return kept
