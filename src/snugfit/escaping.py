"""Names, paths and settings come from anywhere, and a terminal would obey the control codes in them."""

import re

# Control codes but the tab, marks that break or reverse a line, and the surrogates of a path that is not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """As one line, with such characters spelled as Python would."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
