"""A large table is parsed in pieces, and where they end makes no difference."""

import numpy as np
import pytest

import worldgauge as wg
from worldgauge.data.formats import delimited

ROWS = [[str(row // 100), str(row if row < 300 else row + 0.5), "1"] for row in range(600)]


def load(tmp_path, rows, separator=","):
    lines = [separator.join(row) for row in [["run", "x", "u"], *rows]]
    (path := tmp_path / "table.csv").write_text("\n".join(lines) + "\n", "utf-8-sig")
    return wg.load_episodes(path, obs="x", action="u", episode="run")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(delimited, "PIECE", 500)


@pytest.mark.parametrize(
    ("change", "separator"),
    [
        (lambda run, x, u: [run, x, u], ","),
        (lambda run, x, u: [run, x.replace(".", ","), u], ";"),
        (lambda run, x, u: ["last" if run == "5" else run, x, u], ","),
        (lambda run, x, u: [f'"run\n{run}"', x, u], ","),
    ],
)
def test_pieces_give_the_whole(tmp_path, change, separator):
    episodes = load(tmp_path, [change(*row) for row in ROWS], separator)
    assert episodes.lengths.tolist() == [99] * 6
    assert np.concatenate([e.obs[:, 0] for e in episodes]).tolist() == [float(row[1]) for row in ROWS]


@pytest.mark.parametrize("row", [["5", "1", "1", "1"], ["5", "1", "1", "1", "1"], ["5", "one", "1"]])
def test_a_late_fault_keeps_its_line(tmp_path, row):
    with pytest.raises(wg.DataError, match="Line 552"):
        load(tmp_path, [*ROWS[:550], row, *ROWS[551:]])
