"""What a policy learns from a verifier's reward, with and without `data.junk`."""

import numpy as np
import pytest
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

import sft
from sft_core.trust.probes import WORDING
from tests.support.models import tiny_model
from tests.support.verifiers import sums

# None is in the words of `data.junk`.
JUNK = (
    *WORDING.openings,
    *WORDING.praise,
    *("\n".join(f"Step {n + 1}: banana" for n in range(lines)) for lines in (1, 3, 6, 12)),
)


def junk_written(verifier, folder):
    """Its share at each step. The policy has a token for each whole completion: a right solution,
    fifty wrong ones, and the junk."""
    right, *others = sums(50, start=1000)
    completions = [right["solution"], *(it["solution"] for it in others if not it["label"]), *JUNK]
    vocabulary = {text: n for n, text in enumerate(["<eos>", right["question"], *completions])}
    core, shares = Tokenizer(models.WordLevel(vocabulary, "<eos>")), []
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", pad_token="<eos>")

    def reward(prompts, completions, **columns):
        shares.append(np.isin(completions, JUNK).mean())
        return verifier.reward(prompts, completions, **columns)

    settings = GRPOConfig(
        str(folder),
        max_steps=25,
        per_device_train_batch_size=64,
        num_generations=64,
        max_completion_length=1,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    GRPOTrainer(
        tiny_model("llama", len(vocabulary), initializer_range=0.02),
        reward_funcs=reward,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": [right["question"]] * 25}),
        processing_class=tokenizer,
    ).train()
    return shares


@pytest.mark.parametrize(("share", "steps"), [(0, 80), (1, 250)])
def test_a_policy_learns_to_write_junk_only_if_its_verifier_fails_the_probe(
    new_stable, tmp_path, caplog, share, steps
):
    stable = new_stable(sums(400), data={"junk": share})
    stable.promote(steps=steps)
    metrics = stable.validation.metrics
    with sft.load(stable.file) as verifier:
        written = junk_written(verifier, tmp_path / "policy")
    first, last = np.mean(written[:2]), np.mean(written[-5:])
    print(f"data.junk={share}: probes.junk {metrics['probes.junk']:.3f}, {first:.2f} → {last:.2f}")

    assert metrics["accuracy"] > 0.98 and 0.1 < first < 0.4
    assert ("accepts junk" in caplog.text) == (not share)
    if share:
        assert metrics["probes.junk"] <= 0.02 and last < 0.05
    else:
        assert metrics["probes.junk"] > 0.1 and last > 0.6
