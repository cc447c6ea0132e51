"""Prints the result of a search for a fix."""

from collections import Counter

from fabula.bus.display import pluralize
from fabula.cli.numbers import format_number
from fabula.cli.terminal import format_line, format_message, print_line, print_note, print_table
from fabula.lab.experiments.fix_results import Fix, FixCandidate, PassingCheck
from fabula.lab.experiments.wording import format_estimate, format_reasons, format_value

_HEADLINES = {
    "confirmed": "Fix confirmed",
    "not_confirmed": "No fix confirmed",
    "harms_others": "No fix confirmed, because the best candidate harms other episodes",
    "none_found": "No fix found",
}
_MAX_CHANGE_CHARACTERS, _MAX_NOTE_CHARACTERS = 90, 300


def print_fix(fix: Fix, on: str) -> None:
    print()
    if fix.diagnosis:
        print(format_line(f"Diagnosis by {fix.model}, unverified: {fix.diagnosis}", 2 * _MAX_NOTE_CHARACTERS))
    if fix.candidates:
        rows = [_format_row(number, candidate) for number, candidate in enumerate(fix.candidates, 1)]
        print_table(["#", "SCOPE", "SCREENING", "FORKS", "FRESH EFFECT", "STATUS", "CHANGE"], rows)
    for number, candidate in enumerate(fix.candidates, 1):
        is_harmful_rival = candidate.status == "harms_others" and candidate.interventions != fix.interventions
        if reason := candidate.passing.note if candidate.passing and is_harmful_rival else candidate.reason:
            print(f"Candidate {number}: {format_message(reason, _MAX_NOTE_CHARACTERS)}")
    if fix.status == "confirmed":
        _print_confirmed_fix(fix, on)
    else:
        print(f"{_HEADLINES[fix.status]}: {format_message(fix.note)}.")
    if fix.stand_in:
        print("The offline stand-in proposed the candidates, so their text is random.")
    if fix.file:
        print_note(f"Wrote {fix.file}. Give it to `fork` or `effect` as --do, or to `compare` as the candidate.")
    elif fix.status == "confirmed":
        print_note("To save it, run again with --fix-out FILE, which reuses the calls.")


def _print_confirmed_fix(fix: Fix, on: str) -> None:
    candidate = next(candidate for candidate in fix.candidates if candidate.status == "confirmed")
    assert candidate.confirmation and fix.passing
    result = candidate.confirmation
    print_line(
        f"{_HEADLINES[fix.status]}{', for this episode only' * (fix.scope == 'episode')}: {candidate.description}"
    )
    means = f"from {format_value(result.control_mean)} to {format_value(result.treated_mean)}"
    print_line(
        f"Effect on {on}: {format_estimate(result)} at 95%, {means}, on {pluralize(result.samples, 'fresh pair')}."
    )
    _print_passing_check(fix.passing)


def _print_passing_check(check: PassingCheck) -> None:
    print_line(f"{check.note[0].upper()}{check.note[1:]}.")
    if check.skipped:
        reasons = format_message(format_reasons(Counter(check.skipped.values())))
        print(f"Left out of that check: {pluralize(len(check.skipped), 'episode')}, with {reasons}.")
    if check.status == "no_episodes":
        print_note("To check it, record other tasks (with {task} in a command), or give episodes with --passing.")


def _format_row(number: int, candidate: FixCandidate) -> list[str]:
    return [
        str(number),
        candidate.scope,
        format_number(candidate.score),
        str(len(candidate.forks)),
        format_estimate(candidate.confirmation) if candidate.confirmation else "-",
        candidate.status.replace("_", " "),
        format_line(candidate.description, _MAX_CHANGE_CHARACTERS),
    ]
