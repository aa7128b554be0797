"""Number formatting, and escaping of user-supplied names for LaTeX and CSV."""

import math
import re
from collections.abc import Iterable

import pandas as pd

MISSING = "-"
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
# pdflatex fails on a character that its default font encoding lacks.
_UNSUPPORTED_IN_LATEX = re.compile("[^ -~\xc0-\xcf\xd1-\xdd\xdf-\xef\xf1-\xfd]")
_MINUS_SIGN = re.compile(r"(?<![\w.)])-(?=\d)")
_SPREADSHEET_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def format_number(value: float, format_spec: str = ".2f") -> str:
    """Return `value` without a negative zero, or `MISSING` for NaN."""
    return MISSING if math.isnan(value) else format(value, f"z{format_spec}")


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 seed" or "3 seeds"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[str]) -> str:
    """Return, for example, "a, b and c"."""
    *leading, last = names
    return f"{', '.join(leading)} and {last}" if leading else last


def replace_unprintable(text: str) -> str:
    """Return `text` with a space for each line break or control character."""
    return "".join(character if character.isprintable() else " " for character in text)


def truncate_middle(text: str, max_length: int) -> str:
    """Return `text` within `max_length` characters. Keeps head and tail, since similar names differ there."""
    text, half_length = replace_unprintable(text), max(1, (max_length - 1) // 2)
    return text if len(text) <= max_length else f"{text[:half_length]}…{text[-half_length:]}"


def escape_latex(text: str) -> str:
    """Return LaTeX source that prints `text` on one line. Unsupported characters print as U+XXXX."""
    # After a line break, a leading bracket or star would be parsed as its argument.
    prefix = "{}" if text.lstrip().startswith(("[", "*")) else ""
    text = _UNSUPPORTED_IN_LATEX.sub(lambda match: f"U+{ord(match[0]):04X}", replace_unprintable(text))
    return prefix + _MINUS_SIGN.sub("$-$", text.translate(_LATEX_ESCAPES))


def _escape_csv_value(value: object) -> object:
    if not isinstance(value, str):
        return value
    return ("'" if _SPREADSHEET_FORMULA.match(value) else "") + replace_unprintable(value)


def serialize_csv(frame: pd.DataFrame) -> bytes:
    """Return `frame` as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    escaped = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        if any(
            isinstance(value, str) and _escape_csv_value(value) != value for value in frame[name].unique()
        ):
            escaped[name] = frame[name].map(_escape_csv_value)
    return escaped.to_csv(index=False, float_format="%.6g", lineterminator="\n").encode()
