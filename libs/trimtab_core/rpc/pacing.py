"""When a member may pause between reports. The collector and its clients go by the same rules."""

from trimtab_protos.native import collector as native

# How often a rank reports while nothing is happening, unless it is asked to pause.
USUAL_REPORT_SECONDS = 7.5
# A standstill is news from this length on, so that no pause delays the word of a hang.
NEWS_AFTER_SECONDS = 10.0
# The longest that a member stays away after an overloaded collector has refused its report.
LONGEST_BACKOFF_SECONDS = 45.0
# The same after any other failure, unless the member's last pause was longer.
_USUAL_BACKOFF_SECONDS = 4.0
_PROFILE_SECONDS = 60.0
_PAUSES_FOR_EACH_PROFILE = 10
_CLOCK_SECONDS = 300.0
_PAUSES_FOR_EACH_CLOCK_SETTING = 120


def has_news(report: native.ReportRequest) -> bool:
    """Whether the sender is being traced or may hang, and so must not pause."""
    stall, standstill = report.status.stall, report.standstill
    still = max(standstill.seconds, standstill.line_seconds) if standstill.ranks else 0.0
    longest = max(still, stall.inactive_seconds, stall.still_seconds)
    return bool(report.batch.spans.label) or longest >= NEWS_AFTER_SECONDS


def backoff_after(before: float, last_pause_seconds: float, *, was_refused: bool) -> float:
    """The bound on the wait after a failed report, given the bound after the one `before` it."""
    if was_refused:
        # Members that came back sooner than those that were served would add to the overload.
        seconds = max(2 * before, 1.5 * last_pause_seconds, USUAL_REPORT_SECONDS)
    else:
        longest = max(last_pause_seconds, _USUAL_BACKOFF_SECONDS)
        seconds = min(max(2 * before, last_pause_seconds / 2, 1.0), longest)
    return min(seconds, LONGEST_BACKOFF_SECONDS)


def seconds_between_profiles(pause_seconds: float) -> float:
    return max(_PROFILE_SECONDS, _PAUSES_FOR_EACH_PROFILE * pause_seconds)


def seconds_between_clock_settings(pause_seconds: float) -> float:
    """An exact clock matters only in a trace, and a trace ends the pause."""
    return max(_CLOCK_SECONDS, _PAUSES_FOR_EACH_CLOCK_SETTING * pause_seconds)
