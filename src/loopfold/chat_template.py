"""Reads, writes and renders chat templates, which turn a conversation into a model's text."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import read_json, write_text, writing

OURS, JINJA = "chat_template.json", "chat_template.jinja"
TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
FOR_TOOLS = "additional_chat_templates/tool_use.jinja"
FILES = [OURS, JINJA, FOR_TOOLS, TOKENIZER_CONFIG, SPECIAL_TOKENS]

# The template for a model that has none of its own.
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MORE_TOKENS = "additional_special_tokens"

Message = Mapping[str, Any]  # with a role and a content


class ChatTemplate(NamedTuple):
    """The source of a Jinja template, with the special tokens that it may use."""

    source: str
    bos_token: str = ""
    eos_token: str = ""
    tool_source: str = ""  # a template that takes its place in conversations with tools
    other_tokens: tuple[tuple[str, Any], ...] = ()  # such as ("pad_token", "<pad>")

    @property
    def tokens(self) -> dict[str, Any]:
        """The special tokens by their variables' names, such as `eos_token`."""
        named = ("bos_token", self.bos_token), ("eos_token", self.eos_token), *self.other_tokens
        return {name: value for name, value in named if value}

    def source_for(self, variables: Mapping[str, Any]) -> str:
        """Returns the source to render, which depends on whether `variables` has tools."""
        return self.tool_source if self.tool_source and variables.get("tools") else self.source

    def render(
        self,
        messages: Sequence[Message],
        awaits_answer: bool,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns a conversation's text. With `awaits_answer`, it ends where an answer begins."""
        from loopfold import template_sandbox  # Jinja is slow to import

        given = {"bos_token": "", "eos_token": "", **self.tokens, "tools": None, "documents": None}
        given |= {**(variables or {}), "messages": messages, "add_generation_prompt": awaits_answer}
        try:
            return template_sandbox.render(self.source_for(given), given)
        except Exception as error:  # a template may raise anything
            raise LoopfoldError(f"the model's chat template failed: {first_line(error)}") from None

    def as_tokenizer_config(self) -> dict[str, Any]:
        """Returns the keys under which a tokenizer_config.json holds this template."""
        sources = {"default": self.source, "tool_use": self.tool_source}
        named = [{"name": name, "template": source} for name, source in sources.items()]
        return {"chat_template": named if self.tool_source else self.source, **self.tokens}


def read_template(folder: Path) -> ChatTemplate | None:
    """Returns a folder's chat template, from our own file or from those of transformers."""
    config: dict[str, Any] = {}
    for path in (folder / name for name in (SPECIAL_TOKENS, TOKENIZER_CONFIG, OURS)):
        found = read_json(path) if path.is_file() else {}
        require(isinstance(found, dict), f"{path} holds no settings; restore it")
        config |= {name: value for name, value in found.items() if value is not None}
    given = config.get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    sources = {str(one.get("name")): one.get("template") for one in listed if isinstance(one, dict)}
    for name, path in ("default", folder / JINJA), ("tool_use", folder / FOR_TOOLS):
        if path.is_file() and not (folder / OURS).is_file():
            sources[name] = path.read_text("utf-8-sig", errors="replace")
    source, for_tools = sources.get("default"), sources.get("tool_use")
    if not (source and isinstance(source, str)):
        return None
    tokens = _special_tokens(config)
    bos, eos = tokens.pop("bos_token", ""), tokens.pop("eos_token", "")
    return ChatTemplate(source, bos, eos, str(for_tools or ""), tuple(sorted(tokens.items())))


def token_text(token: Any) -> Any:
    """Returns the text of a special token, which transformers may store as a dict."""
    return token.get("content") if isinstance(token, dict) else token


def _special_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    extra, more = config.get("extra_special_tokens"), config.get(_MORE_TOKENS)
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {name: token_text(token) for name, token in named.items()}
    tokens: dict[str, Any] = {name: text for name, text in texts.items() if isinstance(text, str)}
    return tokens | ({_MORE_TOKENS: [*map(token_text, more)]} if isinstance(more, list) else {})


def write_template(template: ChatTemplate | None, folder: Path) -> None:
    """Writes a folder's chat template. Given None, it removes the one that is there."""
    if template:
        write_text(folder / OURS, json.dumps(template.as_tokenizer_config(), indent=2) + "\n")
    else:
        with writing(folder):
            (folder / OURS).unlink(missing_ok=True)
