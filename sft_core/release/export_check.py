"""The last check before an upload: the exported folder, loaded afresh, is the validated model."""

from pathlib import Path

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.evaluation.validation import ReferenceLosses
from sft_core.inference.pool import EnginePool
from sft_core.inference.scoring import ScoreJob, score
from sft_core.model.spec import ROUNDING, ModelSpec
from sft_core.store import Figures, Part, Work
from sft_core.store.models import Model
from sft_core.text.encoding import Encoded, Masked
from sft_core.text.endings import end_ids
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.token_rows import TokenWriter

REFERENCE_LOSSES = "witnesses.json"
_VERSION = "2"


class _Settings(Frozen):
    as_it_is: bool


def export_check_work(
    engines: EnginePool,
    model: Model,
    spec: ModelSpec,
    exported: Part,
    losses: Part,
    as_it_is: bool = True,
) -> Work:
    """Unless it is handed over `as_it_is`, an adapter may have a text-only class's names."""

    def check(_settings: Frozen, output: Path, **_inputs: Path) -> Figures:
        known = ReferenceLosses.load(losses.path)
        _check_tokenizer(spec, exported.path, known)
        job = ScoreJob(model=spec.but(numerics=known.numerics), rows=output / "rows", plain=True)
        return _check_losses(engines, job.but(work=output.parent, is_export=as_it_is), known)

    settings = _Settings(as_it_is=as_it_is)
    inputs = {"exported": exported, "witnesses": losses, "tokenizer": model.tokenizer}
    return Work("reload", _VERSION, check, settings, inputs | model.parts, {}, engines.close)


def _check_losses(engines: EnginePool, job: ScoreJob, known: ReferenceLosses) -> Figures:
    with TokenWriter(job.rows, with_choices=False) as writer:
        for number, row in enumerate(known.rows):
            spans = ([(at, at + 1) for at in targets] for targets in row.targets)
            sequences = list(map(Masked, row.ids, spans))
            writer.add(number, number, -1, Encoded(sequences, 0, [], was_cut=False))
    scores, _ = score(engines, job, max_replicas=1)
    expected, tokens = [row.loss for row in known.rows], int(scores.tokens.sum())
    difference = float((scores.loss - expected).abs().sum())
    if not difference <= 2 * ROUNDING[known.numerics.dtype] * (sum(expected) + tokens):
        got, wanted = scores.loss.sum() / tokens, sum(expected) / tokens
        raise _mismatch(f"its loss is {got:.4f}, where validation found {wanted:.4f}")
    return {"loss_difference": difference / tokens}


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
