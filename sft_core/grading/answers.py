"""Finding the final answer in a solution, with the sign, the unit and the other parts around it.

When in doubt it finds none: a sample that is left out costs less than a wrong label.
"""

import re
from itertools import pairwise
from typing import NamedTuple

from sft_core.data.reasoning import Markup, split
from sft_core.grading.notation import FORMULA, group_end, plain
from sft_core.grading.parsing import LONGEST_ANSWER, normalize_answer
from sft_core.grading.quantities import FALL, FUNCTION_WORD, NUMBER_WORD, ROUGHLY, SIGN
from sft_core.grading.units import PER_PERIOD

_LAST_PART = 4000  # An answer outside a box is looked for in this many characters.
_MOST_BOXES = 32
_NEARBY = 100

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{|\\boxed +(?=\w)|<\|begin_of_box\|>")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_MARKER = re.compile(
    r"(?:\b(?:answers?|correct (?:option|choice))\b\**(?:\s+(?:is|are)\b\**\s*:?|\s*[:=])"
    r"|(?<!#)####(?= *[-$\d].*\Z)|^A:(?=.*\Z)|^[#* ]*final answer[* ]*$|答案[是为]?[:：]?)[*\s]*",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(r"(?<=[.?!])(?<![ap]\.m\.)(?<!\bsq\.)(?<!approx\.)\s|\n|(?<=。)")
_SUPERSEDES = re.compile(
    r"\b(final answer|no[,.:!]|(wait|actually|instead|mistake|error|wrong|incorrect|correction)\b)",
    re.IGNORECASE,
)
_RETRACTS = re.compile(
    r"\b(that|this|it|which)( is| was|'s) (wrong|incorrect|not (right|correct))\b", re.IGNORECASE
)
_FILLER = re.compile(
    r"^(?:(?:actually|clearly|definitely|indeed|just|simply|therefore|thus|the|number),? |')+"
)
_ASIDE = re.compile(r",? (?:because|since|which|where)\b|, (?:as|so)\b|(?<=\w)—(?=[a-z])")
# What comes just before a number that is not the answer itself: with a box, and without one too.
_CHANGES = re.compile(
    r"(?:\b(?:not|never|than|plus|times|twice|double|root|except|(?:divided|multiplied) by"
    r"|(?:root|square|cube|half|third|quarter|opposite|negative|reciprocal|inverse|log) of)|n't)"
    r"(?: be| equal(?: to)?)? $",
    re.IGNORECASE,
)
_QUALIFIES = re.compile(
    r"\b(?:least|most|between|under|over|above|almost|nearly|up to|divisible by|maybe|perhaps"
    r"|possibly|(?:might|could) be|if|unless|(?:multiple|factor|power|out) of|(?<!')[b-z]"
    r"|step|page|line|equation|problem|question) $",
    re.IGNORECASE,
)
_CONTINUES = re.compile(
    r",? ?\(?(?:(?:or|to|plus|minus|times(?= \S)|out of|over|divided|multiplied|than)\b"
    r"|and (?:an?|one) )"
)
_DENIES = re.compile(r"\b(?:not|cannot|unable)\b|n't\b", re.IGNORECASE)
# What shows that a box holds only a piece of a formula.
_FORMULA_BEFORE = re.compile(r"(?:[\d)}] ?[-+/]|[\d^_/]|\\times|\\(?:frac|sqrt)\{|\}\{) ?$")
_FORMULA_AFTER = re.compile(r" ?(?:[-+/^] ?[\d{\\]|\\(?:times|sqrt|pi|frac)|\w+ than\b)")
_SIGN_BEFORE = re.compile(rf"(?:(?<=\S )-|(?<==)-|^-|{SIGN} )?[$€£]?$")
_JOINS = re.compile(r" ?(?:[,;]|[,;]? ?(?:and|or)) ?")
_VERB = re.compile(r"\b(?:is|are|has|have|was|be|get|gets|equals|of|that)\b|:")
_AFTER_A_VERB = re.compile(rf"(?:{_VERB.pattern}) $")
_HEDGES = re.compile(r"\b(?:and|or|but|if|maybe|perhaps|possibly)\b|^ (?:in|by) ")
_IN_A_WORD = re.compile(
    r"(?:(?i:option|choice) )?(?:\(?[A-J]\)?|\(?[A-J][).:] .*|[A-J] \(.*)"
    r"|(?i:yes|no|true|false)\b.*"
)

_FORMULA_SPACE = "\0"  # It keeps a delimited formula in one piece, and marks it as one.
_MATHEMATICAL = rf"[\d\\{_FORMULA_SPACE}]"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_TOKEN = (
    rf"(?:(?=\S*?(?:{_MATHEMATICAL}|[=+^]))\S+|{NUMBER_WORD}[\w-]*|[-/<>≤≥≈±%°$]+(?!\S)"
    rf"|{_MONTH}(?= \d)|(?<=\d ){_MONTH}(?= \d)"
    r"|[a-zA-Z](?= [-+=<>≤≥≈\\])|(?<=[-+=<>≤≥] )[a-zA-Z]\b)"
)
_RUN = re.compile(rf"(?<!\S){_TOKEN}(?: {_TOKEN})*")
_LEAD_IN = re.compile(rf"(?:{ROUGHLY} )?(?:{FALL} (?:of |by )?)?(?:{SIGN} )?$")
_NOUNS = re.compile(
    rf"(?: ?[%°]\w*)?(?: (?:[AaPp]\.[Mm]\.?|in(?=\.?$)|{PER_PERIOD}\w+"
    rf"|(?:A\b|(?!{FUNCTION_WORD}))[^\W\d](?:[^\s,;:.!()]|\.(?=\w))*))*"
)


class _Mention(NamedTuple):
    """A number or a formula in a sentence, with its sign and its unit."""

    start: int
    end: int
    is_in_words: bool


def final_answer(solution: str, markup: Markup | None = None) -> str | None:
    """The answer that follows a solution's reasoning. `markup` is its generator's, if known."""
    return stated_answer(split(solution, markup).answer)


def stated_answer(text: str) -> str | None:
    """What is in the boxes, else what follows `The answer is` or the like, else what the last
    sentence arrives at. It is in the plain notation."""
    text, is_announced = text.strip(), False
    if tagged := _TAGGED.findall(text[-_LAST_PART:]):
        text, is_announced = " and ".join(dict.fromkeys(each.strip() for each in tagged)), True
    answer = _boxed(text) if _BOX.search(text) else _in_prose(text[-_LAST_PART:], is_announced)
    return (normalize_answer(answer) or None) if answer and len(answer) <= LONGEST_ANSWER else None


def reference_answer(text: str) -> str:
    """A reference may be a whole solution, with its answer in a box."""
    return (_BOX.search(text) and stated_answer(text)) or text


def _boxed(text: str) -> str | None:
    """Boxes that differ are all part of the answer, unless the solution corrects itself."""
    answers: list[str | None] = []
    end = 0
    for box in list(_BOX.finditer(text))[-_MOST_BOXES:]:
        if box.start() < end:
            continue
        if not (span := _inside(box)):
            return None
        before, end = text[end : box.start()], span[2]
        if _SUPERSEDES.search(before):
            answers.clear()
        if content := text[span[0] : span[1]].strip():  # An empty one echoes the instruction.
            answers.append(
                _with_surroundings(before[-_NEARBY:], content, text[end : end + _NEARBY])
            )
    after = text[end:][-_LAST_PART:]
    if markers := list(_MARKER.finditer(after)):
        again = _in_prose(after, is_announced=False)
        if _SUPERSEDES.search(after[: markers[-1].end()]):
            return again
        answers += (
            [normalize_answer(again)] if again and (not answers or re.search(r"\d", again)) else []
        )
    elif _RETRACTS.search(after[:_NEARBY]):
        return None
    return None if None in answers else " and ".join(dict.fromkeys(filter(None, answers)))


def _inside(box: re.Match[str]) -> tuple[int, int, int] | None:
    """Where a box's content starts and ends, and where the box ends."""
    if box[0].endswith("{"):
        end = group_end(box.string, box.end())
        return None if end is None else (box.end(), end, end + 1)
    closing = re.compile(r"<\|end_of_box\|>" if box[0].endswith(">") else r"(?=[\s$]|\Z)")
    found = closing.search(box.string, box.end())
    return found and (box.end(), *found.span())


def _with_surroundings(before: str, content: str, after: str) -> str | None:
    r"""A sign or a unit may stand outside the box, as in `$-\boxed{3}$ million`."""
    if len(content) > LONGEST_ANSWER:
        return None
    before, after = (
        re.sub(r"(?<!\\)\$|\\[][()]", "", line)
        for line in (before.rpartition("\n")[2], _BOX.split(after.partition("\n")[0])[0])
    )
    # A digit stands in for the box, or the space beside it would be trimmed.
    before, after = plain(before + "0")[:-1], plain("0" + after)[1:]
    if _CHANGES.search(before) or _FORMULA_BEFORE.search(before):
        return None
    answer = _matched(_SIGN_BEFORE.search(before)) + normalize_answer(content)
    if not re.search(r"[\d}]$|\\pi$", answer):
        return answer
    return None if _FORMULA_AFTER.match(after) else answer + _matched(_NOUNS.match(after))


def _in_prose(text: str, is_announced: bool) -> str | None:
    text = re.sub(r"<<[^<>]*>>", "", text)  # GSM8K's notes for a calculator.
    text = re.sub(r"<\|\w+\|>", "\n", text).strip()  # Such as Cohere's marks around an answer.
    if markers := list(_MARKER.finditer(text)):
        text, is_announced = text[markers[-1].end() :], True
    sentences = _sentences(text)
    if not is_announced:
        return _in_sentence(sentences[-1], is_announced)
    is_a_list = re.match(r"(?:[-*•]|1[.)]) .*\n(?:[-*•]|2[.)]) ", text)
    if is_a_list or _RETRACTS.search("".join(sentences[1:2])):
        return None
    return _in_sentence(sentences[0], is_announced)


def _sentences(text: str) -> list[str]:
    """None ends inside a formula, which may span lines."""
    masked = FORMULA.sub(lambda formula: "x" * len(formula[0]), text)
    starts = [0, *(each.end() for each in _SENTENCE_END.finditer(masked) if each.end() < len(text))]
    return [text[start:end] for start, end in pairwise([*starts, None])]


def _in_sentence(sentence: str, is_announced: bool) -> str | None:
    sentence = sentence.strip()
    is_unclear = re.search(r"\?$|(?<![\d.,$])1?\d!$", sentence)  # `5!` may be a factorial.
    if is_unclear or len(sentence) > LONGEST_ANSWER:
        return None
    text = _FILLER.sub("", _ASIDE.split(sentence)[0]) if is_announced else sentence
    text = FORMULA.sub(lambda it: f" {plain(it[0])}".replace(" ", _FORMULA_SPACE), text)
    text = normalize_answer(text.removesuffix("!"))
    if _IN_A_WORD.fullmatch(text) and (is_announced or " " not in text):
        answer: str | None = text
    elif not (mentions := _mentions(text)):
        answer = text if is_announced else None
    elif is_announced and not mentions[0].start:
        answer = _without_aside(text, mentions)
    elif is_announced and text[0].islower() and not _VERB.search(text, 0, mentions[-1].start):
        answer = None  # It is no sentence, but an answer in words, such as `anything except 5`.
    else:
        is_finished = is_announced or re.search(r"(?:[.!。$]|\\[])])\W*$", sentence)
        answer = _conclusion(text, mentions, bool(is_finished))
    return answer and answer.replace(_FORMULA_SPACE, " ")


def _without_aside(text: str, mentions: list[_Mention]) -> str:
    """The answer that opens the text, as in `18 dollars for 9 eggs`. If what follows may be a part
    of it, that is left for the parser to account for."""
    rest = text[mentions[0].end :]
    if _CONTINUES.match(rest) or not re.match(r",? \(?[^\W\d]", rest):
        return text
    is_an_aside = not _HEDGES.search(rest) if len(mentions) > 1 else rest.startswith(",")
    return text[: mentions[0].end] if is_an_aside else text


def _conclusion(text: str, mentions: list[_Mention], is_finished: bool) -> str | None:
    """The one thing that a sentence arrives at. A sentence that breaks off arrives at nothing."""
    *others, last = mentions
    answer, start, after = text[last.start : last.end], last.start, text[last.end :]
    while others and _JOINS.fullmatch(text, others[-1].end, start):
        item = text[others[-1].start : others[-1].end]
        if "=" in answer and "=" not in item:
            break
        # The comma may also end a clause, as in `After 3 days, 18 remain`, so this is no list.
        answer, start = f"{item} and {answer}", others.pop().start
    before = text[:start]
    is_in_doubt = _CHANGES.search(before) or _QUALIFIES.search(before) or _DENIES.search(before)
    if is_in_doubt or _CONTINUES.match(after) or after.startswith(":"):
        return None
    is_alone = all(text[each.start : each.end] == answer for each in others)
    if is_alone and not last.is_in_words and (is_finished or not before):
        return answer
    # In `The length is 5 and the width is 3`, either may be what was asked for.
    rivals = (
        "=" in text[it.start : it.end] or re.search(r"\b(?:is|are|has|have) $", text[: it.start])
        for it in others
    )
    is_concluded = "=" in answer or (_AFTER_A_VERB.search(before) and not after)
    return answer if is_concluded and not any(rivals) else None


def _mentions(text: str) -> list[_Mention]:
    """Runs of tokens that are not prose, each with the words before and after that belong to it."""
    found, end = [], 0
    for run in _RUN.finditer(text):
        written = run[0].rstrip(",;:")
        is_in_words = not re.search(_MATHEMATICAL, written)
        if run.start() < end or (is_in_words and not re.search(NUMBER_WORD, written)):
            continue
        start = run.start() - len(_matched(_LEAD_IN.search(text, end, run.start())))
        end = run.start() + len(written)
        end += len(_matched(_NOUNS.match(text, end)))
        found.append(_Mention(start, end, is_in_words))
    if all(each.is_in_words for each in found):
        return found
    return [it for it in found if not text[it.start :].lower().startswith("one ")]  # A pronoun.


def _matched(found: re.Match[str] | None) -> str:
    return found[0] if found else ""
