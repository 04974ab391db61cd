"""Speculative decoding: drafts guess the next tokens, and one step of the model checks them all.

A guess is what followed the longest earlier match of a row's last tokens. A token is drawn as it
would be without drafts, and a draft only says whether the logits after it are known already. So
drafts change the speed and never the text.
"""

from collections.abc import Sequence

from loopfold.decoding.interface import BatchRow
from loopfold.kernels.dense import FEW_ROWS

MAX_ROWS, MAX_DRAFT = 8, 15
# The chance that a guess is right after a match of 0, 1, 2 … tokens, until the text shows better.
FIRST_CHANCES = (0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.9)
LONGEST_MATCH = len(FIRST_CHANCES) - 1
# What a draft token costs, as a share of a row's own step: at first, and at the least and the most.
FIRST_COST, COSTS = 0.3, (0.1, 0.7)
UPDATE = 0.1  # the weight of the latest observation in each running mean


class _Match:
    """Follows the latest of the longest earlier matches of a row's last tokens."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.length, self.next = tokens, LONGEST_MATCH, 0
        self._text = "".join(map(_character, tokens))  # a string, for its fast search
        self._search()

    def add(self, token: int) -> bool:
        """Takes the token that the row has just gained. Returns whether the guess was right."""
        was_right = self.length > 0 and self.tokens[self.next] == token
        self._text += _character(token)
        self.length, self.next = min(self.length + 1, LONGEST_MATCH), self.next + 1
        if not was_right:
            self._search()
        return was_right

    def guess(self, count: int) -> list[int]:
        """Returns the tokens that followed the match, repeated if it is too near the end."""
        following = self.tokens[self.next : self.next + count]
        return (following * count)[:count]

    def _search(self) -> None:
        text = self._text
        self.length = min(self.length, len(text) - 1)
        while self.length and (at := text.rfind(text[-self.length :], 0, -1)) < 0:
            self.length -= 1
        self.next = at + self.length if self.length else 0


def _character(token: int) -> str:
    return chr(token % 0x110000)


class Drafter:
    """Proposes drafts, each as long as its chance of being right is above a token's cost.

    It learns the chances from every guess, also one that is not checked, and times the cost.
    """

    def __init__(self, longest: int, max_new_tokens: int) -> None:
        """No row may pass `longest` tokens."""
        self.longest, self.max_new_tokens = longest, max_new_tokens
        self.chances, self.cost = list(FIRST_CHANCES), FIRST_COST
        self._matches: dict[int, _Match] = {}  # by row
        self._plain: dict[int, float] = {}  # the seconds of a step without drafts, by its rows

    def propose(self, rows: Sequence[BatchRow]) -> None:
        """Sets each row's draft."""
        # Up to FEW_ROWS tokens in a step, the kernel gives each the bits that it would get alone.
        most = min(MAX_DRAFT, FEW_ROWS // len(rows) - 1) if len(rows) <= MAX_ROWS else 0
        for row in rows:
            row.draft = []
            if not (most and row.cached):
                self._matches.pop(row.number, None)
                continue
            match = self._matches.get(row.number)
            if match is None:
                match = self._matches[row.number] = _Match(row.tokens)
            room = min(most, self.longest - len(row.tokens), self.max_new_tokens - len(row.new) - 1)
            count, chance = 0, self.chances[match.length]
            while count < room and chance > self.cost:
                count += 1
                chance *= self.chances[min(match.length + count, LONGEST_MATCH)]
            if count:
                row.draft = match.guess(count)

    def saw_token(self, row: BatchRow, token: int) -> None:
        """Learns whether the guess at a row's new token was right."""
        if match := self._matches.get(row.number):
            length = match.length
            self.chances[length] += UPDATE * (match.add(token) - self.chances[length])

    def saw_step(self, rows: Sequence[BatchRow], seconds: float) -> None:
        """Learns the cost of a draft token from the time that a step took."""
        if not all(row.cached for row in rows):
            return
        drafted, plain = sum(len(row.draft) for row in rows), self._plain.get(len(rows))
        if not drafted:  # a pause of the machine raises it only a little
            self._plain[len(rows)] = min(seconds, (1 + UPDATE) * (plain or seconds))
        elif plain:
            cost = (seconds / plain - 1) * len(rows) / drafted
            self.cost += 3 * UPDATE * (min(max(cost, COSTS[0]), COSTS[1]) - self.cost)
