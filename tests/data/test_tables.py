import numpy as np
import pandas as pd
import pytest

from tests.data.samples import assert_same, walks
from worldgauge import DataError, load_episodes

CLEAN = """run,x,v,u,r
a,0.5,1,-0.25,1.5
a,1.125,2,0.75,2.5
a,2.5,3,,
b,10.5,4,1e-3,0.1
b,11.5,5,,
"""
NAMES = {"obs": ["x", "v"], "action": ["u"], "reward": "r", "episode": "run"}
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, **options):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_episodes(tmp_path / "t.csv", **NAMES | options)

    return save_and_load


def test_the_clean_table(load):
    episodes = load(CLEAN)
    assert [(e.name, e.obs.tolist(), e.action.tolist(), e.reward.tolist()) for e in episodes] == [
        ("a", [[0.5, 1], [1.125, 2], [2.5, 3]], [[-0.25], [0.75]], [1.5, 2.5]),
        ("b", [[10.5, 4], [11.5, 5]], [[0.001]], [0.1]),
    ]
    assert episodes.names == ("x", "v")


def test_runs_that_are_one_number_spelled_two_ways_stay_apart(load):
    episodes = load(CLEAN.replace("\na,", "\n1.1,").replace("\nb,", "\n1.10,"))
    assert [(e.name, len(e)) for e in episodes] == [("1.1", 2), ("1.10", 1)]


SAVED = {
    "semicolons and decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.splitlines()),
    "numpy.savetxt": "# " + CLEAN.replace(",,", ",nan,nan").replace(",", " "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "title": 'Größe, "run" 3\n\n'.encode("latin-1") + CLEAN.encode(),
    "empty rows": HEADER + "\n" + ",,,,\n".join(ROWS) + "\n  \n",
    "header in other case": " Run ,X,  V, U ,R \n" + "".join(ROWS),
    "spaces in cells": CLEAN.replace(",", " , "),
    "closing separators": CLEAN.replace("\n", ",\n"),
    "no last line end": CLEAN.rstrip(),
    "header repeated": "".join([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "episodes in turns": "".join([HEADER, *(ROWS[i] for i in (0, 3, 1, 4, 2))]),
    "all at once": ("Versuch 1;;;;\n;;;;\n" + GERMAN.upper() + ";;;;\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
}


@pytest.mark.parametrize("how", SAVED)
def test_tables_as_people_save_them_give_the_clean_result(load, how):
    assert load(SAVED[how]).fingerprint() == load(CLEAN).fingerprint()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("2.5,3", "about 2,3"), {}, "Line 4: 'x' holds 'about 2'"),
        ("title\n\n" + CLEAN.replace("10.5", "10,5"), {}, "Line 7 has more cells"),
        ("title\n" + CLEAN.replace("0.5,1,-0.25", "0,5,1,-0,25"), {}, "Line 3 has more cells"),
        (CLEAN.replace(",4,", ',"4,000",'), {}, "Line 5: 'v' holds '4,000'.*decimals or thousands"),
        (GERMAN.replace(";4;", ";4.000;"), {}, "Line 5: 'v' holds '4.000'.*decimals or thousands"),
        (CLEAN.replace(",", ";").replace(";4;", ";4,000;"), {}, "Line 5: 'v' holds '4,000'"),
        (CLEAN[:-7], {}, "Line 6 stops short"),
        (CLEAN.replace("0.75", ""), {}, r"Episode 0 \('a'\): action is NaN at step 1"),
        (CLEAN.replace("a,1.125", ",1.125"), {}, "Line 3 has no 'run'"),
        (CLEAN.replace("a,1.125", "A,1.125"), {}, "Line 3: 'run' holds 'A', and an earlier line 'a'"),
        (CLEAN.replace("a,0.5", "c,0.5"), {}, "Episode 'c' is the single row 0"),
        ((CLEAN + "".join(ROWS[:3])).replace(",,", ",1,1"), {}, "Episode 'a' comes back at row 5"),
        (CLEAN.replace("1.5\n", "0\n").replace("0.1", "0").replace(",,", ",,7"), {}, "time convention"),
        (HEADER, {}, "no rows"),
        (CLEAN, {"obs": ["x", "w"]}, "obs= names 'w', which is not there. It has 'run', 'x'"),
        (CLEAN.replace(",r\n", ",x\n"), {"reward": None}, "fits 'x', 'x'"),
        (CLEAN, {"obs": None}, "Name those of the observation"),
        (CLEAN.replace(",,", ",1,1"), {"episode": None}, "column 'run' looks as if"),
    ],
)
def test_a_bad_or_doubtful_table_names_the_place(load, content, options, message):
    with pytest.raises(DataError, match=rf"t\.csv: .*{message}"):
        load(content, **options)


def test_first_flags_and_discrete_actions(load):
    text = "x,v,u,r,new\n0,0,2.0,1,TRUE\n1,0,0,1,\n2,0,1,1,FALSE\n10,0,1,1,TRUE\n11,0,0,1,FALSE\n"
    episodes = load(text, episode=None, first="new")
    assert [e.obs[:, 0].tolist() for e in episodes] == [[0, 1, 2], [10, 11]]
    np.testing.assert_array_equal(episodes[0].action, np.array([2, 0]), strict=True)
    forces = load(text.replace("2.0", "-1"), episode=None, first="new")
    np.testing.assert_array_equal(forces[0].action, np.array([[-1.0], [0.0]]), strict=True)


def test_an_empty_first_action_shows_that_actions_lead_to_their_row(load):
    episodes = load("run,x,v,u,r\na,0,0,,\na,1,0,0.5,7\na,2,0,1.5,8\n")
    assert (episodes[0].action.tolist(), episodes[0].reward.tolist()) == ([[0.5], [1.5]], [7, 8])


def test_next_columns_and_terminations(load):
    episodes = load(
        "run,x,next_x,u,r,fell\n1,0,1,.5,1,0\n1,1,2,.5,1,1\n2,5,6,.5,1,0\n", obs="x", terminated="fell"
    )
    assert [(e.obs[:, 0].tolist(), e.terminated) for e in episodes] == [([0, 1, 2], True), ([5, 6], False)]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "feather"])
def test_what_pandas_writes_comes_back_to_the_last_bit(tmp_path, suffix):
    if suffix != "csv":
        pytest.importorskip("pyarrow")
    parts = []
    for index, e in enumerate(walks()):
        steps = np.vstack([np.column_stack([e.action, e.reward]), [np.nan] * 3])
        parts.append(
            pd.DataFrame(np.hstack([e.obs, steps]), columns=list("xvuwr")).assign(run=f"run {index}")
        )
    getattr(pd.concat(parts, ignore_index=True), f"to_{suffix}")(tmp_path / "t")
    assert_same(load_episodes(tmp_path / "t", **NAMES | {"action": ["u", "w"]}), walks(), endings=False)


def test_parquet_with_vectors_in_its_cells(tmp_path):
    pytest.importorskip("pyarrow")
    rows = [
        {"episode": index, "obs": e.obs[t], "action": e.action[t] if t < len(e) else None}
        | {"reward": e.reward[t] if t < len(e) else None}
        for index, e in enumerate(walks())
        for t in range(len(e) + 1)
    ]
    pd.DataFrame(rows).to_parquet(tmp_path / "t.parquet")
    assert_same(load_episodes(tmp_path / "t.parquet"), walks(), endings=False)
    (tmp_path / "t.parquet").write_bytes((tmp_path / "t.parquet").read_bytes()[:-20])
    with pytest.raises(DataError, match=r"t\.parquet: It is cut off"):
        load_episodes(tmp_path / "t.parquet")


def test_joined_logs_may_use_a_name_again(load):
    assert list(load(CLEAN + CLEAN).lengths) == [2, 1, 2, 1]


def test_a_reset_inside_a_numbered_run_splits_it(load):
    rows = "".join(f"1,{x},0,0.5,1,{int(x == 2)}\n" for x in (0, 1, 2, 10, 11))
    assert [e.obs[:, 0].tolist() for e in load("run,x,v,u,r,done\n" + rows)] == [[0, 1, 2], [10, 11]]
