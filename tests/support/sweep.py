"""Takes tiny models through the plan, a real training step, validation and both exports, and holds
the results to transformers and PEFT alone."""

import json
import shutil
import traceback
from dataclasses import dataclass

import numpy as np
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model

from sft_core.base.errors import BadInput
from sft_core.base.frozen import Frozen
from sft_core.config.layers import merge
from sft_core.evaluation.scoring import Evaluator
from sft_core.inference.decoding import DecodingBatch
from sft_core.inference.interface import Sampling
from sft_core.inference.jobs import GenerationJob, complete, merged
from sft_core.memory import meta_model
from sft_core.memory.memory_profile import MemoryProfileJob, profile_work
from sft_core.model.spec import ModelSpec
from sft_core.release.export import export
from sft_core.store.outputs import Work
from sft_core.text.profile import load_tokenizer
from sft_core.text.token_rows import TokenRows
from sft_core.training.job import Job
from tests.support.architectures import tiny
from tests.support.engines import engines_in_process
from tests.support.many_jobs import Jobs
from tests.support.models import own_losses
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, write_jsonl
from tests.support.tokenizers import tokenizer_for

SETTINGS = {
    "model": {"dtype": "float32"},
    "data": {
        "holdout": 0.4,
        "prompt_template": "Check this.\n{{ question }}\n{{ solution }}",
        "responses": ["No", "Yes"],
    },
    "lora": {"rank": 4, "alpha": 8, "modules": ["all-linear"]},
    "train": {"max_steps": 1, "learning_rate": 3e-2, "extra": {"warmup_steps": 0}},
}
PROCESSOR = {"image_processor_type": "CLIPImageProcessorPil", "size": {"shortest_edge": 7}}
PROMPTS = [list(range(20, 43)), [7, 8, 9], list(range(60, 69))]


@dataclass
class Outcome:
    kind: str
    """right, refused, not buildable, or wrong."""
    why: str = ""
    figures: dict | None = None


def save_base(model_type, folder):
    (model := tiny(model_type)).save_pretrained(folder)
    tokenizer_for("qwen2_5").save_pretrained(folder)
    if model.config.get_text_config() is not model.config:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def as_a_stranger(folder, adapter=None):
    """By the class that the config names. No weight may be missing or left over."""
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    model, told = getattr(hf, name).from_pretrained(folder, output_loading_info=True)
    assert not told["missing_keys"] and not told["unexpected_keys"], told
    if adapter:
        model = PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")
    return model.eval()


def why_it_cannot_train(folder):
    """What keeps transformers and PEFT alone from training it on token ids, if anything does."""
    ids = torch.arange(1, 68)[None]
    try:
        model = get_peft_model(as_a_stranger(folder), LoraConfig(target_modules="all-linear"))
        first, second = (
            model.eval()(input_ids=each, use_cache=False).logits for each in (ids, ids.clamp(max=8))
        )
        model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    except Exception as error:
        return f"it fails on token ids alone ({type(error).__name__})"
    model.save_pretrained(folder.parent / "theirs")
    told = model.load_adapter(folder.parent / "theirs", "default")
    if any(key.endswith("q_proj.lora_A.weight") for key in told.unexpected_keys):
        return "PEFT does not load its own adapter"
    if first.shape[:2] != ids.shape:
        return "it predicts no next token"
    return None if first[:, :8].allclose(second[:, :8], atol=1e-5) else "it sees later tokens"


class Sweep:
    def __init__(self, home, folder):
        self.home, self.folder, self.outcomes, self._waiting = home, folder, {}, {}
        self._data = write_jsonl(folder / "rows.jsonl", graded(10))

    def add(self, name, model_type=None, **settings):
        try:
            base = save_base(model_type or name, self.folder / name / "base")
            as_a_stranger(base)
        except Exception as error:
            self.outcomes[name] = Outcome("not buildable", f"{type(error).__name__}: {error}")
            return
        recipe = recipe_of("cot-verify", base, self._data, **merge(SETTINGS, settings))
        try:
            prepared = Prepared(self.home, recipe, True)
            asked = profile_work(self.home, recipe, prepared.inputs.pins.model).settings
            self._waiting[name] = (
                prepared,
                meta_model.profile_model(MemoryProfileJob(settings=asked, folder=base)),
            )
        except BadInput as refusal:
            theirs = why_it_cannot_train(base)
            self.outcomes[name] = Outcome("refused" if theirs else "wrong", f"{theirs}; {refusal}")
        except Exception:
            self.outcomes[name] = Outcome("wrong", traceback.format_exc())

    def run(self, ranks=1):
        jobs = {name: self._job(name, prepared) for name, (prepared, _) in self._waiting.items()}
        results = Jobs(jobs=jobs, goes_on=True).run(ranks, self.folder / "workers")
        for name, figures in results.items():
            try:
                assert "steps" in figures, figures.get("crash") or figures["failure"]
                self._check(name, jobs[name], *self._waiting.pop(name), figures)
                self.outcomes[name] = Outcome("right", figures["plain_because"] or "", figures)
            except Exception:
                self.outcomes[name] = Outcome("wrong", traceback.format_exc())
        self._waiting.clear()
        return self.outcomes

    def _job(self, name, prepared):
        step, places = prepared.train, {"output": self.folder / name / "output"}
        places |= {key: part.path for key, part in step.inputs.items()}
        return Job(settings=step.settings, work=self.folder / name, **places, **step.how)

    def _check(self, name, job, prepared, profile, figures):
        def stored(_settings, output):
            shutil.copytree(job.output, output, dirs_exist_ok=True)
            return {}

        def do(work):
            return work.do(self.home)

        recipe, folder = prepared.recipe, self.folder / name
        model = prepared.candidate(do(Work("train", str(folder), stored, Frozen())))
        spec, holdout = ModelSpec.of(self.home, recipe, model), prepared.tokenize.part("holdout")
        with engines_in_process(), (evaluator := Evaluator(self.home, recipe, do)).replicas:
            ours = evaluator.scores(model, holdout)
            untrained = evaluator.scores(model.untrained(), holdout)
            greedy = Sampling(max_tokens=5, temperature=0)
            writing = GenerationJob(model=spec, work=folder, sampling=greedy)
            written = complete(evaluator.replicas, writing, PROMPTS)
            [replica, *_] = evaluator.replicas.members
            figures["has_cache"] = issubclass(replica.started().engine._decoding, DecodingBatch)
            whole = merged(evaluator.replicas, model, spec, do).path
        export(folder / "export", model)

        assert figures["adapts"] == profile.adapts
        counts = profile.footprint.weights
        estimated = counts.for_each_rank * recipe.lora.rank or counts.total - counts.in_towers
        assert figures["trainable_parameters"] == estimated
        assert np.abs(np.stack(ours.choices) - np.stack(untrained.choices)).max() > 1e-3
        base, exported = folder / "base", folder / "export/model"
        as_trained = as_a_stranger(*((base, exported) if model.is_adapter else (exported,)))
        as_merged = as_a_stranger(whole)
        assert type(as_merged) is type(as_a_stranger(base))
        figures["difference"] = max(
            _difference(each, ours, TokenRows(holdout.path)) for each in (as_trained, as_merged)
        )
        assert figures["difference"] < 1e-4
        tokenizer = load_tokenizer(model.tokenizer.path)
        for prompt, sample in zip(PROMPTS, written, strict=True):
            theirs = _greedy(as_trained, prompt, sample.tokens - (not sample.cut_off))
            assert sample.text == tokenizer.decode(theirs, skip_special_tokens=False)


@torch.no_grad()
def _difference(model, ours, rows):
    """The largest, in the log-likelihood of a verdict. Each row goes through the model alone."""
    theirs = [
        [-own_losses(model, choice).sum().item() for choice in rows.choices(example)]
        for example in range(len(rows))
    ]
    return np.abs(np.stack(ours.choices[rows.examples["id"]]) - theirs).max()


@torch.no_grad()
def _greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    for _ in range(count):
        last = model(input_ids=ids, use_cache=False).logits[:, -1:]
        ids = torch.cat([ids, last.argmax(-1)], dim=1)
    return ids[0, len(prompt) :].tolist()
