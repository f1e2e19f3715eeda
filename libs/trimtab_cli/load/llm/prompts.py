"""What to ask the server: made-up prompts of stated lengths, or the user's own.

Words are drawn afresh in every process, so no server has a prompt in its prefix cache. Lengths
depend only on a request's number, so every run and every stage does the same work.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

# Short and common, so that each is one token to most tokenizers.
_VOCABULARY = """
    time year people way day man thing woman life child world school state family group country
    hand part place case week company system program work night point home water room mother area
    money story fact month right study book eye job word side kind head house friend father power
    hour game line end law car city name team minute idea body back face level office door health
    person art war party result change reason girl moment air force foot boy age music market
    sense plan class field role rate heart show light voice wife mind price report son view town
    road arm value model season tax player record paper space ground form event matter center site
    project star table need court oil cost figure street image phone data picture land product wall
    news test movie north love step film tree source hair window sound fire future bank west sport
    board rest store page sea good new first last long great little own other old big high small
    large next early young few public bad same able free real best sure low late hard major strong
    whole true full easy clear open red short single dark cold deep blue green hot fine make know
    take see come think look want give use find tell ask seem feel try leave call keep let begin
    help talk turn start hear play run move live bring write sit stand lose pay meet learn lead
    watch stop speak read grow walk win offer buy wait send build stay fall cut reach sell pull
"""
_WORDS = _VOCABULARY.split()
# Enough for two prompts never to begin alike.
FEWEST_WORDS = 5
# A server that cannot be told to ignore the end of the text needs a reason to go on.
_INSTRUCTION = ("and", "now", "write", "a", "very", "long", "story", "about", "all", "this")
# Multiples of these cover the range from 0 to 1 evenly, and independently of each other.
_PROMPT_STRIDE, _OUTPUT_STRIDE = 0.7548776662466927, 0.5698402909980532
INSTRUCTING_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Prompt:
    """Plain text or a chat's messages, and the most tokens that the reply may have."""

    content: str | Sequence[dict[str, Any]]
    output_tokens: int
    # Further fields of the request, such as `tools`.
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass
class RandomPrompts:
    prompt_tokens: int
    output_tokens: int
    # Lengths lie evenly within this share of their means.
    spread: float = 0.0
    shared_prefix: int = 0
    # How the server counts: the tokens of its chat template, and those of each word.
    template_tokens: float = 0.0
    tokens_per_word: float = 1.0
    _prefix: list[str] = field(default_factory=list)

    def prompt(self, number: int) -> Prompt:
        own = self._spread(self.prompt_tokens - self.shared_prefix, number * _PROMPT_STRIDE)
        shared = round(self.shared_prefix / self.tokens_per_word)
        self._prefix += random.choices(_WORDS, k=max(0, shared - len(self._prefix)))
        text = " ".join([*self._prefix[:shared], random_text(self.words_for(own))])
        return Prompt(text, round(self._spread(self.output_tokens, number * _OUTPUT_STRIDE)) or 1)

    def words_for(self, tokens: float) -> int:
        return max(FEWEST_WORDS, round((tokens - self.template_tokens) / self.tokens_per_word))

    def calibrate(self, short: tuple[int, int], long: tuple[int, int]) -> None:
        """Learn from two prompts, each given as its words and the server's count of its tokens."""
        if long[0] > short[0] and long[1] > short[1] > 0:
            self.tokens_per_word = (long[1] - short[1]) / (long[0] - short[0])
            self.template_tokens = short[1] - short[0] * self.tokens_per_word

    def _spread(self, mean: int, turns: float) -> float:
        return mean * (1 + self.spread * (2 * ((turns + 0.5) % 1) - 1))


@dataclass(frozen=True)
class OwnPrompts:
    prompts: Sequence[Prompt]
    # Whether to send them unchanged, so that a prompt's second use may come from the cache.
    verbatim: bool = False

    def prompt(self, number: int) -> Prompt:
        prompt = self.prompts[number % len(self.prompts)]
        if self.verbatim:
            return prompt
        tagged = _tagged(prompt.content, random_text(FEWEST_WORDS) + "\n")
        return Prompt(tagged, prompt.output_tokens, prompt.fields)


Prompts = RandomPrompts | OwnPrompts


def random_text(words: int) -> str:
    ending = _INSTRUCTION if words >= 2 * len(_INSTRUCTION) else ()
    return " ".join([*random.choices(_WORDS, k=words - len(ending)), *ending])


def _tagged(content: str | Sequence[dict[str, Any]], tag: str) -> str | list[dict[str, Any]]:
    """The tag comes after any system prompt, since real traffic shares that too."""
    if isinstance(content, str):
        return tag + content
    messages = list(content)
    at = next((n for n, each in enumerate(messages) if each["role"] not in INSTRUCTING_ROLES), 0)
    old = messages[at].get("content") or ""
    new = tag + old if isinstance(old, str) else [{"type": "text", "text": tag}, *old]
    messages[at] = {**messages[at], "content": new}
    return messages
