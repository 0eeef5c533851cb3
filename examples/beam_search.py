"""A beam search over steps: a policy proposes each next one, and a step verifier picks.

    python examples/beam_search.py RECIPE POLICY "What is 7 + 5 * 3?"

RECIPE has a champion with `objective: steps`, and POLICY is a chat model. Any other way to propose
steps will do, such as a vLLM server that stops at a blank line.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import sft

SEPARATOR = "\n\n"


class Beam(NamedTuple):
    text: str
    is_finished: bool = False


Propose = Callable[[str, str], list[Beam]]
"""From a question and a solution so far, to that solution with each of a few next steps."""


def beam_search(
    verifier: Any, propose: Propose, question: str, width: int = 4, most_steps: int = 20
) -> tuple[str, float]:
    """The best solution, and the score of its weakest step. Beams that are equally weak at an
    earlier step are ranked by their next weakest."""
    beams, best = [Beam("")], [0.0]
    for _ in range(most_steps):
        grown = ([it] if it.is_finished else propose(question, it.text) for it in beams)
        candidates = list(dict.fromkeys(each for own in grown for each in own))
        [scores] = verifier.score_steps([question], [[each.text for each in candidates]])
        ranked = sorted(zip(map(sorted, scores), candidates, strict=True), reverse=True)[:width]
        beams, best = [beam for _, beam in ranked], ranked[0][0]
        if beams[0].is_finished:
            break
    return beams[0].text, min(best, default=0)


def sampling_from(name: str, count: int = 4, most_tokens: int = 200) -> Propose:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")

    def propose(question: str, so_far: str) -> list[Beam]:
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(prompt + so_far, add_special_tokens=False, return_tensors="pt")
        written = model.generate(
            **inputs.to(model.device),
            do_sample=True,
            num_return_sequences=count,
            max_new_tokens=most_tokens,
            stop_strings=SEPARATOR,
            tokenizer=tokenizer,
        )
        new = written[:, inputs.input_ids.shape[1] :]
        texts = tokenizer.batch_decode(new, skip_special_tokens=True)
        steps = (text.partition(SEPARATOR) for text in texts)
        return [Beam(so_far + step + end, is_finished=not end) for step, end, _ in steps]

    return propose


if __name__ == "__main__":
    recipe, policy, question = sys.argv[1:]
    with sft.load(recipe) as verifier:
        solution, score = beam_search(verifier, sampling_from(policy), question)
    print(f"{solution}\n\nIts weakest step scores {score:.3f}.")
