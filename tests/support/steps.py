"""Solutions in steps, and a step verifier's scores by transformers alone."""

import re
from random import Random

import torch

from tests.support.rows import graded


def stepwise(questions, start=0):
    """Three solutions to each question, in the roles' own names. A wrong step ends in `bad`, and is
    as long as a right one."""
    rows = []
    for number in range(start, start + questions):
        random = Random(number)
        for answer, is_flawed in enumerate((False, True, random.random() < 0.5)):
            count = random.randint(2, 5)
            first_error = random.randrange(count) if is_flawed else -1
            words = ["was bad" if at == first_error else "is good" for at in range(count)]
            steps = [f"Then {random.randint(10, 99)} {word}" for word in words]
            row = {"question": f"Question {number}", "steps": steps, "first_error": first_error}
            rows.append(row | {"final_answer": answer, "final_answer_correct": answer < 2})
    return rows


def step_prompts(tokenizer, question, steps, right="Yes"):
    """The text before each step's verdict, where the prompt is the question and a line break."""
    turns = []
    for step in (f"{question}\n{steps[0]}", *steps[1:]):
        turns.append({"role": "user", "content": step})
        if tokenizer.chat_template:
            yield (
                turns,
                tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False),
            )
        else:
            said = ((it["content"], "\n\n" if it["role"] == "user" else "</s>") for it in turns)
            yield turns, tokenizer.bos_token + "".join(map("".join, said))
        turns = [*turns, {"role": "assistant", "content": right}]


@torch.no_grad()
def chance_of_the_second(model, tokenizer, prompt, endings):
    """By a pass of its own for each ending."""
    ids, likelihoods = tokenizer.encode(prompt, add_special_tokens=False), []
    skip = len(tokenizer.encode("\n", add_special_tokens=False))
    for ending in endings:
        own = tokenizer.encode(ending, add_special_tokens=False)
        if own != (after := tokenizer.encode(f"\n{ending}", add_special_tokens=False)[skip:]):
            own = own if ending.startswith("\n") else after  # SentencePiece adds a space.
        logs = model(torch.tensor([ids + own])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
        likelihoods.append(logs[range(len(own)), own].sum())
    return torch.stack(likelihoods).softmax(0)[1].item()


def scores_prefix_by_prefix(model, tokenizer, question, steps):
    scores = []
    for turns, prompt in step_prompts(tokenizer, question, steps):
        lead = ""
        if tokenizer.chat_template:  # Qwen3 puts an empty thought before its answer.
            answered = [*turns, {"role": "assistant", "content": "Q7"}]
            whole = tokenizer.apply_chat_template(answered, tokenize=False)
            lead = whole[len(prompt) :].partition("Q7")[0] if whole.startswith(prompt) else ""
        scores.append(chance_of_the_second(model, tokenizer, prompt, [lead + "No", lead + "Yes"]))
    return scores


def critiquing(request):
    """A teacher for `stepwise` and `graded`. A third of its critiques are not to be kept."""
    prompt, random = request["messages"][-1]["content"], Random(request["seed"])
    flawed = re.search(r"(?:Step (\d+): [^\n]*)?bad", prompt)
    if (draw := random.random()) < 0.2:
        return f"It is good.\nVerdict: {'Yes' if flawed else 'No'}"
    if draw < 0.33:
        return {"content": "hello hello", "finish_reason": "length"}
    if not flawed:
        return {"reasoning_content": "hello", "content": "It is good.\n\n**Verdict:** Yes"}
    return f"It is bad.{f' First wrong step: {flawed[1]}' if flawed[1] else ''}\nVerdict: No"


def blatant(questions, start=0):
    """Graded rows that repeat the telling word, which a tiny critic would miss in its prompt."""
    rows = graded(questions, start)
    return [it | {"solution": it["solution"] + f" {it['solution'].split()[-1]}" * 9} for it in rows]


def critiqued(rows):
    """Graded rows, each with a critique that a tiny model can learn to write."""
    return [it | {"critique": "good answer" if it["label"] else "bad answer"} for it in rows]
