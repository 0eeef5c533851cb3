"""Generating one model's solutions to the reasoning problems, by an engine or through a server."""

import json
from pathlib import Path

from pydantic import JsonValue

from sft_core.base.frozen import Frozen
from sft_core.config.settings.validation import ReasoningSettings
from sft_core.inference.endpoint import generate_by_server
from sft_core.inference.generation import GenerationJob, Sampling, generate
from sft_core.inference.pool import EnginePool
from sft_core.model.spec import ModelSpec, Numerics
from sft_core.store import Figures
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


def solve(
    settings: SolveSettings,
    output: Path,
    questions: Path,
    engines: EnginePool,
    model: ModelSpec,
    reasoning: ReasoningSettings,
    **_weights: Path,
) -> Figures:
    profile = Profile.read(model.tokenizer)
    tokenizer = load_tokenizer(model.tokenizer)
    texts = [question + settings.instruction for question in json.loads(questions.read_bytes())]
    if profile.chat_template:
        template = TurnWriter(profile, "the model", settings.template_options or {})
        texts = [template.prompt([{"role": "user", "content": text}], None) for text in texts]
    first = [] if profile.chat_template else list(profile.first_ids)
    prompts = [first + tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    job = GenerationJob(
        model=model,
        sampling=settings.sampling,
        prompts=[prompt for prompt in prompts for _ in range(settings.samples)],
        work=output.parent,
    )
    if settings.served:
        engines.close()  # The server may need the devices.
    completions = generate_by_server(job, reasoning) if settings.served else generate(engines, job)
    with (output / SOLUTIONS).open("w") as file:
        for each in completions:
            solution = {"problem": each.index // settings.samples} | each.model_dump()
            print(json.dumps(solution), file=file)
    return {"solutions": len(completions)}
