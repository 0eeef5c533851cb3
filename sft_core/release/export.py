"""A promoted model's folder, the forms in which it is handed over, and the check before an upload.

model/             everything that someone needs to use the model
merged/, adapter/  the same in another form (see `Form`), if it is not uploaded in that form
gguf/              the files of `publish.gguf`, with what was measured of each
tokenizer/         as the text steps read it, to score this model on later nights' rows
groups.npy         the groups that it was trained on
rows.npy           the ids of the rows that it was trained on
learnt.parquet     their labels and their tokens' hashes, for `train.incremental`
questions.parquet  their questions, so that it is never judged on one of them
witnesses.json     reference losses: a few rows, with the losses that validation found for them
report.html        the evidence on which it was promoted
"""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from sft_core.base.digests import file_digest, source_version
from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.evaluation.exposure import QUESTIONS, trained_questions
from sft_core.evaluation.validation import ReferenceLosses, Validation
from sft_core.host.child import call_in_child
from sft_core.inference.jobs import Executor, ScoreJob, ScoreSettings, merged, score
from sft_core.inference.replicas import Replicas
from sft_core.model.files import champion_in, config_files, is_gone, pin_model
from sft_core.model.folder import (
    ADAPTER_CONFIG,
    CONFIGS,
    METADATA_FILE,
    ExportMetadata,
    add_tokenizer,
    is_multimodal,
    processor_files,
    record_base_model,
    without_missing_code,
)
from sft_core.model.spec import ROUNDING, ModelSpec
from sft_core.store import Do, Home, Part, Stats, Work
from sft_core.store.champions import Champion, champion_folder, intact_folder
from sft_core.store.exports import GGUF_FILE, GGUF_FOLDER, Ggufs
from sft_core.store.models import REFERENCE, ROW_LISTS, WEIGHT_FILES, Model, ModelPin
from sft_core.store.outputs import part_of
from sft_core.store.runs import PROMOTED_REPORT, REPORT
from sft_core.text.encoding import Encoded, Masked
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.token_rows import TokenWriter
from sft_core.text.turns import end_ids

REFERENCE_LOSSES = "witnesses.json"
FORMS = ("model", "merged", "adapter")
_CHECK_VERSION = "2"

Files = dict[str, Path | bytes]
"""A model's files by name: each is on disk, or is given as its content."""


def content_of(file: Path | bytes) -> bytes:
    return file if isinstance(file, bytes) else file.read_bytes()


def size_of(file: Path | bytes) -> int:
    return len(file) if isinstance(file, bytes) else file.stat().st_size


def content_digest(file: Path | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(file) if isinstance(file, bytes) else file_digest(file)


def export_validated(folder: Path, home: Home, validation: Validation, do: Do) -> None:
    """Write a champion's folder."""
    export(folder, validation.candidate)
    questions = trained_questions(home, validation.candidate, do)
    shutil.copy(questions.folder / QUESTIONS, folder)
    if validation.witnesses:  # The losses that the export must reproduce.
        validation.witnesses.save(folder / REFERENCE_LOSSES)
    if validation.report and validation.report.exists():
        promoted = validation.report.with_name(PROMOTED_REPORT)
        shutil.copy(promoted if promoted.exists() else validation.report, folder / REPORT)


def export(folder: Path, model: Model) -> None:
    shutil.copytree(model.folder, folder / "model")
    add_tokenizer(folder / "model", model.tokenizer.path)
    shutil.copytree(model.tokenizer.path, folder / "tokenizer")
    if model.reference:
        shutil.copytree(model.reference.path, folder / REFERENCE)
    for file in (file for name in ROW_LISTS for file in model.folder.parent.glob(name)):
        shutil.copy(file, folder)
    if model.is_adapter:
        record_base_model(folder / "model", model.base)
    else:
        for name, file in processor_files(model.base, model.folder / "config.json").items():
            shutil.copyfile(file, folder / "model" / name)
    files = {file.name: file for file in (folder / "model").iterdir()}
    for name in files.keys() & CONFIGS:
        files[name].write_bytes(without_missing_code(files[name], files))
    ExportMetadata.of(model, None if model.is_adapter else files.values()).save(
        folder / "model" / METADATA_FILE
    )


@dataclass(frozen=True)
class Form:
    """A champion's files in the form in which it is handed over: as it is stored, merged, or with
    its adapter's layers named as the base model's own class names them."""

    home: Home
    track: str
    champion: Champion
    recipe: Recipe
    """Of the run or command that publishes."""
    do: Do
    place: Path | None = None
    """The folder of a model that is laid out as a champion, but is none."""

    @property
    def is_merged(self) -> bool:
        return self.recipe.publish.merge and self.champion.recipe.lora.rank > 0

    @property
    def is_adapter(self) -> bool:
        return self.champion.recipe.lora.rank > 0 and not self.is_merged

    @property
    def folder(self) -> Path:
        """Its place beside the stored model, if it differs from that."""
        name = "merged" if self.is_merged else "adapter" if self.renamed else "model"
        return self._stored / name

    @cached_property
    def renamed(self) -> Part | None:
        """The adapter under its new names, if it was trained under a text-only class. Under the
        base model's own class it would do nothing."""
        if not self.is_adapter or is_gone(self._base):
            return None
        base = json.loads(config_files(self._base, with_code=False)[0].read_bytes())
        adapter = json.loads(self.stored_files[ADAPTER_CONFIG].read_bytes())
        trained_as = (adapter.get("auto_mapping") or {}).get("base_model_class")
        if not is_multimodal(base) or trained_as in (base.get("architectures") or ()):
            return None
        trust = self.champion.recipe.model.trust_remote_code
        config = config_files(self._base, with_code=trust)[0]
        version = source_version(("model/lora.py",), ("transformers",))
        inputs = {"adapter": part_of(self._stored, self.champion.files, "model")}
        settings = _RenameSettings(config=file_digest(config), trust=trust)
        work = Work("rename", version, _rename, settings, inputs, {"base": config.parent})
        output = self.do(work)
        return output.part("model", WEIGHT_FILES) if _RenameStats.of(output).renamed else None

    @property
    def stored_files(self) -> dict[str, Path]:
        """Not whatever else someone has put into the folder."""
        own = {self._stored / name for name in self.champion.files}
        return {
            name: path for name, path in _listing(self._stored / "model").items() if path in own
        }

    @cached_property
    def model(self) -> Model:
        folder = self.place or intact_folder(self.home, self.track, self.champion)
        return champion_in(folder, self.champion, self.do, self.recipe.model)

    @property
    def gguf_folder(self) -> Path:
        return self._stored / GGUF_FOLDER

    @property
    def ggufs(self) -> Ggufs | None:
        """Those that are stored with it, if the recipe wants any."""
        return Ggufs.at(self.gguf_folder / GGUF_FILE) if self.recipe.publish.gguf else None

    def gguf_files(self) -> Files:
        """Under the names that they have beside the model's own."""
        if not (ggufs := self.ggufs):
            return {}
        for name, digest in ggufs.files.items():
            if not (file := self.gguf_folder / name).exists() or file_digest(file) != digest:
                raise Failure(f"{file} is damaged. Delete its folder, and run again.")
        return {f"{GGUF_FOLDER}/{it}": self.gguf_folder / it for it in (*ggufs.files, GGUF_FILE)}

    def files(self, check: bool) -> Files:
        """All but the notes and GGUFs. With `check`, they are first loaded as anyone else would."""
        files, champion, metadata = self.stored_files, self.champion, None
        if self.renamed:
            metadata = ExportMetadata.of(
                champion, _listing(self.renamed.path).values(), files.values()
            )
            files |= _listing(self.renamed.path)
        if whole := self._checked_and_merged(check and REFERENCE_LOSSES in champion.files):
            files = {name: path for name, path in files.items() if not name.startswith("adapter_")}
            files |= _listing(whole.path)
            metadata = ExportMetadata.of(champion, files.values())
        changed: Files = (
            {METADATA_FILE: metadata.model_dump_json(indent=1).encode()} if metadata else {}
        )
        if whole:
            changed["config.json"] = without_missing_code(files["config.json"], files)
        if not self.is_adapter:
            files = processor_files(self._base, files["config.json"]) | files
        return {**files, **changed}

    def _checked_and_merged(self, check: bool) -> Part | None:
        if not (check or self.is_merged):
            return None
        champion, model = self.champion, self.model.but(trained=self.renamed or self.model.trained)
        spec = ModelSpec.of(self.home, model.scoring_recipe(self.recipe), model)
        with Replicas() as replicas:
            if check:
                exported = part_of(self._stored, champion.files, "model")
                losses = part_of(self._stored, champion.files, REFERENCE_LOSSES)
                self.do(
                    export_check_work(replicas, model, spec, exported, losses, not self.is_merged)
                )
            return merged(replicas, model, spec, self.do) if self.is_merged else None

    @property
    def _stored(self) -> Path:
        return self.place or champion_folder(self.home, self.track, self.champion.id)

    @cached_property
    def _base(self) -> ModelPin:
        has_moved = is_gone(self.champion.base) and Path(self.recipe.model.name).is_dir()
        return pin_model(self.recipe.model) if has_moved else self.champion.base


class _CheckSettings(Frozen):
    as_it_is: bool
    """Whether it is handed over unmerged. If not, an adapter may have a text-only class's names."""


class _CheckStats(Stats):
    loss_difference: float


def export_check_work(
    replicas: Replicas,
    model: Model,
    spec: ModelSpec,
    exported: Part,
    losses: Part,
    as_it_is: bool = True,
) -> Work:
    """The last check before an upload: the exported folder, loaded afresh, is the validated model.
    `losses` are the reference losses that it must reproduce."""
    inputs = {"exported": exported, "witnesses": losses, "tokenizer": model.tokenizer} | model.parts
    settings, how = _CheckSettings(as_it_is=as_it_is), {"executor": Executor.of(replicas, spec)}
    return Work("reload", _CHECK_VERSION, _check, settings, inputs, how, replicas.close)


def _check(
    settings: _CheckSettings,
    output: Path,
    exported: Path,
    witnesses: Path,
    tokenizer: Path,
    executor: Executor,
    **weights: Path,
) -> _CheckStats:
    known = ReferenceLosses.load(witnesses)
    spec = executor.spec(known.numerics, **weights).but(tokenizer=tokenizer)
    _check_tokenizer(spec, exported, known)
    job = ScoreJob(
        model=spec,
        work=output.parent,
        is_export=settings.as_it_is,
        settings=ScoreSettings(model=known.numerics, plain=True),
        rows=output / "rows",
    )
    return _check_losses(executor.replicas, job, known)


def _check_losses(replicas: Replicas, job: ScoreJob, known: ReferenceLosses) -> _CheckStats:
    with TokenWriter(job.rows, with_choices=False) as writer:
        for number, row in enumerate(known.rows):
            spans = ([(at, at + 1) for at in targets] for targets in row.targets)
            sequences = list(map(Masked, row.ids, spans))
            writer.add(number, number, -1, Encoded(sequences, 0, [], was_cut=False))
    scores, _ = score(replicas, job, max_replicas=1)
    expected, tokens = [row.loss for row in known.rows], int(scores.tokens.sum())
    difference = float((scores.loss - expected).abs().sum())
    if not difference <= 2 * ROUNDING[known.numerics.dtype] * (sum(expected) + tokens):
        got, wanted = scores.loss.sum() / tokens, sum(expected) / tokens
        raise _mismatch(f"its loss is {got:.4f}, where validation found {wanted:.4f}")
    return _CheckStats(loss_difference=difference / tokens)


def _check_tokenizer(spec: ModelSpec, exported: Path, known: ReferenceLosses) -> None:
    from transformers import AutoTokenizer, GenerationConfig

    trust = spec.runtime.trust_remote_code
    loaded = AutoTokenizer.from_pretrained(exported, trust_remote_code=trust)
    own = load_tokenizer(spec.tokenizer)
    for row in known.rows:
        text = own.decode(row.ids[-1], skip_special_tokens=False)
        bare = {"add_special_tokens": False}
        if loaded.encode(text, **bare) != own.encode(text, **bare).ids:
            raise _mismatch("its tokenizer gives other ids")
    if Profile.of(loaded, None).chat_template != Profile.read(spec.tokenizer).chat_template:
        raise _mismatch("it has another chat template")
    if GenerationConfig.from_pretrained(exported).eos_token_id != end_ids(spec.tokenizer):
        raise _mismatch("it would not stop at the trained end token")


def _mismatch(how: str) -> Failure:
    return Failure(f"The exported model is not the validated one: {how}. Nothing was uploaded.")


class _RenameSettings(Frozen):
    config: str
    """A digest of the base model's."""
    trust: bool


class _RenameStats(Stats):
    renamed: bool


def _rename(settings: _RenameSettings, output: Path, adapter: Path, base: Path) -> _RenameStats:
    (folder := output / "model").mkdir()
    paths = (each.absolute() for each in (base, adapter, folder))
    return _RenameStats(
        renamed=call_in_child(f"{__name__}:rename_in_child", settings.trust, *paths)
    )


def rename_in_child(trust: bool, base: Path, adapter: Path, output: Path) -> bool:
    from sft_core.model.loading import build_meta_model
    from sft_core.model.lora import save_renamed

    return save_renamed(build_meta_model(base, "float32", trust_remote_code=trust), adapter, output)


def _listing(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
