"""Anyone's measurements, from a CSV file, as a survey."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from math import isfinite
from pathlib import Path

from hpc_tune.core.errors import InputError, suggest
from hpc_tune.probes.sheet import Sheet, column_key, is_empty, read_sheet
from hpc_tune.probes.survey import Node, Probe, Survey

_LABELS = ("node", "partition", "device", "class")
_TIME_UNITS = {"_seconds": "s", "_ms": "ms", "_us": "us"}
# Numbers that say which measurement a row is, and not how fast it was.
_COUNTER = re.compile(
    r"(.*_)?(id|index|rank|timestamp|date)|unnamed(_\d+)?"
    r"|(repeat|rep|run|trial|iteration|sample|row|job|seed)(_?(no|number|id))?"
)
_SOUNDS_LIKE_TIME = re.compile(r"(.*_)?((run|wall)?time|latency|duration|elapsed|secs?|ns)(_.*)?")
_SOUNDS_LIKE_RATE = re.compile(r"(.*_)?per_.*")
_SUMMARIES = {"total", "totals", "grand total", "sum", "average", "mean", "median"}


def read_survey(
    path: Path, lower_is_better: Sequence[str] = (), ignore: Sequence[str] = ()
) -> Survey:
    """One probe for each numeric column; rows of the same node and device are repeats."""
    sheet = read_sheet(path)
    survey = Survey(path.name)
    lower = _columns(sheet, lower_is_better, "--lower-is-better")
    ignored = _columns(sheet, ignore, "--ignore")
    values: dict[str, list[float | None]] = {}
    for column, cells in sheet.columns.items():
        if column in _LABELS or column in ignored:
            continue
        probe = _probe(column, column in lower)
        if _COUNTER.fullmatch(column) and column not in lower:
            survey.notes.append(f"Column {column} was left out: it numbers the rows.")
        elif sheet.is_numeric(column) or (probe.lower_is_better and not all(map(is_empty, cells))):
            survey.probes[column] = probe
            values[column] = _readings(sheet, column, survey.notes)
            if _misnamed(column, probe):
                survey.notes.append(
                    f"Column {column} was read as higher is faster. "
                    f"If it is a time, pass --lower-is-better {column}."
                )
        elif example := next((cell for cell in cells if not is_empty(cell)), None):
            survey.notes.append(
                f'Column {column} was left out: it holds text, such as "{example}".'
            )

    _fill(survey, sheet, values)
    for node in [node for node in survey.nodes.values() if not node.repeats]:
        survey.skip(node.name, node.partition, f"no readings in {path.name}")
        del survey.nodes[node.name]
    if not survey.nodes:
        raise InputError(
            f"{path}: no column of measurements among {', '.join(sheet.columns)}; "
            "add one of plain numbers above 0, with the unit in its header. "
            + " ".join(survey.notes)
        )
    return survey


def _columns(sheet: Sheet, names: Iterable[str], option: str) -> set[str]:
    """The columns that an option names, one at a time or with commas between them."""
    found = set()
    for name in names:
        for part in [name] if column_key(name) in sheet.columns else name.split(","):
            if column_key(part) not in sheet.columns:
                others = [column for column in sheet.columns if column not in _LABELS]
                raise InputError(
                    f'{sheet.path}: {option}: no column "{part}"; {suggest(part, others)}'
                )
            found.add(column_key(part))
    return found


def _probe(column: str, lower_is_better: bool) -> Probe:
    unit = next((u for suffix, u in _TIME_UNITS.items() if f"_{column}".endswith(suffix)), "")
    return Probe(unit, lower_is_better or bool(unit))


def _misnamed(column: str, probe: Probe) -> bool:
    return not (probe.lower_is_better or _SOUNDS_LIKE_RATE.fullmatch(column)) and bool(
        _SOUNDS_LIKE_TIME.fullmatch(column)
    )


def _readings(sheet: Sheet, column: str, notes: list[str]) -> list[float | None]:
    values = sheet.numbers(column)
    for row, value in enumerate(values):
        if value is not None and not (value >= 0 and isfinite(value)):
            raise InputError(
                f"{sheet.where(row)}: {column}: {value:g} is neither a speed nor a time; "
                f"leave the cell empty, or pass --ignore {column}"
            )
    if zeros := [row for row, value in enumerate(values) if value == 0]:
        notes.append(
            f"Column {column}: 0 was read as 'did not run' in {len(zeros)} of its rows, "
            f"first for {sheet.columns['node'][zeros[0]]} on line {sheet.lines[zeros[0]]}."
        )
    return [value or None for value in values]


def _fill(survey: Survey, sheet: Sheet, values: dict[str, list[float | None]]) -> None:
    blank = [""] * len(sheet.lines)
    spellings: dict[tuple[str, str], str] = {}
    labels = [
        [spellings.setdefault((label, c.lower()), c) for c in sheet.columns.get(label, blank)]
        for label in _LABELS
    ]
    for row, (name, partition, device, hardware) in enumerate(zip(*labels, strict=True)):
        found = {column: value for column in values if (value := values[column][row]) is not None}
        footnote = not found and (" " in name or not any(map(str.isalnum, name)))
        if footnote or name.lower().rstrip(":") in _SUMMARIES:
            survey.notes.append(f"Line {sheet.lines[row]} was left out: it is not a node's row.")
            continue
        if not name:
            raise InputError(f"{sheet.where(row)}: readings without a node; name it in every row")
        node = survey.node(name)
        node.partition = node.partition or ("" if is_empty(partition) else partition)
        _set_class(node, hardware, sheet, row)
        device = "" if is_empty(device) else re.sub(r"^(\d+)[.,]0+$", r"\1", device)
        for column, value in found.items():
            node.add(column, device, _kind(device), [value])


def _set_class(node: Node, hardware: str, sheet: Sheet, row: int) -> None:
    if is_empty(hardware):
        return
    if node.hardware not in ("", hardware):
        raise InputError(
            f'{sheet.where(row)}: {node.name} is in class "{hardware}" here and in '
            f'"{node.hardware}" above; give each node one class'
        )
    node.hardware = hardware


@cache
def _kind(device: str) -> str:
    """CPUs are compared with CPUs, a named model (`A100`, `v100:1`) with its like, else all."""
    if re.match(r"cpu|socket|host|core", device, re.IGNORECASE):
        return "cpu"
    model = re.search(
        r"(?<![a-z0-9])([a-z]|mi|gh|gb|rtx ?)\d{2,4}[a-z]?(?![a-z0-9])", device.lower()
    )
    return model[0] if model and len(device) < 32 else ""
