"""A stored stack names the function, the file and the line, and never holds the source."""

import re

from trimtab_core.frames import PYTHON, Frame

INSTALLED = re.compile(r"/(site|dist)-packages/|/\.cache/|/torchinductor_")
_STANDARD_LIBRARY = re.compile(r"^<(?!string>|stdin>|ipython)|/lib(64)?/python3\.\d+t?/")
_FRAME = re.compile(r"(.*):(\d{1,9}) in (.*)", re.DOTALL)
_SOURCE = re.compile(r"(:\d{1,9} in [^\s:]{1,400}): .*", re.DOTALL)


def frame_without_source(frame: str) -> str:
    """Turns FILE:LINE in FUNCTION: SOURCE into FILE:LINE in FUNCTION."""
    return _SOURCE.sub(r"\1", frame)


def sentence_without_source(sentence: str) -> str:
    """Drops the source from a sentence of a hang's evidence, which may end with a frame."""
    return _SOURCE.sub(r"\1.", sentence)


def parse_frame(text: str) -> Frame:
    """Reads FILE:LINE in FUNCTION. Any other text is taken for a function's name."""
    parts = _FRAME.fullmatch(text)
    file, line, function = parts.groups() if parts else ("", "0", text)
    return Frame(function, file, int(line), library_of(file), function)


def library_of(file: str) -> str:
    """The package that a file of some other Python's is in. Empty for the user's own."""
    if installed := INSTALLED.search(file):
        return file[installed.end() :].partition("/")[0] or PYTHON
    return PYTHON if _STANDARD_LIBRARY.search(file) else ""
