"""The banner at the top of a run's page in the Prefect UI."""

from prefect.server.schemas.states import State

from sft_core.base.frozen import Frozen
from sft_core.operations.fates import fate_of, notes_on, trial_note
from sft_core.store import Home
from sft_core.store.runs import Decision, RunRecord
from tasks.interruptions import CANCELLED


class Banner(Frozen):
    outcome: str
    """It decides the colour. Only `promoted`, and a sweep's `best`, are green."""
    headline: str
    reason: str | None = None
    """None hides the banner, where it would add nothing to Prefect's own state."""
    details: str = ""
    """What follows the first line of an error, such as sample rows. It may be scrolled."""
    note: str = ""
    """That the run is a trial, and what has become of its model."""
    has_report: bool = False


def failure_banner(headline: str, error: str) -> Banner:
    reason, _, details = error.partition("\n")
    return Banner(outcome="failed", headline=headline, reason=reason, details=details)


def run_banner(home: Home, record: RunRecord, state: State | None) -> Banner:
    """`state` is the run's in Prefect, which is ahead of the record after Pause or Retry."""
    outcome = record.outcome
    plain = Banner(outcome=outcome, headline=outcome.replace("-", " ").capitalize())
    if state and state.is_paused() and state.state_details.pause_reschedule:
        return _paused(state)
    if state and (state.is_scheduled() or state.is_pending()) and record.state == "failed":
        return plain
    if record.interrupted:
        return plain.but(reason=f"{_why_stopped(record, state)} {_way_on(record)}")
    if record.error:
        step = f" at {record.failed_step}" if record.failed_step else ""
        return failure_banner(f"Failed{step}", record.error).but(note=notes_on(home, record))
    if record.waiting:
        return plain.but(reason=f"For {record.waiting}.")
    if record.skipped_for:
        return plain.but(reason=f"Run {record.skipped_for[:8]} was still going.")
    if record.is_tuning and record.state == "completed":
        reason = "It was scored on tuning groups. It faced no gate, and is never promoted."
        return plain.but(headline="A sweep's trial", reason=reason)
    return _decided(home, record, record.decision, plain) if record.decision else plain


def _paused(state: State) -> Banner:
    reason = "Its processes end, and its checkpoints are kept. It resumes when you choose Resume"
    if timeout := state.state_details.pause_timeout:
        otherwise = "and else fails" if state.state_details.pause_key else "or by itself"
        reason += f", {otherwise} at {timeout.astimezone():%Y-%m-%d %H:%M %Z}"
    return Banner(outcome="paused", headline="Paused", reason=f"{reason}.")


def _why_stopped(record: RunRecord, state: State | None) -> str | None:
    """A paused run has no process that could record a Cancel."""
    return CANCELLED if state and state.is_cancelled() else record.error


def _way_on(record: RunRecord) -> str:
    if record.resumable_by:
        return "`sft serve` will resume it."
    return f"`sft resume {record.id[:8]}` goes on from its last checkpoint."


def _decided(home: Home, record: RunRecord, decision: Decision, banner: Banner) -> Banner:
    """The headline says where the model stands today, and the reason what the gate found."""
    reason = decision.reason.removeprefix(f"{banner.headline}: ")
    banner = banner.but(reason=reason[0].upper() + reason[1:], note=notes_on(home, record))
    if fate := fate_of(home, record):
        if fate.by_hand and not record.champion_moved:
            said = f"The gate said: {decision.reason}"
            banner = banner.but(outcome="promoted", headline="Promoted by hand", reason=said)
        if fate.now == "rolled-back" and decision.verdict != "rolled-back":
            banner = banner.but(outcome="rolled-back", headline="Rolled back")
        if fate.now == "replaced" and banner.outcome == "promoted":
            banner = banner.but(outcome="replaced", headline=f"{banner.headline}, since replaced")
    if trial_note(home, record):
        outcome = "trial" if banner.outcome == "promoted" else banner.outcome
        return banner.but(outcome=outcome, headline=f"Trial: {banner.headline}")
    return banner
