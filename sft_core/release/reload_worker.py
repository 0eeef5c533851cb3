"""Loads an exported folder as its users will, and holds it to what validation saw."""

import numpy as np
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig

from sft_core.base.errors import Failure
from sft_core.host.workers import serve_job
from sft_core.model.loading import load_finished
from sft_core.model.paths import PlainPath
from sft_core.model.self_check import ROUNDING
from sft_core.release.export_check import ReloadJob
from sft_core.store.outputs import Figures
from sft_core.text.endings import end_ids
from sft_core.text.profile import Profile
from sft_core.text.token_rows import Tokens


def reload(job: ReloadJob) -> Figures:
    _check_tokenizer(job)
    model = load_finished(job)
    path = PlainPath(model)
    got = expected = difference = tokens = 0.0
    for row in job.witnesses.rows:
        pairs = zip(row.ids, row.targets, strict=True)
        sequences = [Tokens(np.array(ids, np.int32), np.array(targets)) for ids, targets in pairs]
        loss = sum(float(path.losses([sequence])[0].sum()) for sequence in sequences)
        got += loss
        expected += row.loss
        difference += abs(loss - row.loss)
        tokens += sum(map(len, row.targets))
    if not difference <= 2 * ROUNDING[model.dtype] * (expected + tokens):
        raise _unlike(
            f"its loss is {got / tokens:.4f}, where validation found {expected / tokens:.4f}"
        )
    return {"loss_difference": difference / tokens}


def _check_tokenizer(job: ReloadJob) -> None:
    loaded = AutoTokenizer.from_pretrained(
        job.exported, trust_remote_code=job.runtime.trust_remote_code
    )
    own = Tokenizer.from_file(str(job.tokenizer / "tokenizer.json"))
    own.no_truncation()
    for row in job.witnesses.rows:
        text = own.decode(row.ids[-1], skip_special_tokens=False)
        bare = {"add_special_tokens": False}
        if loaded.encode(text, **bare) != own.encode(text, **bare).ids:
            raise _unlike("its tokenizer gives other ids")
    if Profile.of(loaded, None).chat_template != Profile.read(job.tokenizer).chat_template:
        raise _unlike("it has another chat template")
    if GenerationConfig.from_pretrained(job.exported).eos_token_id != end_ids(job.tokenizer):
        raise _unlike("it would not stop at the trained end token")


def _unlike(how: str) -> Failure:
    return Failure(f"The exported model is not the validated one: {how}. Nothing was uploaded.")


if __name__ == "__main__":
    serve_job(ReloadJob, reload)
