"""A stored stack names the function, the file and the line, and never holds the source."""

import re

_SOURCE = re.compile(r"(:\d{1,9} in [^\s:]{1,400}): .*", re.DOTALL)


def frame_without_source(frame: str) -> str:
    """Turns FILE:LINE in FUNCTION: SOURCE into FILE:LINE in FUNCTION."""
    return _SOURCE.sub(r"\1", frame)


def sentence_without_source(sentence: str) -> str:
    """Drops the source from a sentence of a hang's evidence, which may end with a frame."""
    return _SOURCE.sub(r"\1.", sentence)
