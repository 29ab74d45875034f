"""Matrix files, R's write.table output, stacked tables and spreadsheet cells."""

import os
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import tensornormal as tn

pytest.importorskip("pyarrow")
openpyxl = pytest.importorskip("openpyxl")

MATRIX_DIMS = ["emission", "excitation"]
MATRIX_ROWS = [[None, 245, 240], [302.5, 1.5, 2.5], [300.5, 3.5, 4.5]]


@pytest.fixture
def write_text(tmp_path):
    def write_file(text):
        (tmp_path / "table.txt").write_text(text)
        return tmp_path / "table.txt"

    return write_file


@pytest.fixture
def write_workbook(tmp_path):
    def write_file(**sheets):
        workbook = openpyxl.Workbook(write_only=True)
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        workbook.save(tmp_path / "table.xlsx")
        return tmp_path / "table.xlsx"

    return write_file


def assert_matrix(data):
    assert data.dims == tuple(MATRIX_DIMS)
    assert_array_equal(data.emission, [300.5, 302.5])
    assert_array_equal(data.excitation, [240, 245])
    assert_array_equal(data, [[4.5, 3.5], [2.5, 1.5]])


@pytest.mark.parametrize(
    "text",
    [
        ",245,240\n302.5,1.5,2.5\n300.5,3.5,4.5\n",
        ",245,240,\n302.5,1.5,2.5,\n300.5,3.5,4.5,\n",
        "Scan of the first sample\n\n\t245\t240\n302.5\t1.5\t2.5\n300.5\t3.5\t4.5\n",
        ";245;240\n302,5;1,5;2,5\n300,5;3,5;4,5\n",
        '"245" "240"\n"302.5" 1.5 2.5\n"300.5" 3.5 4.5\n',
        '"" "245" "240"\n"302.5" 1.5 2.5\n"300.5" 3.5 4.5\n',
    ],
)
def test_dims_names_matrix_rows_and_columns(write_text, text):
    assert_matrix(tn.read(write_text(text), MATRIX_DIMS))


def test_read_selects_matrix_sheet(write_workbook):
    path = write_workbook(About=[["Notes"], ["none"]], Scan=[["Title"], [], *MATRIX_ROWS])
    assert_matrix(tn.read(path, MATRIX_DIMS))
    path = write_workbook(First=[[None, 1], [2, 3]], Second=MATRIX_ROWS)
    assert_matrix(tn.read(path, MATRIX_DIMS, "Second"))


def test_matrix_keeps_all_columns(write_text):
    data = tn.read(write_text(",NO,CO,O3\na,1,,5\nb,2,,6\nc,3,,8\n"), ["site", "gas"])
    assert_array_equal(data.gas, ["NO", "CO", "O3"])
    assert_array_equal(data[0], [1, np.nan, 5])
    assert_array_equal(tn.read(write_text(",240\n1,5\n2,6\n"), MATRIX_DIMS).excitation, [240])


@pytest.mark.parametrize(
    ("text", "dims", "message"),
    [
        (",site,day,level\n0,a,1,5\n1,b,1,6\n", ["site", "date"], "no column 'date'"),
        (",site,day,level\n0,a,1,5\n1,b,1,6\n", ["station", "date"], "column 'site'"),
        ("site,day,level\n,d,m\n1,1,5\n", ["station", "date"], "no column 'station'"),
    ],
)
def test_long_table_with_wrong_dims_is_not_read_as_matrix(write_text, text, dims, message):
    with pytest.raises(tn.InputError, match=message):
        tn.read(write_text(text), dims)


@pytest.mark.skipif("TENSORNORMAL_DATA" not in os.environ, reason="TENSORNORMAL_DATA is not set")
def test_real_fluorescence_matrix():
    path = Path(os.environ["TENSORNORMAL_DATA"], "as_saved", "eem", "d423sf.csv")
    data, expected = tn.read(path, MATRIX_DIMS), pd.read_csv(path, index_col=0)
    np.testing.assert_allclose(data, expected, rtol=1e-14)
    assert_array_equal(data.emission, expected.index)
    assert_array_equal(data.excitation, expected.columns.astype(int))


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_read_r_write_table_output(write_text, separator):
    text = '"site"|"day"|"level"\n"7"|"New York"|1|1.5\n"3"|"New York"|2|NA\n"9"|"Oslo"|1|3.5\n'
    path = write_text(text.replace("|", separator))
    data = tn.read(path, ["site", "day"])
    assert_array_equal(data.site, ["New York", "Oslo"])
    assert_array_equal(data, [[1.5, np.nan], [3.5, np.nan]])
    assert_array_equal(tn.read(path, "row.names", "day"), [2, 1, 1])


def test_read_space_separated_table(write_text):
    assert_array_equal(tn.read(write_text("site level\na 1.5\nb 2\n"), "site"), [1.5, 2])


def test_title_is_not_parsed_as_space_separated_header(write_text):
    path = write_text("Mean level at each site in spring\nsite,level\na,1.5\nb,2\n")
    assert_array_equal(tn.read(path, "site"), [1.5, 2])


@pytest.mark.parametrize("text", ["site level\n1 a 1.5\n2 b 2\n", "site,level\na,1,5\nb,2,5\n"])
def test_read_rejects_unquoted_extra_field(write_text, text):
    with pytest.raises(tn.InputError, match=r"3 fields.*write\.table"):
        tn.read(write_text(text), "site")


@pytest.mark.parametrize(
    ("text", "dims"),
    [
        ("key,x\na,1\nb,2\nkey,x\nc,3\n", "key"),
        ("key,x\na,1\nb,2\n\nkey,y\na,3\n", "key"),
        ("key,250,260\na,1,2\n\nkey,250,260\nb,3,4\n", "key"),
        ("key,x\na,1\n\nkey,x,y\nb,3,4\n", "key"),
        ("key,x,y\na,1,2\n\nSecond run\nkey,x\nb,3\n", "key"),
        ("key,x\na,1\nb,2\n\nsite,depth,level\nc,3,4\n", "key"),
        ("key,x\na,1\nb,2\n,\nsite,depth\nc,3\n", "key"),
        pytest.param("key,x\n" + "a,1\n" * 2000 + "\nkey,x,y\nb,3,4\n", "key", id="long"),
        (",240,245\n300,1,2\n\n,240,245\n300,3,4\n", MATRIX_DIMS),
        (",240,245\n300,1,2\n\n,240,245,250\n300,3,4,5\n", MATRIX_DIMS),
    ],
)
def test_read_rejects_stacked_tables(write_text, text, dims):
    with pytest.raises(tn.InputError, match="several tables"):
        tn.read(write_text(text), dims)


def test_key_may_equal_column_name(write_text):
    assert_array_equal(tn.read(write_text("control,pm10\ncontrol,1\ndrug,2\n"), "control"), [1, 2])


@pytest.mark.parametrize("spelling", [None, "decimal-comma"])
def test_numeric_cells_do_not_depend_on_the_decimal_mark(write_workbook, spelling):
    rows = [["depth", 250.125, 251.375], [1.125, "0,5", "1,5"], ["2,5", 1.234, "3,5"]]
    data = tn.read(write_workbook(Data=rows), "depth", spelling=spelling)
    assert_array_equal(data["variable"], [250.125, 251.375])
    assert_array_equal(data.depth, [1.125, 2.5])
    assert_array_equal(data, [[0.5, 1.5], [1.234, 3.5]])


def test_uncomputed_formula_error_names_cell(write_workbook):
    rows = [["=TODAY()"], [None, "key", "x", "y"], [None, "a", 1, 2], [None, "b", 3, "=C4*2"]]
    path = write_workbook(About=[["Notes"], ["=1+1"]], Data=rows)
    for value in None, "y":
        with pytest.raises(tn.InputError, match=r"formula in cell Data!D4"):
            tn.read(path, "key", value)
    assert_array_equal(tn.read(path, "key", "x"), [1, 3])


def test_read_computed_formulas(write_workbook, tmp_path):
    path = write_workbook(Data=[["key", "x"], ["a", 111], ["b", 222]])
    with ZipFile(path) as source, ZipFile(tmp_path / "computed.xlsx", "w") as target:
        for name in source.namelist():
            content = source.read(name).replace(b"<v>111</v>", b"<f>1+1</f><v>2</v>")
            target.writestr(name, content.replace(b'"n"><v>222</v>', b'"str"><f>""</f><v></v>'))
    assert_array_equal(tn.read(tmp_path / "computed.xlsx", "key"), [2, np.nan])
