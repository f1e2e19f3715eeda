"""When a member may pause between reports. The collector and its clients go by the same rules."""

from trimtab_protos.native import collector as native

# How often a rank reports while nothing is happening, unless it is asked to pause.
USUAL_REPORT_SECONDS = 7.5
# A standstill is news from this length on, so that no pause delays the word of a hang.
NEWS_AFTER_SECONDS = 10.0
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


def seconds_between_profiles(pause_seconds: float) -> float:
    return max(_PROFILE_SECONDS, _PAUSES_FOR_EACH_PROFILE * pause_seconds)


def seconds_between_clock_settings(pause_seconds: float) -> float:
    """An exact clock matters only in a trace, and a trace ends the pause."""
    return max(_CLOCK_SECONDS, _PAUSES_FOR_EACH_CLOCK_SETTING * pause_seconds)
