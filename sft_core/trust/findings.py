"""The names of the metrics in a `Trust`, and what they come to in words."""

from scipy.special import expit

from sft_core.store.runs import Metrics
from sft_core.store.trust import Trust
from sft_core.trust.probes import PROBES

PREFIX = "probes"
MOST_JUNK = 0.02
"""A verifier that accepts a larger share of the junk is said to accept junk."""

TITLES = {
    "blind_accuracy": "Balanced accuracy of the blind baseline",
    "blind_gain": "Gain over the blind baseline",
    "blind_first_error_f1": "First-error F1 of the blind baseline",
    "blind_f1_gain": "Gain in F1 over the blind baseline",
    "prior": "Share of right solutions in use",
    "calibrated_error": "Calibration error once calibrated, across folds",
    "accept_precision": "Precision of accept",
    "accept_recall": "Recall of accept",
    "junk": "Junk that is accepted",
    "swapped": "Solutions to another question that are accepted",
    "truncated": "Solutions without their end that are accepted",
    "restyled": "Verdicts that change with the layout",
}


_NEGATIVES = {
    "junk": "the completions that solve nothing",
    "swapped": "the solutions to another question",
    "truncated": "those that are cut before their answer",
}


def _with_intervals(*names: str) -> tuple[str, ...]:
    return tuple(name + end for name in names for end in ("", "_low", "_high"))


BLIND_NAMES = (
    *("blind_accuracy", *_with_intervals("blind_gain")),
    *("blind_first_error_f1", *_with_intervals("blind_f1_gain")),
)
ACCEPT_NAMES = (*_with_intervals("accept_precision"), "accept_recall")
"""Only with `validation.precision`."""
PROBE_NAMES = _with_intervals(*(f"{PREFIX}.{probe}" for probe in PROBES))
NAMES = (*BLIND_NAMES, *PROBE_NAMES, "prior", "calibrated_error")


def findings(trust: Trust | None) -> tuple[str, ...]:
    """A few sentences for the top of a report or a card."""
    if not trust:
        return ()
    metrics = trust.metrics
    sentences = [_against_blind(metrics), _accepted(metrics), junk_warning(trust), _accept(trust)]
    for reason in dict.fromkeys(trust.absent.values()):
        names = [probe for probe, why in trust.absent.items() if why == reason]
        called = (
            "No probe applies" if len(names) == len(PROBES) else f"No {' or '.join(names)} probe"
        )
        sentences.append(f"{called}, as {reason}.")
    return tuple(filter(None, sentences))


def junk_warning(trust: Trust | None) -> str | None:
    if not trust or (share := trust.metrics.get(f"{PREFIX}.junk", 0)) <= MOST_JUNK:
        return None
    return (
        f"This verifier accepts junk ({share:.0%} of the probes), so a policy that it rewards may "
        "learn to write junk. Train it with data.junk, or with a larger share."
    )


def _accepted(metrics: Metrics) -> str | None:
    shares = [
        f"{metrics[name]:.0%} of {texts}"
        for probe, texts in _NEGATIVES.items()
        if (name := f"{PREFIX}.{probe}") in metrics
    ]
    return f"It accepts {'; '.join(shares)}." if shares else None


def _against_blind(metrics: Metrics) -> str | None:
    name, gain, clues = "blind_accuracy", "blind_gain", "lengths"
    if "blind_f1_gain" in metrics:
        name, gain, clues = "blind_first_error_f1", "blind_f1_gain", "places, lengths"
    if gain not in metrics:
        return None
    low, high = metrics[f"{gain}_low"], metrics[f"{gain}_high"]
    how = "beats" if low > 0 else "does not beat" if high < 0 else "is not shown to beat"
    return (
        f"It {how} the blind baseline, which gets {metrics[name]:.3f} from {clues}, "
        f"source and generator alone. Its lead is {metrics[gain]:+.3f} "
        f"({low:+.3f} to {high:+.3f})."
    )


def _accept(trust: Trust) -> str | None:
    if not trust.calibration or (precision := trust.calibration.precision) is None:
        return None
    wanted = (
        f"a precision of {precision:g} where {trust.metrics['prior']:.1%} of solutions are right"
    )
    if (threshold := trust.calibration.threshold) is None:
        return f"No threshold is shown to give {wanted}, so accept is always false."
    return (
        f"For {wanted}, accept needs a score of {expit(threshold):.4g}. Its recall is "
        f"{trust.metrics['accept_recall']:.3f}."
    )
