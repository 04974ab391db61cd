"""Chat templates: where a folder keeps one, and the text that it makes of a conversation."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import read_json, write_text, writing

OURS, JINJA = "chat_template.json", "chat_template.jinja"
SETTINGS, ROLES = "tokenizer_config.json", "special_tokens_map.json"
FILES = [OURS, JINJA, SETTINGS, ROLES]

# For a model that has none of its own.
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")

Message = Mapping[str, Any]  # with a role and a content


class ChatTemplate(NamedTuple):
    source: str
    bos_token: str = ""
    eos_token: str = ""

    def render(self, messages: Sequence[Message], awaits_answer: bool) -> str:
        try:
            return _compiled(self.source).render(
                messages=messages,
                add_generation_prompt=awaits_answer,
                bos_token=self.bos_token,
                eos_token=self.eos_token,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template may raise anything
            raise LoopfoldError(f"the model's chat template failed: {first_line(error)}") from None

    def as_settings(self) -> dict[str, str]:
        """As a tokenizer_config.json has it."""
        names = "chat_template", "bos_token", "eos_token"
        return {name: value for name, value in zip(names, self, strict=True) if value}


def read_template(folder: Path) -> ChatTemplate | None:
    """From our own file, or from those of transformers."""
    settings: dict[str, Any] = {}
    for path in (folder / name for name in (ROLES, SETTINGS, OURS)):
        found = read_json(path) if path.is_file() else {}
        require(isinstance(found, dict), f"{path} holds no settings; restore it")
        settings |= {name: value for name, value in found.items() if value is not None}
    source = settings.get("chat_template")
    if (folder / JINJA).is_file() and not (folder / OURS).is_file():
        source = (folder / JINJA).read_text("utf-8-sig", errors="replace")
    if isinstance(source, list):  # several, by name
        named = (one for one in source if isinstance(one, dict) and one.get("name") == "default")
        source = next(named, {}).get("template")
    if not (source and isinstance(source, str)):
        return None
    tokens = (settings.get(name, "") for name in ("bos_token", "eos_token"))
    return ChatTemplate(
        source, *(str(t.get("content", "") if isinstance(t, dict) else t) for t in tokens)
    )


def write_template(template: ChatTemplate | None, folder: Path) -> None:
    """Without one, it removes that of an earlier model."""
    if template:
        write_text(folder / OURS, json.dumps(template.as_settings(), indent=2) + "\n")
    else:
        with writing(folder):
            (folder / OURS).unlink(missing_ok=True)


@functools.lru_cache(8)
def _compiled(source: str) -> Any:
    """In Jinja's sandbox, with the settings and helpers that templates are written for."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    # transformers' tag for answers changes no text.
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    return environment.from_string(source)
