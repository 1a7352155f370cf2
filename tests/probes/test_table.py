"""`rank --from`, on files as spreadsheets and people save them."""

import pytest

from hpc_tune.core.errors import InputError
from tests.probes.fleets import flagged, ranked

PLAIN = """\
node,partition,gflops,step_ms
a1,cpu,1250.5,10.25
a2,cpu,1248,10.5
a3,cpu,980.25,10.3
a4,cpu,1255.75,10.1
a5,cpu,1251,10.2
"""
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")

SAME = {
    "semicolons and decimal commas": EUROPEAN.encode(),
    "thousands separators": EUROPEAN.replace(";12", ";1.2").encode(),
    "quoted thousands": PLAIN.replace("1248", '"1,248"').encode(),
    "spaced thousands": EUROPEAN.replace(";12", ";1\u202f2").encode(),
    "tabs in UTF-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "spaces": PLAIN.replace(",", "   ").encode(),
    "byte-order mark and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "title rows": f"Résultats par node, été;;;\n;;;\n{EUROPEAN}".encode("cp1252"),
    "separator hint": f"sep=;\n{EUROPEAN}".encode(),
    "other headers": PLAIN.replace("node", "Host").replace("step_ms", " Step (MS)").encode(),
    "empty rows and cells": f"{PLAIN},,,\n\nA1,,,n/a\n".encode(),
    "header again": (PLAIN + PLAIN.splitlines()[0]).encode(),
    "summary row": f"{PLAIN}Average,,1197.1,10.27\n".encode(),
    "index column": "".join(f"{i or ''},{x}\n" for i, x in enumerate(PLAIN.split())).encode(),
    "run number": "".join(f"{x},{i or 'Run'}\n" for i, x in enumerate(PLAIN.split())).encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, *args):
        path = tmp_path / "m.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ranked(path, *args)

    return read


@pytest.mark.parametrize("variant", SAME)
def test_spreadsheet_forms_give_the_same_ranking(read, variant):
    report = read(SAME[variant])
    assert report["nodes"] == read(PLAIN)["nodes"]
    assert flagged(report) == ["a3"]


@pytest.mark.parametrize("column", ["t_seconds", "t_ms", "t_us", "T (µs)"])
def test_times_are_known_by_their_names(read, column):
    assert read(f"node,{column}\na,2\nb,1\n")["nodes"][0]["node"] == "b"


def test_other_times_need_the_option_and_get_a_hint(read):
    text = "node,Wall Time\na,2\nb,1\n"
    assert "--lower-is-better wall_time" in read(text)["notes"][0]
    assert read(text, "--lower-is-better", "Wall Time")["nodes"][0]["node"] == "b"


def test_ignored_column_does_not_count(read):
    assert flagged(read(PLAIN, "--ignore", "gflops")) == []


def test_node_without_readings_is_unmeasured(read):
    report = read(PLAIN + "a6,cpu,,\na7,cpu,0,\n")
    assert [entry["node"] for entry in report["unmeasured"]] == ["a6", "a7"]
    assert len(report["nodes"]) == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        (b"PK\3\4...", "save it as CSV"),
        ("machine,flops\na,1\n", 'no header row with a "node" column'),
        ("node,flops\n", "no rows below the header"),
        ("node,remark\na,fine\n", "no column of measurements"),
        ("node,x,X\na,1,2\n", ':1: two columns are named "x"'),
        ("node,x\na,1\nb,fast\nc,2\n", ':3: x: "fast" is not a number'),
        ("node,x\na,1\nb,-2\n", ":3: x: -2 is neither"),
        ("node,x\na,1\n,2\n", ":3: readings without a node"),
        ("node,x\na,1,5\n", ":2: 3 cells under a header of 2"),
        ("node;x\na;1,5\nb;1.5\n", ":3: .* another decimal mark"),
        ("node;x\na;987\nb;1.234\n", ":3: .* decimal mark or a thousands separator"),
        ("node,class,x\na,p,1\na,q,1\n", ":3: a is in class"),
    ],
)
def test_unusable_file_gets_a_message_that_names_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_misspelt_column_gets_a_suggestion(read):
    with pytest.raises(InputError, match='did you mean "gflops"'):
        read(PLAIN, "--lower-is-better", "gflop")
