"""The model card. A local path or a URL is given by its last part alone, as the rest is private."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import ModelCardData
from jinja2 import Environment

from sft_core.base.errors import Unusable
from sft_core.base.locations import is_hub_id
from sft_core.base.redaction import redacted
from sft_core.config.settings import DataSettings, PublishSettings
from sft_core.data.example import Example
from sft_core.evaluation.metric_tables import decision_summary, metric_tables, metric_title, number
from sft_core.host.hardware import precision_for
from sft_core.inference.interface import MAX_NEW_TOKENS
from sft_core.model.folder import is_multimodal
from sft_core.objectives import objective_of
from sft_core.reports import markdown
from sft_core.reports.sections import CodeBlock, Paragraph, Section, Span, Table, Titled, Verbatim
from sft_core.store.champions import Champion
from sft_core.store.exports import GGUF_FOLDER, Fidelity, Ggufs
from sft_core.store.models import ModelRecord
from sft_core.store.trust import TRUST_FILE
from sft_core.text.chat_template import dates_in
from sft_core.text.encoding import Encoder, TokenizeSettings
from sft_core.text.profile import Profile
from sft_core.text.rendering import UNTEMPLATED_KINDS, Renderer, TemplateSettings, separator_for
from sft_core.text.turns import end_ids

CAUSAL_LM = "AutoModelForCausalLM"

_DATA_SETTINGS = {"train_on", "balance", "holdout", "max_length", "too_long"}
_DATA_SETTINGS |= {"strip_thinking", "fold_system", "junk", "step_separator", "error_weight"}
_TRAIN_SETTINGS = {"epochs", "max_steps", "batch_size", "learning_rate", "seed", "extra"}
_TRAIN_SETTINGS |= {"incremental", "replay", "patience", "beta"}
_SETTINGS = {
    "objective": True,
    "model": {"dtype", "quantize", "template_options"},
    "data": _DATA_SETTINGS,
    "lora": True,
    "train": _TRAIN_SETTINGS,
    "gate": True,
}
_HOW_GRADED = {
    "answer": (
        "and labelled automatically by their final answers alone. One that is labelled right may "
        "still have a wrong step."
    ),
    "function": "and labelled automatically by a function.",
    "tests": "and labelled automatically by unit tests. One that passes them may still be wrong.",
    "judge": "and labelled by another model, which may be wrong.",
    "none": "and were not checked.",
}
_MOST_SOURCES = 31
_OUR_TAGS = ("sft", "trl", "lora")
# These describe the model, and are replaced with it. The rest of a card's metadata is its owner's.
_MODEL_METADATA = ("base_model", "base_model_relation", "datasets", "model-index")


def model_card(
    champion: Champion,
    tokenizer: Path,
    config: bytes | None,
    publish: PublishSettings,
    on_hub: Mapping[str, Any],
    ggufs: Ggufs | None = None,
    merged: Fidelity | None = None,
) -> str:
    """`config` is the config.json of a whole model, and None for an adapter. `on_hub` is the
    metadata of the card that this one replaces. `merged` is what was measured of these weights."""
    repo, is_adapter = publish.repo_id or ".", config is None
    usage = usage_example(champion, tokenizer, repo, is_adapter, _loader(config))
    load = Verbatim(f"sft.load({repo!r})")
    use: list[Section] = [
        CodeBlock(usage, "python"),
        Paragraph(("With sft installed, ", load, " writes the prompts for you.")),
    ]
    if champion.calibration:
        fields = (Verbatim("calibrated"), " and ", Verbatim("accept"))
        use.append(Paragraph(("It also adds ", *fields, ", from ", Verbatim(TRUST_FILE), ".")))
    own = [Titled("Use", use)]
    if merged:
        own.append(Titled("Once merged", _measured(merged)))
    if ggufs:
        own.append(_gguf_files(champion, ggufs, f"{GGUF_FOLDER}/"))
    return _card(champion, "peft" if is_adapter else "transformers", own, publish, on_hub)


def gguf_card(champion: Champion, publish: PublishSettings, ggufs: Ggufs) -> str:
    """For a folder that has only GGUF files."""
    return _card(champion, "gguf", [_gguf_files(champion, ggufs, "")], publish, {})


def _card(
    champion: Champion,
    library: str,
    own: Sequence[Section],
    publish: PublishSettings,
    on_hub: Mapping[str, Any],
) -> str:
    recipe, base = champion.recipe, champion.base
    tags = on_hub.get("tags") or []
    own_tags = [tag for tag in ([tags] if isinstance(tags, str) else tags) if tag not in _OUR_TAGS]
    ours: dict[str, Any] = {
        "base_model": base.name if is_hub_id(base.name) else None,
        "datasets": [path for path in champion.data if is_hub_id(path)] or None,
        "library_name": library,
        "pipeline_tag": "text-generation",
        "tags": ["sft", "trl", *(["lora"] if recipe.lora.rank else []), *own_tags],
    }
    metadata = ModelCardData(**kept_metadata(on_hub, publish.license) | ours)
    revision = base.revision if is_hub_id(base.name) else champion.base_digest
    sources = [("Base model", base.name, revision)]
    sources += [("Data", *each) for each in champion.data.items()][:_MOST_SOURCES]
    rows: list[tuple[Span, ...]] = [
        (role, _shown(name), Verbatim(revision)) for role, name, revision in sources
    ]
    if (more := len(champion.data) - _MOST_SOURCES) > 0:
        rows.append(("Data", f"{more:,} more files", ""))
    settings = json.dumps(recipe.model_dump(include=_SETTINGS), indent=2, ensure_ascii=False)  # type: ignore[arg-type]
    what = "A LoRA adapter for " if library == "peft" else "A fine-tune of "
    source_table = Table("", ("", "Name", "Commit, or digest of the content"), rows)
    evidence = decision_summary(
        champion.decision, champion.latest_metrics, champion.reference, champion.trust
    )
    sections: list[Section] = [
        Paragraph((what, _shown(base.name), ". This is ", Verbatim(champion.tag), ".")),
        *own,
        Titled("Evaluation", evidence),
        Titled("Sources", [source_table, *_how_sampled(recipe.data)]),
        *_lineage(champion),
        Titled("Recipe", [CodeBlock(settings, "json")]),
    ]
    body = markdown.render([Titled(Verbatim(recipe.name), sections)], level=1)
    return f"---\n{metadata.to_yaml()}\n---\n\n{body}\n"


def usage_example(
    model: ModelRecord, tokenizer: Path, repo: str, is_adapter: bool, loader: str = CAUSAL_LM
) -> str:
    """Python that does not need sft, and answers as `sft predict` does. `loader` is the class of
    transformers that loads a whole model."""
    recipe, kind, profile = model.recipe, model.form.kind, Profile.read(tokenizer)
    objective = objective_of(model)
    chooser = objective.card_choices(model.form, recipe.data)
    # Whatever a user wrote goes in through `repr`, so it stays text.
    jinja = Environment(trim_blocks=True)
    jinja.filters["repr"] = repr
    code = jinja.from_string(Path(__file__).with_suffix(".jinja").read_text())
    return code.render(
        repo=repo,
        is_adapter=is_adapter,
        loader="AutoPeftModelForCausalLM" if is_adapter else loader,
        dtype=precision_for(recipe),
        quantized=is_adapter and recipe.model.quantize,
        trust=recipe.model.trust_remote_code,
        row=objective.card_row(model.form, recipe.data),
        prompt_template=objective.prompt_template(model.form, recipe.data),
        templated=profile.chat_template and kind not in UNTEMPLATED_KINDS,
        options=recipe.model.template_options,
        dates=dates_in(profile.chat_template or ""),
        # transformers passes no function to a template, so a macro stands in for its clock.
        date_macro="{% macro strftime_now(form) %}{{ dates[form] }}{% endmacro %}",
        separator=separator_for(kind),
        first_ids=list(profile.first_ids),
        choices=_choice_ids(chooser, model, tokenizer) if chooser else None,
        end_ids=end_ids(tokenizer),
        max_new_tokens=MAX_NEW_TOKENS,
        eos=profile.named_tokens["eos_token"],
        **objective.card_code(model.form, recipe),
    )


def _choice_ids(example: Example, model: ModelRecord, tokenizer: Path) -> dict[str, list[int]]:
    """The ids that follow a prompt under each label, by the code that validation used."""
    renderer = Renderer(TemplateSettings.of(model.recipe), Profile.read(tokenizer), model.base.name)
    settings = TokenizeSettings.of(model.recipe.data).but(max_length=None)
    rendered = [renderer.render(example)]
    [encoded] = Encoder(settings, tokenizer).encode(rendered, [0])
    if isinstance(encoded, Unusable):  # The default choices, which these rows did not use.
        [encoded] = Encoder(settings.but(train_on="response"), tokenizer).encode(rendered, [0])
    assert not isinstance(encoded, Unusable)
    return {word.strip(): ids for word, ids in zip(example.choices, encoded.choices, strict=True)}


def kept_metadata(on_hub: Mapping[str, Any], license: str | None) -> dict[str, Any]:
    """What the owner has set on the Hub, such as a licence or a gate. The recipe's licence wins."""
    kept = {str(key): value for key, value in on_hub.items() if key not in _MODEL_METADATA}
    if license in (None, kept.get("license")):
        return kept
    return {key: kept[key] for key in kept if not key.startswith("license")} | {"license": license}


def _loader(config: bytes | None) -> str:
    """For a multimodal model, `AutoModelForCausalLM` gives another class, or none."""
    fields = json.loads(config or "{}")
    has_towers = is_multimodal(fields) and not fields.get("auto_map")
    return fields["architectures"][0] if has_towers else CAUSAL_LM


def _gguf_files(champion: Champion, ggufs: Ggufs, folder: str) -> Titled:
    first = next(iter(ggufs.types.values()))
    metric, original = first.fidelity.metric, first.fidelity.reference
    rows: list[tuple[Span, ...]] = [("The original", "", number(original[metric]), "")]
    for each in ggufs.types.values():
        figures = number(each.fidelity.metrics[metric]), f"{each.fidelity.drift:.2g}"
        rows.append((Verbatim(folder + each.name), f"{each.bytes / 1e6:,.0f} MB", *figures))
    name = shlex.quote(champion.recipe.name)
    commands = (
        f"llama-server --model {folder}{first.name}\nollama create {name} --file {folder}Modelfile"
    )
    objective, data = objective_of(champion), champion.recipe.data
    sections: list[Section] = [
        Paragraph(
            f"Each was run by llama-server {ggufs.llama_cpp}. It reads the held-out rows and the "
            "chat template as the token ids that the model was trained on. Ollama has not run them."
        ),
        Table("", ("File", "Size", metric_title(metric), "Largest change in a score"), rows),
        CodeBlock(commands, "sh"),
    ]
    if template := objective.prompt_template(champion.form, data):
        sections += [Paragraph("The user's turn is made by this template:"), CodeBlock(template)]
    for each in ggufs.types.values():
        trust = f"{PurePosixPath(each.name).stem}.{TRUST_FILE}"
        fitted = Paragraph(("Its own calibration is in ", Verbatim(folder + trust), "."))
        own = [*_measured(each.fidelity), *[fitted] * (trust in ggufs.files)]
        sections.append(Titled(Verbatim(each.name), own))
    return Titled("GGUF files", sections)


def _measured(fidelity: Fidelity) -> list[Section]:
    finding = fidelity.finding[0].upper() + fidelity.finding[1:]
    return [Paragraph(finding), *metric_tables(fidelity.metrics, fidelity.reference, "Original")]


def _lineage(champion: Champion) -> list[Section]:
    if not champion.increment:
        if not champion.recipe.train.incremental:
            return []
        return [Titled("Lineage", [Paragraph("It was trained in full, from the base model.")])]
    rows = [
        (Verbatim(it.tag), f"Incremental, on {it.new_rows:,} new rows" if it.new_rows else "Full")
        for it in champion.ancestry
    ]
    words = "The first was trained from the base model. Each other continues the one above it."
    return [Titled("Lineage", [Table("", ("Model", "Training"), rows), Paragraph(words)])]


def _how_sampled(data: DataSettings) -> Iterator[Paragraph]:
    by_grader = defaultdict[str, dict[str, None]](dict)
    for own in data.sampling.values():
        by_grader[own.grader_kind] |= dict.fromkeys(own.models)
    for kind, names in by_grader.items():
        listed = [span for name in names for span in (_shown(name), ", ")]
        yield Paragraph(("Solutions were sampled from ", *listed, _HOW_GRADED[kind]))
    if data.critiques:
        listed = [span for name in data.critiques.models for span in (_shown(name), ", ")]
        kept = "and kept where they agree with the labels. Nothing else has checked them."
        yield Paragraph(("Critiques were sampled from ", *listed, kept))


def _shown(location: str) -> Verbatim:
    name = location if is_hub_id(location) else PurePosixPath(redacted(location)).name
    return Verbatim(name.partition("?")[0])
