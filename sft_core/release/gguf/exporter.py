"""From a model to GGUF files that may be published, each piece as cached work.

A file is written, quantized, and then run by llama.cpp's own server. It must read the held-out
rows as the trained ids, and do as well on them as its original.
"""

import json
import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from sft_core.base.digests import digest_of, source_version
from sft_core.base.errors import BadInput, Failure, excerpt
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.config.settings.operations import GGUF_TYPES, UNQUANTIZED
from sft_core.evaluation.evaluate import EvalData
from sft_core.evaluation.fidelity import compare_export, texts_of
from sft_core.evaluation.scoring import Evaluator
from sft_core.host.child import call_in_child
from sft_core.host.processes import guarded, last_lines
from sft_core.inference.jobs import Executor, merged
from sft_core.inference.llama_server import (
    QUANTIZER,
    SERVER,
    LlamaServer,
    llama_cpp_version,
    program,
)
from sft_core.inference.replicas import ModelJob
from sft_core.model.spec import Numerics
from sft_core.release.export import Files, content_digest
from sft_core.release.gguf import weights
from sft_core.release.gguf.prompts import GgufPrompts
from sft_core.release.gguf.vocabulary import Vocabulary
from sft_core.store import Part, Stats, Work
from sft_core.store.exports import GGUF_FILE, GGUF_FOLDER, GgufFile, Ggufs
from sft_core.store.models import Model
from sft_core.store.trust import TRUST_FILE, scoring_settings, trust_settings
from sft_core.text.profile import load_tokenizer

log = logging.getLogger(__name__)

_TYPE_OF = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
# After a refusal, the first of these that is finer is suggested.
_NEXT_TO_TRY = ("Q4_K_M", "Q6_K", "Q8_0", "F16", "F32")
_AROUND_A_DIFFERENCE = 4


class GgufRefused(Failure):
    """A file is not the model that it was made from."""


class GgufSettings(Frozen):
    kind: str
    name: str
    options: dict[str, JsonValue]
    rows: str
    llama_cpp: str


class GgufStats(Stats):
    bytes: int


class _IdSettings(Frozen):
    options: dict[str, JsonValue]
    rows: str


class _IdStats(Stats):
    texts: int


def check_can_write(key: str, model: str, config: Path, tokenizer: Path) -> None:
    """For the model of this name. `key` is the setting or option that asks for a GGUF."""
    try:
        weights.architecture_of(json.loads(config.read_bytes()))
        Vocabulary(tokenizer)
    except BadInput as reason:
        raise BadInput(f"{key}: {model} cannot be made a GGUF, as {reason}.") from None


def check_programs(types: Sequence[str]) -> None:
    llama_cpp_version()
    if set(types) - set(UNQUANTIZED):
        program(QUANTIZER)


def lacks_ggufs(champion: Path, recipe: Recipe) -> bool:
    """Whether the recipe asks for other files than the champion in this folder has."""
    stored = Ggufs.at(champion / GGUF_FOLDER / GGUF_FILE)
    return bool(recipe.publish.gguf) and (stored and stored.asked_for) != _asked_for(recipe)


def _asked_for(recipe: Recipe) -> str:
    """A digest of the settings for which a champion's GGUF files are made again."""
    own = recipe.validation
    return digest_of([recipe.publish.gguf, trust_settings(own), scoring_settings(own)])


@dataclass(frozen=True)
class GgufExporter:
    evaluator: Evaluator
    suite: EvalData
    model: Model

    def export(self, types: Sequence[str]) -> tuple[Ggufs, Files]:
        """Without `types`, one in the model's own precision. Raises if any is refused."""
        model, prompts = self.model, GgufPrompts.of(self.model)
        files: Files = {}
        found: dict[str, GgufFile] = {}
        for kind in types or [_TYPE_OF[self.evaluator.spec(model).numerics.dtype]]:
            with self.evaluator.replicas:
                original = _in_float32(model) if kind == "F32" else model
                part = self._written(original, kind)
                found[kind] = own = self._validated(original, kind, part)
            files[own.name] = part.path / own.name
            modelfile = "Modelfile" if len(found) == 1 else f"Modelfile.{kind}"
            files[modelfile] = prompts.modelfile(own.name, model.recipe.data.max_length).encode()
            if trust := own.fidelity.trust:
                name = f"{Path(own.name).stem}.{TRUST_FILE}"
                files[name] = trust.model_dump_json(indent=1).encode()
        ggufs = Ggufs(
            model=model.id,
            asked_for=_asked_for(self.evaluator.recipe),
            llama_cpp=llama_cpp_version(),
            types=found,
            files={name: content_digest(file) for name, file in files.items()},
        )
        return ggufs, files | {GGUF_FILE: ggufs.model_dump_json(indent=1).encode()}

    def _written(self, model: Model, kind: str) -> Part:
        evaluator = self.evaluator
        whole = merged(evaluator.replicas, model, evaluator.spec(model), evaluator.do)
        evaluator.replicas.close()
        prompts = GgufPrompts.of(model)
        settings = GgufSettings(
            kind=kind,
            name=model.recipe.name,
            options=prompts.options,
            rows=prompts.kind,
            llama_cpp=llama_cpp_version(),
        )
        inputs = {"whole": whole, "tokenizer": model.tokenizer}
        return evaluator.do(Work("gguf", _version(), _write, settings, inputs)).part("model")

    def _validated(self, model: Model, kind: str, part: Part) -> GgufFile:
        evaluator, exported = self.evaluator, model.but(exported=part)
        spec, prompts = evaluator.spec(exported), GgufPrompts.of(model)
        assert spec.gguf
        rows = evaluator.texts(model, self.suite.held_out)
        inputs = {"file": part, "rows": rows, "tokenizer": model.tokenizer}
        settings = _IdSettings(options=prompts.options, rows=prompts.kind)
        how = {"executor": Executor.of(evaluator.replicas, spec)}
        close = evaluator.replicas.close
        evaluator.do(Work("gguf-ids", _version(), _check_ids, settings, inputs, how, close))
        fidelity, decision = compare_export(evaluator, self.suite, exported, f"{kind} file")
        if not (decision.promoted or fidelity.is_equal):
            raise GgufRefused(f"The {kind} GGUF is refused: {fidelity.finding}{_advice(kind)}")
        log.info("The %s GGUF passes: %s", kind, fidelity.finding)
        return GgufFile(name=spec.gguf.name, bytes=spec.gguf.stat().st_size, fidelity=fidelity)


def _in_float32(model: Model) -> Model:
    """In half precision, a merge would round some of the update away, and the original's own scores
    would be off by more than the file's."""
    return model.with_section("model", model.recipe.model.but(dtype="float32"))


def _advice(kind: str) -> str:
    finer = [each for each in _NEXT_TO_TRY if GGUF_TYPES.index(each) < GGUF_TYPES.index(kind)]
    if not finer:
        return " No type is finer, so llama.cpp computes this model otherwise."
    return f" {finer[0]} keeps more of the weights, and might pass."


def _version() -> str:
    return source_version(("release/gguf/*.py",), ("gguf",))


def _write(settings: GgufSettings, output: Path, whole: Path, tokenizer: Path) -> GgufStats:
    (folder := output.absolute() / "model").mkdir()
    file, is_quantized = folder / f"model-{settings.kind}.gguf", settings.kind not in UNQUANTIZED
    source = output.absolute() / "unquantized.gguf" if is_quantized else file
    prompts = GgufPrompts(tokenizer=tokenizer, options=settings.options, kind=settings.rows)
    log.info("Writing %s", file.name)
    arguments = prompts, None if is_quantized else settings.kind, settings.name, source
    call_in_child(f"{weights.__name__}:write_gguf", whole, *arguments)
    if is_quantized:
        _quantize(source, file, settings.kind)
        source.unlink()
    # The file's scores are kept under this folder's digest, and depend on the version too.
    (folder / "llama.cpp").write_text(settings.llama_cpp)
    return GgufStats(bytes=file.stat().st_size)


def _quantize(source: Path, file: Path, kind: str) -> None:
    log_file, command = source.with_name("log"), [program(QUANTIZER), str(source), str(file), kind]
    with guarded(command, {}, log_file) as process:
        process.wait()
    if not last_lines(log_file, 1).endswith("status 0"):  # The guard's last words.
        raise Failure(f"{QUANTIZER} cannot make a {kind} file:\n{last_lines(log_file, 6)}")
    log_file.unlink()


def _check_ids(
    settings: _IdSettings, output: Path, file: Path, rows: Path, tokenizer: Path, executor: Executor
) -> _IdStats:
    spec = executor.spec(Numerics(dtype="float32", quantize=None), file).but(tokenizer=tokenizer)
    prompts = GgufPrompts(tokenizer=tokenizer, options=settings.options, kind=settings.rows)
    job = _IdJob(model=spec, work=output.parent, rows=rows, prompts=prompts)
    return executor.replicas.run(job, max_replicas=1)[0]


class _IdJob(ModelJob):
    rows: Path
    prompts: GgufPrompts

    def run(self, engine: Any) -> _IdStats:
        server: LlamaServer = engine
        own, first = load_tokenizer(self.model.tokenizer), self.prompts.first_ids

        def check(what: str, ours: str, theirs: str) -> None:
            ids, found = (
                first + own.encode(ours, add_special_tokens=False).ids,
                server.tokenize(theirs),
            )
            if found == ids:
                return
            start = max(0, len(commonprefix([ids, found])) - 1)
            trained, read = (
                excerpt([own.decode([it], False) for it in each[start:][:_AROUND_A_DIFFERENCE]])
                for each in (ids, found)
            )
            is_composed = unicodedata.is_normalized("NFC", ours)
            remedy = "" if is_composed else " It cannot compose characters: put the data in NFC."
            raise GgufRefused(
                f"The GGUF is refused: {SERVER} gives {what} other token ids than the model was "
                f"trained on. It reads {read} where those have {trained}. No other type would "
                f"pass.{remedy}"
            )

        texts = texts_of(self.rows)
        for text in texts:
            check("a held-out row", text, text)
        for messages, prompt in self.prompts.conversations():
            check("the chat template's prompt", prompt, server.chat_prompt(messages))
        return _IdStats(texts=len(texts))
