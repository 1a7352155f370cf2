"""The cells of a CSV file, however a spreadsheet or a person saved it."""

import codecs
import csv
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from hpc_tune.core.errors import InputError

_NODE_HEADERS = ("node", "node_name", "nodename", "hostname", "host")
_DELIMITERS = ",;\t|"
_EMPTY = {"", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "#n/a", "nan", "null", "none"}
_GROUPING = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_FORMS = {
    ".": re.compile(r"[+-]?(\d+\.?\d*|\.\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?)(e[+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d+,?\d*|,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)(e[+-]?\d+)?"),
}


@dataclass(frozen=True)
class Sheet:
    path: Path
    lines: list[int]  # where each row is in the file
    columns: dict[str, list[str]]  # by `column_key`; the nodes' is always "node"
    delimiter: str

    def where(self, row: int) -> str:
        return f"{self.path}:{self.lines[row]}"

    def is_numeric(self, column: str) -> bool:
        """Whether it holds measurements, perhaps with a mistake, and not text with a number."""
        cells = [cell for cell in self.columns[column] if not is_empty(cell)]
        return bool(cells) and 2 * sum(bool(_marks(cell)) for cell in cells) >= len(cells)

    def numbers(self, column: str) -> list[float | None]:
        """A column's values. Its decimal mark is the one that all of its cells agree with."""
        cells = self.columns[column]
        marks = {".", ","}
        for row, cell in enumerate(cells):
            if is_empty(cell):
                continue
            place, fits = f'{self.where(row)}: {column}: "{cell}"', _marks(cell)
            if not fits:
                raise InputError(
                    f"{place} is not a number; write a plain number or leave the cell empty, "
                    f"or pass --ignore {column}"
                )
            if not marks & fits:
                raise InputError(f"{place} has another decimal mark than the rows above; use one")
            marks &= fits
        mark = marks.pop() if len(marks) == 1 else self._likely_mark(column)
        thousands = "," if mark == "." else "."
        return [
            None if is_empty(c) else float(_plain(c).replace(thousands, "").replace(mark, "."))
            for c in cells
        ]

    def _likely_mark(self, column: str) -> str:
        """For a column in which every mark has three digits after it, as in 1.234."""
        cells = [cell for cell in self.columns[column] if not is_empty(cell)]
        marked = [cell for cell in cells if "." in cell or "," in cell]
        if not marked or (self.delimiter != ";" and "." in marked[0]):
            return "."
        decided = {
            mark
            for name, other in self.columns.items()
            if name != column and self.is_numeric(name)
            for cell in other
            if len(fits := _marks(cell)) == 1
            for mark in fits
        }
        if len(decided) == 1:
            return decided.pop()
        if len(marked) == len(cells):  # either reading gives the same ranking
            return "," if "," in marked[0] else "."
        raise InputError(
            f'{self.where(self.columns[column].index(marked[0]))}: {column}: "{marked[0]}" could '
            "have a decimal mark or a thousands separator; save the column without separators"
        )


def column_key(header: str) -> str:
    """`ResNet (ms)` and `resnet_ms` name the same column."""
    plain = unicodedata.normalize("NFKC", header).replace("\u03bcs", "us").lower()
    return re.sub(r"[\W_]+", "_", plain).strip("_")


def is_empty(cell: str) -> bool:
    return cell.lower() in _EMPTY


def read_sheet(path: Path) -> Sheet:
    """The table below the first row that has a `node` column."""
    text = _decode(path)
    delimiter, skipped = _find_header(path, text)
    reader = csv.reader(
        io.StringIO("\n".join(text[skipped:])), delimiter=delimiter, skipinitialspace=True
    )
    try:
        rows = [(skipped + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        line = skipped + reader.line_num
        raise InputError(f"{path}:{line}: {error}; look for an unclosed quote above") from None
    header = rows[0][1]
    keys = [column_key(cell) for cell in header]
    node = next(keys.index(name) for name in _NODE_HEADERS if name in keys)
    keys[node] = "node"
    for key in filter(None, keys):
        if keys.count(key) > 1:
            raise InputError(f'{path}:{skipped + 1}: two columns are named "{key}"; rename one')

    lines, body = [], []
    for line, row in rows[1:]:
        comment = bool(row) and row[0].startswith("#") and not any(row[1:])
        if not any(row) or comment or row == header:
            continue
        if any(row[len(keys) :]):
            raise InputError(
                f"{path}:{line}: {len(row)} cells under a header of {len(keys)}; "
                f'put quotes round values that hold "{delimiter}", such as decimal commas'
            )
        if len(row) > node and "\n" in row[node]:
            raise InputError(f"{path}:{line}: a node's name spans lines; close the quote above")
        lines.append(line)
        body.append(row + [""] * (len(keys) - len(row)))
    if not body:
        raise InputError(f"{path}: no rows below the header; add one for each measurement")
    columns = {key: [row[i] for row in body] for i, key in enumerate(keys) if key}
    return Sheet(path, lines, columns, delimiter)


def _decode(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name a CSV file of measurements") from None
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path}: a workbook or an archive, not text; save it as CSV")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    elif b"\0" in data[:2]:
        text = data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return re.split(r"\r\n|\r|\n", re.sub("[\ufeff\u200b\x1a]", "", text))


def _find_header(path: Path, text: list[str]) -> tuple[str, int]:
    for number, line in enumerate(text[:100]):
        for delimiter in _DELIMITERS + " ":
            row = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            keys = set(filter(None, map(column_key, row)))
            if len(keys) < 2 or keys.isdisjoint(_NODE_HEADERS):
                continue
            # A title may have the word in it too, but has no rows of as many cells below it.
            below = [other for other in text[number + 1 : number + 6] if other.strip()]
            if delimiter != " " or (
                below
                and not set(line + below[0]) & set(_DELIMITERS)
                and len(below[0].split()) == len(line.split())
            ):
                return delimiter, number
    first = next((line for line in text if line.strip()), None)
    found = "the file is empty" if first is None else f"it starts with {first[:60]!r}"
    raise InputError(
        f'{path}: no header row with a "node" column and a measurement ({found}); '
        "start the table with a line such as node,gflops,step_seconds"
    )


def _plain(cell: str) -> str:
    if cell.isascii() and " " not in cell and "'" not in cell:
        return cell.lower()
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").lstrip("'")
    return _GROUPING.sub("", text).lower()


def _marks(cell: str) -> set[str]:
    """The decimal marks with which this cell is a number."""
    text = _plain(cell)
    return {mark for mark, form in _FORMS.items() if form.fullmatch(text)}
