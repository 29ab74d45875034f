"""Find formulas without a cached value, which calamine returns as empty cells."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import fromstring
from zipfile import ZipFile, is_zipfile

WORKBOOK_PATH, RELATIONSHIPS_PATH = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"


def find_uncomputed_formulas(path: Path, sheet_name: str) -> Iterator[tuple[str, int, int]]:
    """Yield the address, row index and column index of each uncomputed formula in a sheet."""
    if not is_zipfile(path):
        return
    with ZipFile(path) as archive:
        if WORKBOOK_PATH not in archive.namelist():
            return
        sheets = fromstring(archive.read(WORKBOOK_PATH)).iterfind(".//{*}sheet")
        sheet = next(sheet for sheet in sheets if sheet.get("name") == sheet_name)
        identifier = next(value for key, value in sheet.items() if key.endswith("}id"))
        relationships = fromstring(archive.read(RELATIONSHIPS_PATH))
        target = next(
            relationship.attrib["Target"]
            for relationship in relationships
            if relationship.get("Id") == identifier
        )
        content = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    if b"f>" not in content:  # no closing formula tag, so parsing is unnecessary
        return
    for cell in fromstring(content).iterfind(".//{*}c[@r][{*}f]"):
        if not cell.findtext("{*}v") and cell.get("t") != "str":  # "str" may be an empty result
            address = cell.attrib["r"]
            letters = address.rstrip("0123456789")
            column = sum(
                (ord(letter) - ord("A") + 1) * 26**power
                for power, letter in enumerate(letters[::-1])
            )
            yield address, int(address[len(letters) :]) - 1, column - 1
