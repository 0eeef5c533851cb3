"""What a terminal shows of a run, from its record alone: its steps, its chief metrics, the gate's
decision, and the commands that may follow. It loads no library of data, so `sft show` is quick."""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from sft_core.reports.sections import Commands, Paragraph, Section, Styled, Table, Tone
from sft_core.store import Figures
from sft_core.store.runs import Metrics, Published, RunRecord, Slice, is_bound

_STATES: dict[Tone, tuple[str, ...]] = {
    "good": ("ran", "completed", "promoted", "run", "ok"),
    "warning": ("not-promoted", "depends", "warning", "cancelled"),
    "info": ("cached", "running", "waiting", "unchanged", "would-be-promoted"),
    "bad": ("failed", "crashed"),
    "faint": ("skipped",),
}
_TONES = {state: tone for tone, states in _STATES.items() for state in states}
_KINDS = {"full": "A full training", "incremental": "An incremental training"}
# The other metrics are in the validation report, and in --json.
_CHIEF_METRICS = (
    *("accuracy", "auroc", "best_of_n", "majority", "weighted_vote", "vote_gain", "vote_gain_low"),
    *("blind_accuracy", "junk", "swapped", "truncated", "restyled"),
    *("pass_rate", "loss", "perplexity", "mean_tokens", "cut_off"),
)


def run_report(record: RunRecord) -> Iterator[Section]:
    outcome = styled_state(record.outcome)
    yield Paragraph(("\n", Styled(record.recipe, bold=True), " ", outcome, f"  {record.id}"))
    steps = [(step.name, styled_state(step.status), f"{step.seconds:.1f}") for step in record.steps]
    if record.step:
        steps.append((record.step, outcome, record.waiting or ""))
    yield Table("Steps", ("step", "status", "seconds"), steps)
    yield from map(Paragraph, training_in_words(record))
    metrics, reference = record.metrics, record.reference
    if (decision := record.decision) and metrics and reference:
        is_compared = decision.comparisons and decision.verdict != "unchanged"
        against = decision.comparisons[0].against if is_compared else "reference"
        yield chief_metrics(metrics, reference, record.slices, decision.metric, against)
        yield from map(Paragraph, (decision.reason, *record.findings))
    elif record.is_trial and metrics:
        first = next(iter(metrics))
        yield chief_metrics(metrics, reference or {}, record.slices, first, "base model")
        yield Paragraph(
            "This is a sweep's trial. It was scored on tuning groups, and faced no gate."
        )
    if record.data and record.data.changes:
        yield Paragraph(f"Since the champion's data: {' '.join(record.data.changes)}")
    for name, path in (("Model", record.model), ("Report", record.report)):
        if path:
            missing = "" if path.exists() else " (missing: see keep.runs)"
            yield Paragraph(f"{name}: {path}{missing}")
    if record.published:
        yield Paragraph(where_published(record.published))
    yield Commands(follow_ups(record))


def mode_in_words(figures: Figures) -> str:
    """The kind of training and the reason for it, from the train step's figures."""
    kind = "The champion's training stands" if figures.get("new_rows") == 0 else None
    return f"{kind or _KINDS[figures['mode']]}, as {figures['mode_because']}"


def training_in_words(record: RunRecord) -> Iterator[str]:
    """With `train.incremental`: the mode, and the tokens trained beside a full training's."""
    own, refused = record.training, record.refused_increment
    if "full_tokens" not in own:
        return
    yield f"{mode_in_words(own)}."
    tokens, full, train = own["tokens"], own["full_tokens"], (record.settings or {})["train"]
    if own.get("new_rows"):
        caveat = " without train.patience" if train.get("patience") else ""
        yield (
            f"With a replay of {own['replayed_rows']:,} old rows, it took {tokens:,} tokens, or "
            f"{tokens / full:.0%} of a full training's {full:,}{caveat}."
        )
    elif refused:
        yield f"It took {tokens:,} tokens, and the increment {refused.figures['tokens']:,}."
    elif "new_rows" not in own:
        yield f"It took {tokens:,} tokens."


def styled_state(state: str) -> Styled:
    """The state of a run, a step or a check, in its colour."""
    return Styled("would be promoted" if state == "would-be-promoted" else state, _TONES[state])


def where_published(published: Published) -> str:
    places = (published.repo_id and f"{published.repo_id} at {published.commit}", published.to)
    return f"Published: {' and '.join(filter(None, places))}, tagged {published.tag}"


def chief_metrics(
    metrics: Metrics, reference: Metrics, slices: Sequence[Slice], gated: str, against: str
) -> Table:
    """Each slice is shown by `gated`, the metric that the gate judges on."""
    rows = [
        (name, value, reference.get(name, metrics.get(name.replace(".", ".base_"))))
        for name, value in metrics.items()
        if name == gated
        or name.rpartition(".")[2] in _CHIEF_METRICS
        or _is_a_benchmarks(name, reference)
        if not (name.startswith("sources.") and name.count(".") > 1)  # The slices show those.
    ]
    for each in slices:
        what = f"{each.column}={each.value}" if each.column else "all"
        metric = gated if gated in each.metrics else "loss_per_byte"  # Any rows have that.
        name = f"{metric}, {what}" + (f", against {each.label}" if each.label else "")
        rows.append((name, each.metrics[metric], each.reference[metric]))
    cells = [(name, *("–" if it is None else f"{it:.4g}" for it in both)) for name, *both in rows]
    return Table("Metrics", ("held out", "this model", against), cells)


def _is_a_benchmarks(metric: str, reference: Metrics) -> bool:
    return metric.startswith("benchmarks.") and metric in reference and not is_bound(metric)


def follow_ups(record: RunRecord) -> dict[str, str]:
    """The commands that someone who has seen a run's outcome is likely to want, by purpose."""
    run, gate = record.id[:8], record.gate
    if record.interrupted and not record.resumable_by:
        return {"To go on from its last checkpoint": f"sft resume {run}"}
    if not (gate and record.request) or record.state == "failed":
        return {}
    recipe = _recipe_and_options(record)
    if not gate.promoted or record.request.get("until") == "validate":
        return {
            "To try it": f"sft predict {recipe} --run {run} --input FILE",
            "To promote it by hand": f"sft promote {run}",
        }
    commands = {"To use it": f"sft predict {recipe} --input FILE"}
    if gate.verdict == "promoted" and gate.comparisons[0].against == "champion":
        commands["To undo this, while it is the champion"] = f"sft rollback {recipe}"
    return commands


def named_options(request: dict[str, Any]) -> list[str]:
    """A request as the words of a command, but for its overrides."""
    words = [request["recipe"], *(["--demo"] if request["demo"] else [])]
    for name in ("model", "data", "repo_id"):
        values = request[name] or []
        for value in [values] if isinstance(values, str) else values:
            words += [f"--{name.replace('_', '-')}", value]
    return words


def _recipe_and_options(record: RunRecord) -> str:
    """Only the options that decide the run's track, and where its champion is published."""
    request, words = record.request, named_options(record.request)
    for name, value in (request["overrides"] or {}).items():
        if name in ("name", "model", "data", "publish"):
            words += ["--set", f"{name}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(words)
