"""Records of `messages`, or of a `prompt` and a `completion`, and which tokens are answers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from loopfold.chat_template import PLAIN, ChatTemplate, Message
from loopfold.data.files.names import find_column
from loopfold.data.files.records import as_text
from loopfold.errors import LoopfoldError, require, suggest

if TYPE_CHECKING:
    from loopfold.data.text.tokenizer import Tokenizer

ROLES = ("system", "user", "assistant", "tool")
MAX_MESSAGES = 1000


class Conversation(NamedTuple):
    messages: Sequence[Message]
    given: int  # so many first messages are a prompt, whatever their roles
    is_pair: bool  # of two plain texts, which need no template
    place: str

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)


def conversation_fields(names: Sequence[str], where: object) -> list[str]:
    """Empty if these are not the fields of a conversation. One of a pair may be missing."""
    for group in (["messages"], ["prompt", "completion"]):
        found = [find_column(list(names), (name,), where) for name in group]
        if found[0] is not None:
            return [names[at] for at in found if at is not None]
    return []


def read_conversation(values: Sequence[Any], is_pair: bool, place: str) -> Conversation:
    """`values` are those of the `conversation_fields`."""
    both: list[Any] = [*values, None] if is_pair else [[], *values]
    prompt, completion = both[:2]
    require(
        not is_pair or completion not in (None, "", []),
        f"{place} has no answer; give it a 'completion', or name a field of plain text in --field",
    )
    require(not is_pair or prompt not in (None, "", []), f"{place} has an empty prompt")
    is_plain = is_pair and not isinstance(prompt, list)
    if is_pair:
        prompt, completion = (
            part if isinstance(part, list) else [{"role": role, "content": part}]
            for part, role in ((prompt, "user"), (completion, "assistant"))
        )
    require(
        isinstance(completion, list) and len(prompt + completion) <= MAX_MESSAGES,
        f"{place}: 'messages' must be a list of at most {MAX_MESSAGES:,} messages",
    )
    messages = [
        _message(one, f"{place}, message {n}") for n, one in enumerate(prompt + completion, 1)
    ]
    require(
        any(map(_is_answer, messages[max(1, len(prompt)) :])),
        f"{place} has no answer; it needs a message of the assistant, with text, after another",
    )
    return Conversation(messages, len(prompt), is_plain, place)


def _message(given: Any, place: str) -> Message:
    require(
        isinstance(given, dict) and {"role", "content"} <= given.keys(),
        f"{place} must have a 'role' and a 'content', not {given!r:.60}",
    )
    role, content = str(given["role"]).strip().lower(), given["content"]
    require(role in ROLES, f"{place} has the unknown role {role!r:.40}; {suggest(role, ROLES)}")
    require(not given.get("tool_calls"), f"{place} has tool_calls; write them into its content")
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    require(
        isinstance(content, str | int | float), f"{place} holds {content!r:.40}, which is not text"
    )
    return {"role": role, "content": as_text(content).replace("\r\n", "\n")}


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip())


def template_for(tokenizer: "Tokenizer") -> ChatTemplate:
    return tokenizer.chat or ChatTemplate(PLAIN, eos_token=tokenizer.spelling(tokenizer.end))


def prompt_ids(tokenizer: "Tokenizer", messages: Sequence[Message], start: int | None) -> list[int]:
    """A conversation, up to where the assistant's next answer begins."""
    template = template_for(tokenizer)
    text = template.render(_defused(tokenizer, messages), awaits_answer=True)
    return tokenizer.encode_prompt(text, start if template.source == PLAIN else None)


def encode(tokenizer: "Tokenizer", conversation: Conversation) -> tuple[list[int], list[bool]]:
    """Its ids, and which of them are an answer or the special token that ends one."""
    messages = _defused(tokenizer, conversation.messages)
    is_bare = conversation.is_pair and tokenizer.chat is None
    if is_bare:
        prompt, completion = (message["content"] for message in messages)
        text = prompt + completion + tokenizer.spelling(tokenizer.end)
        spans = [(len(prompt), len(text))]
    else:
        try:
            text, spans = _rendered(tokenizer, messages, conversation.given)
        except LoopfoldError as error:
            raise LoopfoldError(f"{conversation.place}: {error}") from None
    ids, offsets = tokenizer.encode_with_offsets(text)
    learnt = [any(a < stop and start < b for a, b in spans) for start, stop in offsets]
    if tokenizer.start is not None and template_for(tokenizer).source == PLAIN:
        return [tokenizer.start, *ids], [False, *learnt]
    return ids, learnt


def _rendered(
    tokenizer: "Tokenizer", messages: Sequence[Message], given: int
) -> tuple[str, list[tuple[int, int]]]:
    """An answer begins where the text of the turns before it ends, as they would be in a prompt."""
    template = template_for(tokenizer)
    text, spans = template.render(messages, awaits_answer=False), []
    for number, message in enumerate(messages):
        if number >= max(1, given) and _is_answer(message):
            start = _shared_length(text, template.render(messages[:number], awaits_answer=True))
            content = message["content"].strip()
            if (found := text.find(content, start)) >= 0:
                stop = found + len(content)
                ending = tokenizer.special_pattern.search(text, stop)
                ends_here = ending and not text[stop : ending.start()].strip()
                stop = ending.end() if ending and ends_here else stop
            else:  # the template has changed the answer, as one that drops its reasoning does
                stop = _shared_length(
                    text, template.render(messages[: number + 1], awaits_answer=False)
                )
            spans.append((start, stop))
    return text, spans


def _shared_length(text: str, other: str) -> int:
    if text.startswith(other):
        return len(other)
    return next(
        (at for at, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text)
    )


def _defused(tokenizer: "Tokenizer", messages: Sequence[Message]) -> list[Message]:
    """A zero-width space keeps the spelling of a special token from ending a turn."""

    def broken(text: str) -> str:
        return tokenizer.special_pattern.sub(lambda m: f"{m[0][:1]}\u200b{m[0][1:]}", text)

    return [{**message, "content": broken(message["content"])} for message in messages]
