"""A sequence that is being continued."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class BatchRow:
    """A decoder reads the tokens that are not cached and then the draft, and changes no field."""

    number: int  # in the batch
    tokens: list[int]  # all that the model has read since it last started afresh, or is to read
    cached: int = 0  # how many of the tokens are in the cache. It may hold more, which are void
    draft: list[int] = field(default_factory=list)  # a guess at the tokens that follow
    new: list[int] = field(default_factory=list)  # every token that has been generated
    kept: int = 0  # how many of its first tokens it reads again when it starts afresh

    @property
    def unread(self) -> list[int]:
        return self.tokens[self.cached :] + self.draft
