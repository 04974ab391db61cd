"""Records that are conversations: `messages`, a `prompt` and its `completion`, ShareGPT, Alpaca."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from loopfold.chat_template import Message
from loopfold.data.tables.names import find_column
from loopfold.data.tables.records import as_text
from loopfold.errors import require, suggest

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
MAX_MESSAGES = 1000
TURNS = ("messages", "conversations", "conversation")

_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
# For each form, the spellings of its fields. A record has the form if it has the first field.
_FORMS = (
    {"messages": TURNS},
    {"prompt": ("prompt",), "completion": ("completion",)},
    {
        "instruction": ("instruction",),
        "input": ("input", "context"),
        "output": ("output", "response"),
        "history": ("history",),
    },
)
_BESIDE = {name: (name,) for name in ("system", "tools", "documents", "chat_template_kwargs")}


class Conversation(NamedTuple):
    messages: Sequence[Message]
    answers: Sequence[int]  # the numbers of the messages that are learnt
    variables: Mapping[str, Any]  # what else the template is given, such as tools
    is_pair: bool  # of two plain texts, which need no template
    place: str

    @property
    def text(self) -> str:
        fields = "content", "reasoning_content", "tool_calls"
        return "\n".join(
            str(one[name]) for one in self.messages for name in fields if one.get(name)
        )


def conversation_fields(names: Sequence[str], where: object, turns: str = "") -> dict[str, str]:
    """Returns a conversation's fields by what they hold, or nothing if these are not of one.

    `turns` is the field of the messages, if the user has named it.
    """
    for form in [{"messages": (turns,)}] if turns else _FORMS:
        found = {key: find_column(names, own, where) for key, own in (form | _BESIDE).items()}
        if found[next(iter(form))] is not None:
            return {key: names[at] for key, at in found.items() if at is not None}
    return {}


def read_conversation(values: Mapping[str, Any], place: str) -> Conversation:
    """`values` has the keys of `conversation_fields`."""
    prompt, rest = _turns(values, place)
    require(
        isinstance(rest, list) and len(prompt + rest) <= MAX_MESSAGES,
        f"{place}: 'messages' must be a list of at most {MAX_MESSAGES:,} messages",
    )
    messages = [_message(one, f"{place}, message {n}") for n, one in enumerate(prompt + rest, 1)]
    first = max(1, len(prompt))
    if values.get("system"):
        system = _message({"role": "system", "content": values["system"]}, place)
        if not (messages and messages[0]["role"] == "system"):
            messages, first = [system, *messages], first + 1
        require(
            messages[0].get("content") == system["content"],
            f"{place} has a 'system' and another system message; give one",
        )
    answers = [n for n in range(first, len(messages)) if _is_answer(messages[n])]
    require(
        answers,
        f"{place} has no answer; it needs a message of the assistant, with text, after another",
    )
    variables = _parsed(values, "chat_template_kwargs", dict, place) or {}
    variables |= {name: _parsed(values, name, list, place) for name in ("tools", "documents")}
    is_plain = len(messages) == 2 and not isinstance(values.get("prompt", []), list)
    learnt = [n for n in answers if messages[n].get("weight", 1)]
    return Conversation(messages, learnt, variables, is_plain, place)


def _turns(values: Mapping[str, Any], place: str) -> tuple[list[Any], Any]:
    """Returns the messages that are a prompt whatever their roles, and the rest."""
    if "messages" in values:
        return [], values["messages"]
    is_alpaca, earlier = "instruction" in values, values.get("history") or []
    question, name = values.get("prompt"), "output" if is_alpaca else "completion"
    if is_alpaca:
        parts = (as_text(values.get(key)) for key in ("instruction", "input"))
        question = "\n\n".join(filter(None, parts))
    require(
        values.get(name) not in (None, "", []),
        f"{place} has no answer; give it a{'n' * is_alpaca} {name!r}, or name a field of plain "
        "text in --field",
    )
    require(question not in (None, "", []), f"{place} has an empty prompt")
    require(
        isinstance(earlier, list) and all(isinstance(p, list) and len(p) == 2 for p in earlier),
        f"{place}: 'history' must be a list of pairs, each a question and its answer",
    )
    prompt, completion = _as_messages(question, "user"), _as_messages(values[name], "assistant")
    if not is_alpaca:
        return prompt, completion
    pairs = (_as_messages(q, "user") + _as_messages(a, "assistant") for q, a in earlier)
    return [], [*(message for pair in pairs for message in pair), *prompt, *completion]


def _as_messages(part: Any, role: str) -> list[Any]:
    return part if isinstance(part, list) else [{"role": role, "content": part}]


def _message(given: Any, place: str) -> Message:
    """Every field is kept, unless it is null."""
    if isinstance(given, dict) and given.get("from") and not given.get("role"):
        given = _from_sharegpt(given, place)
    calls = isinstance(given, dict) and given.get("tool_calls")
    require(
        isinstance(given, dict) and "role" in given and ("content" in given or calls),
        f"{place} must have a 'role' and a 'content', not {given!r:.60}",
    )
    role, content = str(given["role"]).strip().lower(), given.get("content")
    role = _SHAREGPT_ROLES.get(role, role)
    require(role in ROLES, f"{place} has the unknown role {role!r:.40}; {suggest(role, ROLES)}")
    require(given.get("weight") in (None, 0, 1), f"{place} has a weight that is neither 0 nor 1")
    if isinstance(content, list) and all(
        isinstance(p, dict)
        and isinstance(p.get("text"), str)
        and str(p.get("type", "text")).endswith("text")
        for p in content
    ):
        content = "".join(part["text"] for part in content)
    is_result = role in ("tool", "ipython") and isinstance(content, dict | list)
    require(
        isinstance(content, str | int | float) or is_result or (calls and content is None),
        f"{place} holds {content!r:.40}, which is not text",
    )
    message = {key: _cleaned(own) for key, own in given.items() if own is not None}
    message["role"] = role
    if "content" in given and not is_result:
        message["content"] = None if content is None else as_text(content).replace("\r\n", "\n")
    return message


def _from_sharegpt(given: dict[str, Any], place: str) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if key not in ("from", "value")}
    message |= {"role": given["from"], "content": given.get("value")}
    if given["from"] == "function_call":
        calls = _parsed(given, "value", dict | list, place)
        listed = calls if isinstance(calls, list) else [calls]
        message |= {
            "content": "",
            "tool_calls": [{"type": "function", "function": c} for c in listed],
        }
    return message


def _parsed(values: Mapping[str, Any], name: str, kind: Any, place: str) -> Any:
    """A field that may be written as JSON in a string, or None if it is empty."""
    value = values.get(name)
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value or "null")
    require(
        not value or isinstance(value, kind), f"{place}: cannot read {name!r} from {value!r:.40}"
    )
    return _cleaned(value) if value else None


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_cleaned, value))
    return as_text(value) if isinstance(value, str) else value


def _is_answer(message: Message) -> bool:
    is_own = message["role"] == "assistant"
    return is_own and bool((message.get("content") or "").strip() or message.get("tool_calls"))
