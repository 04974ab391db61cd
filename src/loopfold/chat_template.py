"""Chat templates: where a folder keeps one, and the text that it makes of a conversation."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import read_json, write_text, writing

OURS, JINJA = "chat_template.json", "chat_template.jinja"
SETTINGS, ROLES = "tokenizer_config.json", "special_tokens_map.json"
FOR_TOOLS = "additional_chat_templates/tool_use.jinja"
FILES = [OURS, JINJA, FOR_TOOLS, SETTINGS, ROLES]

# For a model that has none of its own.
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MORE_TOKENS = "additional_special_tokens"
_NOTHING: Mapping[str, Any] = MappingProxyType({})

Message = Mapping[str, Any]  # with a role and a content


class ChatTemplate(NamedTuple):
    source: str
    bos_token: str = ""
    eos_token: str = ""
    tool_source: str = ""  # a template that takes its place in conversations with tools
    other_tokens: tuple[tuple[str, Any], ...] = ()  # such as ("pad_token", "<pad>")

    @property
    def tokens(self) -> dict[str, Any]:
        """The special tokens that it may name."""
        named = ("bos_token", self.bos_token), ("eos_token", self.eos_token), *self.other_tokens
        return {name: value for name, value in named if value}

    def source_for(self, variables: Mapping[str, Any]) -> str:
        return self.tool_source if self.tool_source and variables.get("tools") else self.source

    def render(
        self,
        messages: Sequence[Message],
        awaits_answer: bool,
        variables: Mapping[str, Any] = _NOTHING,
    ) -> str:
        from loopfold import template_sandbox  # Jinja is slow to import

        given = {"bos_token": "", "eos_token": "", **self.tokens, "tools": None, "documents": None}
        given |= {**variables, "messages": messages, "add_generation_prompt": awaits_answer}
        try:
            return template_sandbox.render(self.source_for(variables), given)
        except Exception as error:  # a template may raise anything
            raise LoopfoldError(f"the model's chat template failed: {first_line(error)}") from None

    def as_settings(self) -> dict[str, Any]:
        """As a tokenizer_config.json has it."""
        sources = {"default": self.source, "tool_use": self.tool_source}
        named = [{"name": name, "template": source} for name, source in sources.items()]
        return {"chat_template": named if self.tool_source else self.source, **self.tokens}


def read_template(folder: Path) -> ChatTemplate | None:
    """From our own file, or from those of transformers."""
    settings: dict[str, Any] = {}
    for path in (folder / name for name in (ROLES, SETTINGS, OURS)):
        found = read_json(path) if path.is_file() else {}
        require(isinstance(found, dict), f"{path} holds no settings; restore it")
        settings |= {name: value for name, value in found.items() if value is not None}
    given = settings.get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    sources = {str(one.get("name")): one.get("template") for one in listed if isinstance(one, dict)}
    for name, path in ("default", folder / JINJA), ("tool_use", folder / FOR_TOOLS):
        if path.is_file() and not (folder / OURS).is_file():
            sources[name] = path.read_text("utf-8-sig", errors="replace")
    source, for_tools = sources.get("default"), sources.get("tool_use")
    if not (source and isinstance(source, str)):
        return None
    tokens = _special_tokens(settings)
    bos, eos = tokens.pop("bos_token", ""), tokens.pop("eos_token", "")
    return ChatTemplate(source, bos, eos, str(for_tools or ""), tuple(sorted(tokens.items())))


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    def spelling(token: Any) -> Any:
        return token.get("content") if isinstance(token, dict) else token

    extra, more = settings.get("extra_special_tokens"), settings.get(_MORE_TOKENS)
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    tokens: dict[str, Any] = {n: s for n, v in named.items() if isinstance(s := spelling(v), str)}
    return tokens | ({_MORE_TOKENS: [*map(spelling, more)]} if isinstance(more, list) else {})


def write_template(template: ChatTemplate | None, folder: Path) -> None:
    """Without one, it removes that of an earlier model."""
    if template:
        write_text(folder / OURS, json.dumps(template.as_settings(), indent=2) + "\n")
    else:
        with writing(folder):
            (folder / OURS).unlink(missing_ok=True)
