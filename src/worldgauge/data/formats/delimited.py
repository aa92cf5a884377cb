"""CSV and its kin, as people and spreadsheets save them."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from worldgauge.data.formats.recording import plain
from worldgauge.errors import DataError

MAX_TITLE_LINES = 200
PIECE = 1 << 22
"""Characters that are parsed at a time."""
_SEPARATORS = (",", ";", "\t", "|", " ")
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_EMPTY = ("", "nan", "na", "n/a", "#n/a", "null", "none", "<na>")
# Before pandas 3.1, the default parser can miss a float's last bit.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACT_FLOATS = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:%s\d{3})+"
_AS_WINDOWS = "worldgauge.cp1252"


def _as_windows(error: Any) -> tuple[str, int]:
    """Bytes that are not Unicode, such as the ° in a header that Excel saved."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_WINDOWS, _as_windows)


def _opened(path: Path) -> Any:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else path.open("rb")


class TextTable:
    """The cells below the first line that names the `wanted` columns. Rows keep their line numbers."""

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        with (
            _opened(path) as raw,
            io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), _AS_WINDOWS) as file,
        ):
            if "\0" in file.read(4096):
                raise DataError(
                    "It is in no format that worldgauge reads: neither an array file nor, with its NUL bytes, "
                    "text."
                )
            file.seek(0)
            lines = list(itertools.islice(file, MAX_TITLE_LINES))
            above, self.separator, header = _header([line.removesuffix("\n") for line in lines], wanted)
            # Parsed in one go, a large table takes six times its size, and longer than its share.
            pieces = ["".join(lines[above + 1 :]) + file.read(PIECE) + file.readline()]
            pieces += iter(lambda: file.read(PIECE) + file.readline(), "")
        self.columns = [name.strip() for name in header]
        self.is_closed = pieces[-1].endswith("\n")
        self._cells = self._parse(pieces, above)
        self._as_spelled = lambda column: self._read("".join(pieces), above, {column: str})[column]

    def _parse(self, pieces: list[str], above: int) -> pd.DataFrame:
        width, body = len(self.columns), pieces[-1]
        if not any(piece.strip(f"\n {self.separator}") for piece in pieces):
            raise DataError("It has a header and no rows. Copy or write it again.")
        self._has_decimal_commas = _has_decimal_commas(pieces, self.separator)
        cells = self._joined(pieces, above)
        if (spare := cells.pop(width).dropna()).size:
            raise self._too_wide(spare.index[0])
        last = body[body.rfind("\n") + 1 :]
        if last.strip() and len(_split(last, self.separator)) < width:
            raise DataError(f"Line {cells.index[-1]} stops short, so the file is cut off. Copy it again.")
        cells = cells[cells.notna().any(axis=1)]
        if not any(map(pd.api.types.is_numeric_dtype, cells.dtypes)):  # as where two files were joined
            repeats = cells[width - 1].map(plain).eq(plain(self.columns[-1]))
            cells = cells[~repeats]
        return cells

    def _joined(self, pieces: list[str], above: int) -> pd.DataFrame:
        """The pieces stay apart unless one ends inside quotes, or a column is text in only some of them."""
        if len(pieces) > 1 and not any(piece.count('"') % 2 for piece in pieces):
            parts = [self._read(pieces[0], above)]
            for piece in pieces[1:]:
                parts.append(self._read(piece, above + sum(map(len, parts))))
            if len({tuple(map(pd.api.types.is_numeric_dtype, part.dtypes)) for part in parts}) == 1:
                return pd.concat(parts)
        return self._read("".join(pieces), above)

    def _read(self, body: str, above: int, types: dict[int, type] | None = None) -> pd.DataFrame:
        try:
            # A first row of zeros fixes the width, with one spare column that a closing separator may fill.
            cells = pd.read_csv(
                io.BytesIO((self.separator.join("0" * (len(self.columns) + 1)) + "\n" + body).encode()),
                sep=r"\s+" if self.separator == " " else self.separator,
                header=None,
                dtype=types,
                decimal="," if self._has_decimal_commas and self.separator != "," else ".",
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                **_EXACT_FLOATS,
            ).iloc[1:]
        except pd.errors.ParserError as error:
            if line := re.search(r"in line (\d+), saw", str(error)):
                raise self._too_wide(int(line[1]) + above) from None
            raise
        cells.index += above + 1
        return cells

    def _too_wide(self, line: int) -> DataError:
        return DataError(
            f"Line {line} has more cells than the header's {len(self.columns)}. Quote the cells that hold "
            f"{self.separator!r}, or repair the line."
        )

    def labels(self, name: str) -> np.ndarray:
        cells = self._cells[self.columns.index(name)]
        if cells.isna().any():
            raise DataError(f"Line {cells.isna().idxmax()} has no {name!r}. Give every row its episode.")
        if cells.dtype.kind in "if":
            if not (cells % 1).any() or 2 * np.count_nonzero(np.diff(cells)) > len(cells):
                return cells.to_numpy()
            # Runs 1.1 and 1.10 are one number.
            return self._as_spelled(cells.name)[cells.index].str.strip().to_numpy(str)
        labels = cells.astype(str).str.strip().str.normalize("NFC")
        spellings: dict[str, str] = {}
        for line, label in labels.drop_duplicates().items():
            other = spellings.setdefault(plain(unicodedata.normalize("NFKC", label)).rstrip("."), label)
            if other != label:
                raise DataError(
                    f"Line {line}: {name!r} holds {label!r}, and an earlier line {other!r}. Spell them alike "
                    "if they are one episode, and clearly apart if they are two."
                )
        return labels.to_numpy(str)

    def numbers(self, name: str) -> np.ndarray:
        cells = self._cells[self.columns.index(name)]
        if cells.dtype.kind in "biuf":
            return cells.to_numpy()
        text = cells.fillna("").astype(str).str.strip().str.lower().str.replace("−", "-").replace(_WORDS)
        text = text.mask(text.isin(_EMPTY), "nan")
        text = self._with_decimal_points(text, name)
        try:
            return text.to_numpy(object).astype(float)
        except ValueError:
            line = (pd.to_numeric(text, errors="coerce").isna() & (text != "nan")).idxmax()
            raise DataError(
                f"Line {line}: {name!r} holds {str(cells[line])[:60]!r}, which is not a number. Repair the "
                "cell or remove the line."
            ) from None

    def _with_decimal_points(self, text: pd.Series, name: str) -> pd.Series:
        """Read a comma or a point as the decimal mark, unless it could as well be grouping thousands."""
        commas, points = (text[text.str.contains(mark, regex=False)] for mark in ",.")
        if self._has_decimal_commas:
            doubtful = points if commas.size or points.str.fullmatch(_GROUPED % r"\.").all() else points[:0]
        elif commas.str.fullmatch(_GROUPED % "," + r"\.\d+").all():
            return text.str.replace(",", "")
        else:
            doubtful = commas[commas.str.fullmatch(_GROUPED % "," + r"(?:\.\d+)?")]
        if doubtful.size:
            raise DataError(
                f"Line {doubtful.index[0]}: {name!r} holds {doubtful.iloc[0][:60]!r}, where a mark may stand "
                "for decimals or thousands. Save the table with one decimal mark and no thousands separators."
            )
        return text.str.replace(",", ".")


def _has_decimal_commas(pieces: Sequence[str], separator: str) -> bool:
    """Whether some cell is a number whose comma cannot be grouping thousands, or semicolons say as much."""
    edge = '"' if separator == "," else r'[\s";|]'
    if not any(("," if separator != "," else '"') in piece for piece in pieces):
        return False

    def numbers(mark: str) -> Iterator[str]:
        pattern = rf"{edge}([+\-−]?\d*{mark}\d+)(?:[eE][+-]?\d+)?(?={edge})"
        return (match[1] for piece in pieces for match in re.finditer(pattern, f"\n{piece}\n"))

    if any(not re.fullmatch(_GROUPED % ",", number) for number in numbers(",")):
        return True
    return separator == ";" and any(numbers(",")) and not any(numbers(r"\."))


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _header(lines: Sequence[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line, separator and cells: the most wanted names, then the most cells that are words."""
    names = {plain(name) for name in wanted}
    best, rank = (0, ",", [""]), (-1, -1)
    for (index, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        cells = _split(line.lstrip("#% "), separator)  # numpy.savetxt writes the header as a comment
        found = len(names & {plain(cell) for cell in cells})
        words = sum(cell.strip()[:1].isalpha() for cell in cells)
        # Prose splits at spaces too, so spaces only win where no other separator finds the names.
        if (now := (found, 0 if separator == " " else words)) > rank:
            best, rank = (index, separator, cells), now
    return best
