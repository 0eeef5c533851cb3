"""`sft export`: a model in a form that needs no sft, measured in that very form."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from pydantic import ValidationError

from sft_core.base.digests import digest_of, source_version
from sft_core.base.errors import BadInput, Failure
from sft_core.base.frozen import Frozen
from sft_core.base.locations import is_hub_id, is_url
from sft_core.base.private_urls import concealed
from sft_core.config.recipe import Request, Resolved, start_folder
from sft_core.config.settings import PublishSettings
from sft_core.config.settings.operations import GGUF_TYPES
from sft_core.evaluation.fidelity import compare_export, texts_of
from sft_core.evaluation.scoring import Evaluator
from sft_core.evaluation.validation import Validation
from sft_core.host.child import call_in_child
from sft_core.host.processes import scratch_folder
from sft_core.inference.jobs import merged
from sft_core.model.folder import CARD
from sft_core.pipeline.destinations import check_is_not_data
from sft_core.pipeline.lazy_steps import held_out_of
from sft_core.pipeline.model_refs import ModelRef, ModelResolver, kept_champion, validation_of
from sft_core.pipeline.preloading import preloading_for_scoring
from sft_core.pipeline.tracks import resolve_in
from sft_core.release.card import gguf_card, model_card
from sft_core.release.export import Files, Form, content_of, export_validated, size_of
from sft_core.release.gguf.exporter import GgufExporter, check_can_write, check_programs
from sft_core.release.out_folder import OutFolder
from sft_core.store import Do, Home, Stats, Work
from sft_core.store.champions import Champion
from sft_core.store.exports import Fidelity
from sft_core.store.gc import without_gc
from sft_core.store.models import Model
from sft_core.store.runs import Metrics, Moment, find_run
from sft_core.store.trust import TRUST_FILE
from sft_core.text.profile import load_tokenizer

log = logging.getLogger(__name__)

ExportFormat = Literal["adapter", "merged", "gguf"]

_OUT = "--out"
_OF_A_TOKENIZER = (".json", ".jinja", ".txt", ".model", ".py")


class MeasuredForm(Frozen):
    bytes: int
    fidelity: Fidelity


class Export(Frozen):
    tag: str
    out: str
    files: tuple[str, ...]
    metrics: Metrics
    """Of the exported model, or of the first of several GGUF files, on the held-out rows."""
    reference: Metrics
    """Of the model that it was made from."""
    forms: dict[str, MeasuredForm]
    """By format, or by the type of each GGUF."""


class _Unpromoted(Champion):
    """A run's model, laid out as a champion is."""

    @property
    def tag(self) -> str:
        return f"run-{self.run[:8]}"


class _StageSettings(Frozen):
    run: str
    model: str


def export_model(
    request: Request,
    format: ExportFormat,
    out: str,
    quantize: Sequence[str] = (),
    tag: str | None = None,
    run: str | None = None,
) -> Export:
    types = _checked_types(format, quantize)
    ref = ModelRef.from_options(run, tag)
    out = concealed(out) if is_url(out) else str(start_folder() / Path(out).expanduser())
    with without_gc() as (home, plain_do), preloading_for_scoring(home, plain_do) as do:
        resolved = resolve_in(home, request)
        check_is_not_data(out, _OUT, [resolved.recipe])
        folder = OutFolder(_OUT, out)
        publish = resolved.recipe.publish.but(repo_id=None, merge=format != "adapter", gguf=types)
        resolved = resolved.but(recipe=resolved.recipe.but(publish=publish))
        form = _form_of(home, resolved, ref, do)
        evaluator = Evaluator(home, resolved.recipe, do)
        if format == "gguf":
            forms, files = _as_gguf(evaluator, resolved, form)
        else:
            forms, files = _for_transformers(evaluator, resolved, form, format)
        with home.lock(f"export-{digest_of(out)}", f"another export to {out}"):
            written = folder.write(files)
    first = next(iter(forms.values())).fidelity
    figures = {"metrics": first.metrics, "reference": first.reference}
    return Export(tag=form.champion.tag, out=out, files=tuple(written), forms=forms, **figures)


def _checked_types(format: ExportFormat, quantize: Sequence[str]) -> tuple[str, ...]:
    if format not in get_args(ExportFormat):
        raise BadInput(f"--format takes adapter, merged or gguf, not {format!r}.")
    if quantize and format != "gguf":
        raise BadInput("--quantize goes with --format gguf.")
    try:
        types = PublishSettings.model_validate({"gguf": list(quantize)}).gguf
    except ValidationError:
        raise BadInput(f"--quantize takes one of {', '.join(GGUF_TYPES)}.") from None
    if format == "gguf":
        check_programs(types)
    return types


def _form_of(home: Home, resolved: Resolved, ref: ModelRef, do: Do) -> Form:
    recipe = resolved.recipe
    if ref.kind != "run":
        return Form(home, resolved.track, ModelResolver(home, resolved).champion(ref), recipe, do)
    record = find_run(home, ref.name)
    if record.recipe != recipe.name:
        raise BadInput(f"Run {record.id[:8]} is of the recipe {record.recipe}. Name that one.")
    if champion := kept_champion(home, record):
        return Form(home, record.track, champion, recipe, do)
    validation = validation_of(home, record)
    model, version = validation.candidate, source_version(("release/export.py",), ())
    how = {"home": home, "validation": validation, "do": do}
    staged = do(
        Work("stage", version, _stage, _StageSettings(run=record.id, model=model.id), how=how)
    )
    unpromoted = _Unpromoted(
        **model.record(),
        run=record.id,
        promoted=record.started,
        base_digest=model.weights.digest,
        files=staged.manifest.files,
        metrics=validation.metrics,
        reference=validation.reference,
        decision=validation.decision.worded_for(Moment.PENDING),
    )
    return Form(home, record.track, unpromoted, recipe, do, staged.folder)


def _stage(_: _StageSettings, output: Path, home: Home, validation: Validation, do: Do) -> Stats:
    export_validated(output, home, validation, do)
    return Stats()


def _as_gguf(
    evaluator: Evaluator, resolved: Resolved, form: Form
) -> tuple[dict[str, MeasuredForm], Files]:
    model, publish = form.model, resolved.recipe.publish
    config = model.parts["weights"].path / "config.json"
    check_can_write("--format", model.base.name, config, model.tokenizer.path)
    suite = held_out_of(evaluator.home, resolved, evaluator.do, model, form.champion.run)
    ggufs, files = GgufExporter(evaluator, suite, model).export(publish.gguf)
    card = gguf_card(form.champion, publish, ggufs)
    forms = {
        kind: MeasuredForm(bytes=each.bytes, fidelity=each.fidelity)
        for kind, each in ggufs.types.items()
    }
    return forms, files | {CARD: card.encode()}


def _for_transformers(
    evaluator: Evaluator, resolved: Resolved, form: Form, format: ExportFormat
) -> tuple[dict[str, MeasuredForm], Files]:
    champion, model = form.champion, form.model
    if format == "adapter" and not model.is_adapter:
        raise BadInput(f"Every weight of {champion.tag} was trained, so it has no adapter.")
    suite = held_out_of(evaluator.home, resolved, evaluator.do, model, champion.run)
    files = form.files(check=True)
    _check_ids(model, files, evaluator.texts(model, suite.held_out).path)
    with evaluator.replicas as replicas:
        if form.is_merged:
            model = model.but(exported=merged(replicas, model, evaluator.spec(model), evaluator.do))
        fidelity, decision = compare_export(evaluator, suite, model, f"{format} model")
    if decision.verdict == "worse":  # Rounding, or a base that was trained on in four bits.
        raise Failure(f"The merged model is refused: {fidelity.finding} Export the adapter.")
    if form.is_adapter and not is_hub_id(model.base.name):
        log.warning("This adapter needs its base, %s. A merged export does not.", model.base.name)

    trust = champion.trust if fidelity.is_equal else fidelity.trust
    config = content_of(files["config.json"]) if "config.json" in files else None
    publish, own = resolved.recipe.publish, fidelity if form.is_merged else None
    card = model_card(champion, model.tokenizer.path, config, publish, {}, merged=own)
    notes = {CARD: card} | ({TRUST_FILE: trust.model_dump_json(indent=1)} if trust else {})
    measured = MeasuredForm(bytes=sum(map(size_of, files.values())), fidelity=fidelity)
    return {format: measured}, files | {name: text.encode() for name, text in notes.items()}


def _check_ids(model: Model, files: Files, rows: Path) -> None:
    """transformers picks a tokenizer's class by the files beside it, and some classes change it."""
    with scratch_folder() as folder:
        for name in (name for name in files if name.endswith(_OF_A_TOKENIZER)):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content_of(files[name]))
        trust = model.recipe.model.trust_remote_code
        call_in_child(f"{__name__}:compare_tokenizers", model.tokenizer.path, folder, trust, rows)


def compare_tokenizers(trained: Path, exported: Path, trust: bool, rows: Path) -> None:
    from transformers import AutoTokenizer

    texts, loaded = texts_of(rows), AutoTokenizer.from_pretrained(exported, trust_remote_code=trust)
    ours = load_tokenizer(trained).encode_batch_fast(texts, add_special_tokens=False)
    if loaded(texts, add_special_tokens=False).input_ids != [each.ids for each in ours]:
        raise Failure("The export is refused: its tokenizer gives other ids than the trained ones.")
