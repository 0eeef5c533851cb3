"""Problems whose answer is 1 or 2, and a tiny generator that has learnt to guess at them."""

from random import Random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import save_model
from tests.support.tokenizers import tokenizer_for

PROBLEMS = [
    {"question": f"Question {n} {word}", "answer": answer}
    for n in range(100)
    for word, answer in (("good", 1), ("bad", 2))
]


def guessing_model(folder):
    """It answers 1, 2 or 3, and is right somewhat more often than chance."""
    save_model(folder, "llama", tokenizer_for("qwen2_5"), initializer_range=0.05)
    tokenizer, random = AutoTokenizer.from_pretrained(folder), Random(0)
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)

    def chat(problem):
        guess = random.choice([1, 2, 3, problem["answer"]])
        turns = (("system", "Guess."), ("user", problem["question"]), ("assistant", f"{guess}"))
        return [{"role": role, "content": text} for role, text in turns]

    for _ in range(300):
        chats = [chat(each) for each in random.sample(PROBLEMS, 16)]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder
