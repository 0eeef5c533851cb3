"""Generating one model's solutions to the reasoning problems, by an engine or through a server."""

import json
from pathlib import Path

from pydantic import JsonValue

from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.inference.endpoint import generate_by_server
from sft_core.inference.generation import GenerationJob, Sampling, generate
from sft_core.inference.pool import EnginePool
from sft_core.model.spec import ModelSpec, Numerics
from sft_core.store import Figures, Part, Work
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.turns import TurnWriter

# Raise one of these when the same model and problems would be asked in another way.
VERSION, SERVED_VERSION = "1", "2"
SOLUTIONS = "solutions.jsonl"


class SolveSettings(Frozen):
    model: Numerics
    sampling: Sampling
    instruction: str
    samples: int
    served: bool
    serve: str | None
    """Its flags, such as a quantization, decide what the model writes."""
    template_options: dict[str, JsonValue] | None


def solve_work(
    engines: EnginePool, model: ModelSpec, recipe: Recipe, inputs: dict[str, Part]
) -> Work:
    """`inputs` are the questions, the tokenizer and the weights, which make up the cache key."""
    own = recipe.validation.reasoning
    assert own
    sampling = Sampling(
        max_tokens=own.max_tokens, temperature=own.temperature, top_p=own.top_p, stop=own.stop
    )
    settings = SolveSettings(
        model=model.numerics,
        sampling=sampling,
        instruction=own.instruction,
        samples=own.samples,
        served=bool(own.serve or own.endpoint),
        serve=own.serve,
        template_options=recipe.model.template_options or None,
    )

    def solve(settings: SolveSettings, output: Path, questions: Path, **_model: Path) -> Figures:
        prompts = _prompts(settings, model.tokenizer, json.loads(questions.read_bytes()))
        job = GenerationJob(model=model, work=output.parent, sampling=sampling, prompts=prompts)
        if settings.served:
            engines.close()  # The server may need the devices.
        completions = generate_by_server(job, own) if settings.served else generate(engines, job)
        rows = ({"problem": each.index // settings.samples} | dict(each) for each in completions)
        (output / SOLUTIONS).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return {"solutions": len(completions)}

    version = SERVED_VERSION if settings.served else VERSION
    return Work("solve", version, solve, settings, inputs, before_waiting=engines.close)


def _prompts(settings: SolveSettings, folder: Path, questions: list[str]) -> list[list[int]]:
    """The ids of each question's prompt, once for each sample."""
    profile, tokenizer = Profile.read(folder), load_tokenizer(folder)
    texts = [question + settings.instruction for question in questions]
    if profile.chat_template:
        template = TurnWriter(profile, "the model", settings.template_options or {})
        texts = [template.prompt([{"role": "user", "content": text}], None) for text in texts]
    first = [] if profile.chat_template else list(profile.first_ids)
    prompts = [first + tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    return [prompt for prompt in prompts for _ in range(settings.samples)]
