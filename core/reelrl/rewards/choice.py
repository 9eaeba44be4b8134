"""Score a multiple-choice answer, which may name its option by letter, by text or by value."""

import re
import string

from reelrl.rewards.extraction import COPULA
from reelrl.rewards.notation import plain
from reelrl.rewards.rule import Rule, accepted_answers, comparable
from reelrl.rewards.values import Equivalent, Value, is_only_values, same_values, stated_values
from reelrl.types import Question

DEFAULT_LETTERS = 10
NO_OPTION = -1  # the choice of an answer whose value is none of the options'
_LABELLED = re.compile(r"\s*\(?([A-Z])[.):]\s+(.*)", re.S)
_IN_PROMPT = re.compile(r"(?:^[ \t]*\(?|\s\()([A-J])(?:\)|[.:](?= ))[.:]? *(.*?)(?=\s\([A-J]\)|$)", re.M)
# A capital on its own, but not the article in "A red car" or the pronoun in "I think".
_LETTER = re.compile(
    r"(?<![A-Za-z0-9'’\\_^])(?![AI] (?!(?:or|and|is|because|since)\b)[a-z]{2})([A-Z])(?![A-Za-z0-9'’_^(]| ?=)"
    r"|(?<!\w)\(([a-z])\)"
)
_LABEL = re.compile(r"(?<![A-Za-z0-9])(?:\( ?([A-Z]) ?\)|(?i:option|choice|letter) \"?([A-Z])\b)")
_LEADING_LABEL = re.compile(r"\W*(?:(?i:option|choice) )?(?:\( ?([A-Za-z]) ?\)|([A-Z]) ?(?:[.):]|$))(.*)", re.S)
_ONLY_LETTERS = re.compile(r"\W*[A-Za-z](?:(?:\W|\bor\b|\band\b)+[A-Za-z]\b)*\W*")
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b|或", re.I)
_EXPLANATION = re.compile(r"\b(?:because|since|but not|rather than)\b|, (?:as|not|which)\b|因为", re.I)
_DENIAL = re.compile(r"(?:\bnot|n['’]t)(?: be)?(?: an?| the)? \S+", re.I)


class ChoiceRule(Rule):
    """A ChoiceRule scores 1 for the correct option and no other."""

    def __init__(self, question: Question, equivalent: Equivalent) -> None:
        super().__init__(question, equivalent)
        listed = [str(option) for option in question.extra.get("options") or []]
        is_labelled = bool(listed) and all(map(_LABELLED.fullmatch, listed))
        options = [_LABELLED.sub(r"\2", option) for option in listed] if is_labelled else listed
        in_prompt = _options_in(question.text)
        self._letters = string.ascii_uppercase[: len(options) or DEFAULT_LETTERS]
        options = options or in_prompt
        aliases = question.extra.get("option_aliases") or []
        self._names = {comparable(name): i for names in (aliases, options) for i, name in enumerate(names)}
        self._first = [self._names[comparable(option)] for option in options]  # equal options count as one
        self._values = {self._first[i]: stated_values(text) for i, text in enumerate(options) if is_only_values(text)}
        self._right, self.has_value = set(), self._has_choice
        for truth in accepted_answers(question.answer):
            letter = (label[1] if (label := _LABELLED.fullmatch(truth)) else plain(truth).strip("(). ")).upper()
            if len(letter) == 1 and letter in self._letters:
                self._right |= self._indices([letter])
            elif comparable(truth) in self._names:
                self._right.add(self._names[comparable(truth)])
                self._letters = self._letters if is_labelled or in_prompt else ""  # the model saw no letters
            else:
                raise ValueError(f"the ground truth {truth!r} is neither an option's letter nor in extra_info.options")

    def score(self, answer: str) -> float:
        chosen = self._chosen(answer)
        return float(len(chosen) == 1 and chosen <= self._right)

    def _has_choice(self, sentence: str) -> bool:
        text = plain(sentence)
        return bool(self._by_letter(text) or self._by_name(text)[0] or (self._values and stated_values(text)))

    def _chosen(self, answer: str) -> set[int]:
        text = plain(answer)
        label = _LEADING_LABEL.fullmatch(text)
        letter = self._indices([label[1] or label[2]]) if label else set()
        if (name := comparable(text)) in self._names and not (letter and len(name.strip("()")) == 1):
            return {self._names[name]}
        if label and letter:
            return letter | self._after_label(label[3], letter)
        if _HEDGE.search(text):
            return self._named_in(text)
        text = _DENIAL.sub("", text)
        claim = _EXPLANATION.split(text)[0]
        for part in (claim[copula.end() :] for copula in reversed(list(COPULA.finditer(claim)))):
            if self._has_choice(part):
                return self._chosen(part)
        labelled = self._indices([a or b for a, b in _LABEL.findall(claim)])
        return labelled or self._named_in(claim) or self._named_in(text)

    def _after_label(self, rest: str, letter: set[int]) -> set[int]:
        """Return the options that the text after a label adds to it: another's text, a hedge or further labels."""
        if (name := comparable(rest)) in self._names:
            return {self._names[name]}
        claim = _DENIAL.sub("", _EXPLANATION.split(re.split(r"(?<![A-Z])\. ", rest)[0])[0])
        if _HEDGE.search(claim) or _ONLY_LETTERS.fullmatch(claim):
            return self._named_in(claim) - {NO_OPTION}
        labels = re.findall(r"(?:\(|\s)([A-Z])[).]", claim) if not COPULA.search(claim) else []
        by_value = self._by_value(claim) - {NO_OPTION} if is_only_values(claim) else set()
        return self._indices(labels) | (set() if letter <= by_value else by_value)

    def _named_in(self, text: str) -> set[int]:
        named, rest = self._by_name(text)
        chosen, by_value = named | self._by_letter(rest), self._by_value(_LABEL.sub(" or ", rest))
        return chosen | (by_value - {NO_OPTION} if chosen else by_value)

    def _by_letter(self, text: str) -> set[int]:
        text = text.upper().replace(" AND ", ", ") if _ONLY_LETTERS.fullmatch(text) else text
        return self._indices([capital or small for capital, small in _LETTER.findall(text)])

    def _by_name(self, text: str) -> tuple[set[int], str]:
        """Return the options whose words the text has, and the text without those words."""
        found = set()
        for name in sorted(self._names, key=len, reverse=True):  # "dark red" is no mention of "red"
            is_letter = len(name) == 1 and name.isascii()
            if name and self._names[name] not in self._values and not (is_letter and name.upper() in self._letters):
                edge = "[A-Za-z0-9]" if name.isascii() else "(?!)"
                pattern = rf"(?<!{edge}){re.escape(name.upper() if is_letter else name)}(?!{edge})"
                text, mentions = re.subn(pattern, " ", text, flags=0 if is_letter else re.I)
                found |= {self._names[name]} if mentions else set()
        return found, text

    def _by_value(self, text: str) -> set[int]:
        if not self._values or not (given := stated_values(text)):
            return set()

        def matching(values: list[Value]) -> set[int]:
            return {i for i, expected in self._values.items() if same_values(expected, values, self.equivalent)}

        if matches := matching(given):
            return matches & self._right or matches  # two options may have one value
        return {NO_OPTION}.union(*(matching([value]) for value in given))

    def _indices(self, letters: list[str]) -> set[int]:
        places = [self._letters.index(letter) for letter in map(str.upper, letters) if letter in self._letters]
        return {self._first[place] if place < len(self._first) else place for place in places}


def _options_in(prompt: str) -> list[str]:
    """Return the options that a prompt lists under the labels A, B and so on."""
    labelled = dict(_IN_PROMPT.findall(prompt))
    is_list = len(labelled) > 1 and "".join(labelled) == string.ascii_uppercase[: len(labelled)]
    return list(labelled.values()) if is_list and all(labelled.values()) else []
