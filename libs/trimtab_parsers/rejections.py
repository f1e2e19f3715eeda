"""The lines with which benchmarks reject their own run, often while they exit with 0.

They hold whichever parser reads the log, so each pattern is one that only its tool prints.
"""

import re

_REJECTIONS = [
    (mark, re.compile(pattern), reason)
    for mark, pattern, reason in (
        ("FAILED", r"\|\|Ax-b\|\|.{0,200}FAILED", "HPL's residual check failed"),
        (
            "failed residual",
            r"(?<![0-9])[1-9][0-9]{0,9} tests completed and failed residual checks",
            "HPL's residual check failed",
        ),
        (
            "ERROR",
            r"ERROR! (?:(?:list|matrix|state) crc|Must execute for at least).{0,60}"
            r"|ERROR: ee_\w{1,10} is not a.{0,60}",
            "CoreMark found errors",
        ),
        ("VALIDATION", r"DATA VALIDATION ERROR.{0,100}", "OSU's validation failed"),
        ("Audit check", r"Audit check.{0,40}FAIL.{0,100}", "TPC-C's audit failed"),
        (
            "stress-ng:",
            r"stress-ng: (?:fail:|.{0,60}(?:unsuccessful run|\] failed: [1-9]|untrustworthy: [1-9]"
            r"|data is compromised)|.{0,120}metrics (?:are|may be) untrustworthy).{0,100}",
            "stress-ng reports a failure",
        ),
        (
            "err=",
            r"\(groupid=[0-9]{1,9}, jobs=[0-9]{1,9}\): err= ?[1-9].{0,150}",
            "a job of fio's ended with an error",
        ),
    )
]
_LOADGEN = re.compile(
    r"Result is ?: (?P<result>INVALID|VALID)"
    r"|(?:Performance constraints|Min duration|Min queries|Early stopping) satisfied ?: NO"
)
_LOADGEN_REASON = "LoadGen calls the result INVALID"
_LONGEST_REASON = 300


def rejection(text: str, so_far: str = "") -> str:
    """Why the run is invalid, or nothing. For a log in pieces, pass the last answer back."""
    if "Result is" in text or "satisfied" in text:
        for line in _LOADGEN.finditer(text):
            is_ours = so_far.startswith(_LOADGEN_REASON)
            # Of LoadGen's several summaries the last is read, so only its verdict counts.
            if line["result"] and (is_ours or not so_far):
                so_far = _LOADGEN_REASON if line["result"] == "INVALID" else ""
            elif is_ours:
                so_far = f"{so_far}; {line[0]}"[:_LONGEST_REASON]
    for mark, pattern, reason in _REJECTIONS:
        if not so_far and mark in text and (found := pattern.search(text)):
            return f"{reason}: {' '.join(found[0].split())}"
    return so_far
