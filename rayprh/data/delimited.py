"""Tables of delimited text, as NumPy, pandas, R and spreadsheets save it."""

import csv
import io
import re
import statistics
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rayprh.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

MAX_FILE_BYTES = 2**30
_DELIMITERS = "\t;,| "  # In order of precedence.
_INSPECTED_LINE_COUNT = 60
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|true|false", re.IGNORECASE)
_FORMATTED_NUMBER_PATTERN = re.compile(r"\W*\d[\d.,'\s]*(e[+-]?\d+)?\W*", re.IGNORECASE)
_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SUMMARY_PATTERN = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)


class DelimitedTable(NamedTuple):
    """The contents of a text file.

    Attributes:
        columns: (N,) numbers, booleans or text by name. A missing or invalid number is NaN.
        cells: The same columns before conversion, indexed by line number.
        has_header: If false, the names are the column indices "0", "1" and so on.
    """

    columns: dict[str, np.ndarray]
    cells: "pd.DataFrame"
    has_header: bool

    def describe_nan(self, name: str, allow_empty: bool = False) -> str | None:
        """Return an error message for the first NaN of the numeric column `name`, or None if it has none."""
        cells = self.cells[name]
        rows = np.flatnonzero(np.isnan(self.columns[name]) & ~(cells.isna().to_numpy() & allow_empty))
        if not len(rows):
            return None
        cell, line_number = cells.iloc[rows[0]], cells.index[rows[0]]
        value = repr(cell) if isinstance(cell, str) else "the missing value"
        return f"line {line_number}: {value} in column {name!r} is not a number such as -1.5e-3"


class _Record(NamedTuple):
    line_index: int
    cells: list[str]

    @property
    def numbers(self) -> list[str]:
        return list(filter(_NUMBER_PATTERN.fullmatch, self.cells))


class _Layout(NamedTuple):
    delimiter: str
    decimal_mark: str
    first_line_index: int  # Of the first data row.
    header: list[str] | None


def _parse_records(lines: list[str], delimiter: str) -> list[_Record]:
    """Return the non-empty records of `lines`. `numpy.savetxt` prefixes its header with "# "."""
    reader = csv.reader(
        (line.removeprefix("# ") for line in lines), delimiter=delimiter, skipinitialspace=True
    )
    records, line_index = [], 0
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            records.append(_Record(line_index, cells))
        line_index = reader.line_num
    return records


def _count_typical_numbers(records: list[_Record]) -> int:
    return statistics.median_high([len(record.numbers) for record in records] or [0])


def _is_numbered_header(record: _Record, next_record: _Record) -> bool:
    """Return whether the numbers of `record` are column indices, as in pandas' default header."""
    if len(record.numbers) < 2 or not all(map(str.isdigit, record.numbers)):
        return False
    column_indices = list(map(int, record.numbers))
    steps = {second - first for first, second in pairwise(column_indices)}
    is_float = [not number.lstrip("+-").isdigit() for number in next_record.numbers]
    if steps == {1} and column_indices[0] in (0, 1):  # A short row such as 0, 1 above other integers is data.
        return len(column_indices) > 3 or not record.cells[0] or any(is_float)
    return min(steps) > 0 and len(is_float) > 1 and all(is_float[-len(column_indices) :])


def _detect_decimal_mark(records: list[_Record]) -> str:
    numbers = [number for record in records for number in record.numbers]
    with_commas = [number for number in numbers if "," in number]
    if len(with_commas) <= sum("." in number for number in numbers):
        return "."
    if all(map(_THOUSANDS_PATTERN.fullmatch, with_commas)):
        raise InputError(
            f"the comma in {with_commas[0]!r} may be a decimal mark or a thousands separator; "
            "save the file with decimal points and no thousands separators"
        )
    return ","


def _count_names(cells: list[str]) -> int:
    return len(set(cells) - {""})


def _detect_layout(lines: list[str]) -> _Layout:
    """Find the delimiter that yields the most numbers per row, and skip the title lines above the table."""
    parses = {delimiter: _parse_records(lines, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(parses, key=lambda candidate: _count_typical_numbers(parses[candidate]))
    records = parses[delimiter]
    if not (number_count := _count_typical_numbers(records)):
        raise InputError("contains no rows of numbers; expected one sample per row, without units or symbols")
    start = next(index for index, record in enumerate(records) if 2 * len(record.numbers) > number_count)
    if start + 1 < len(records) and _is_numbered_header(records[start], records[start + 1]):
        start += 1
    previous = records[start - 1].cells if start else []
    if start > 1 and _count_names(records[start - 2].cells) > max(
        _count_names(previous), number_count - 1, 1
    ):
        previous = records[start - 2].cells  # The row below the header contains units.
    has_header = len(previous) >= number_count and 2 * sum(map(bool, previous)) > number_count
    if has_header and len(previous) == len(records[start].cells) - 1 and records[start].cells[-1]:
        previous = ["", *previous]  # R's write.table omits the name of the row index.
    header = previous if has_header else None
    return _Layout(delimiter, _detect_decimal_mark(records[start:]), records[start].line_index, header)


def _build_column_names(header: list[str] | None, column_count: int) -> list[str]:
    """Return unique names. As in pandas, a missing name becomes "Unnamed: INDEX"."""
    if header is None:
        return [str(column_index) for column_index in range(column_count)]
    counts: Counter[str] = Counter()
    names = []
    for column_index, name in enumerate([*header, *[""] * column_count][:column_count]):
        names.append(
            f"{name}.{counts[name]}" if name and counts[name] else name or f"Unnamed: {column_index}"
        )
        counts[name] += 1
    return names


def _convert_column(cells: "pd.Series", decimal_mark: str) -> np.ndarray:
    """Return numbers, with NaN for invalid cells, if half of `cells` resemble numbers; else text."""
    import pandas as pd

    if cells.dtype.kind in "fiub" and cells.count():
        return cells.to_numpy()
    text = cells.fillna("").astype(str).str.strip()
    if 2 * sum(bool(_FORMATTED_NUMBER_PATTERN.fullmatch(cell)) for cell in text) < max(1, cells.count()):
        return text.to_numpy(str)
    if decimal_mark == ",":
        text = text.str.translate(str.maketrans(",.", ".,"))
    return pd.to_numeric(text, errors="coerce").to_numpy()


def read_delimited_table(path: Path, text_names: re.Pattern[str] | None = None) -> DelimitedTable:
    """Read a UTF-8 table, skipping title lines and empty rows. Columns matching `text_names` are strings.

    Raises:
        InputError: The file is too large, is not UTF-8, has no numbers, or is ambiguous.
        OSError: The file cannot be read.
        ValueError: A row has more cells than the first.
    """
    import pandas as pd

    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"exceeds the limit of {MAX_FILE_BYTES // 2**30} GiB for text; save it as NPY")
    try:
        lines = path.read_text(encoding="utf-8-sig").replace("\N{MINUS SIGN}", "-").split("\n")
        layout = _detect_layout([line.strip(" ") + "\n" for line in lines[:_INSPECTED_LINE_COUNT]])
    except UnicodeDecodeError as error:
        raise InputError(f"is not UTF-8 text (byte {error.start}); save it as CSV UTF-8") from error
    except csv.Error as error:
        raise ValueError(str(error)) from error
    header = layout.header or []
    text_indices = [index for index, name in enumerate(header) if text_names and text_names.fullmatch(name)]
    # pandas would read a row of empty cells as NaN. Blanking it preserves the line numbers in errors.
    lines = [
        line if index >= layout.first_line_index and line.strip(layout.delimiter + ' "') else ""
        for index, line in enumerate(lines)
    ]
    cells = pd.read_csv(
        io.StringIO("\n".join(lines)),
        sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
        decimal=layout.decimal_mark,
        header=None,
        dtype=dict.fromkeys(text_indices, str),
        skipinitialspace=True,
        keep_default_na=False,
        na_values=["", "nan", "NaN"],
        low_memory=False,
    )
    line_numbers = [number for number, line in enumerate(lines, start=1) if line]
    cells.index = pd.Index(line_numbers[: len(cells)])
    cells.columns = pd.Index(_build_column_names(layout.header, cells.shape[1]))
    for cell in cells.iloc[-1]:
        if isinstance(cell, str) and _SUMMARY_PATTERN.fullmatch(cell.strip()):
            raise InputError(f"the last row is labeled {cell!r}, so it is not a sample; remove it")
    columns = {
        name: column.fillna("").str.strip().to_numpy(str)
        if column_index in text_indices
        else _convert_column(column, layout.decimal_mark)
        for column_index, (name, column) in enumerate(cells.items())
        if name in header or column.count()  # A trailing delimiter adds an unnamed, empty column.
    }
    numeric_names = [name for name, values in columns.items() if values.dtype.kind == "f"]
    if numeric_names:  # pandas pads a truncated row with NaN.
        expected_count = list(cells).index(numeric_names[-1]) + 1
        for number in cells.index[cells[numeric_names[-1]].isna()]:
            if (
                count := len(_parse_records([lines[number - 1]], layout.delimiter)[0].cells)
            ) < expected_count:
                raise InputError(f"line {number} has {count} values; expected {expected_count}")
    return DelimitedTable(columns, cells, layout.header is not None)
