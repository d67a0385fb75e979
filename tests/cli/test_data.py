import re
from pathlib import Path

import duckdb
import numpy as np
import optax
import pytest

import hdline
from hdline.cli.dataset import load

CLEAN = "a,b,price\n1.5,-2,10\n0.25,4,20.5\n3,0.001,30\n7,8,40\n"
FEATURES, TARGETS = [[1.5, -2], [0.25, 4], [3, 1e-3], [7, 8]], [[10], [20.5], [30], [40]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def with_column(heading, cells):
    lines = zip([heading, *cells], CLEAN.splitlines(), strict=True)
    return "".join(f"{cell},{line}\n" for cell, line in lines)


@pytest.fixture
def read(tmp_path):
    def read(text, name="table.csv", **options):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        if text is not None:
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(hdline.LeastSquares(), path, **{"target": "price", **options})

    return read


def assert_is_clean(problem):
    np.testing.assert_array_equal(problem.train.features, FEATURES)
    np.testing.assert_array_equal(problem.train.targets, TARGETS)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        EUROPEAN,
        CLEAN.replace(",", "\t").upper(),
        CLEAN.replace(",", ", ").replace("-", "\N{MINUS SIGN}"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\r\n", 2),
        "# " + CLEAN,
        CLEAN.replace("\n", "\n\n  \n"),
        "\ufeff" + EUROPEAN.replace("\n", "\r\n") + ";;\r\n",
        "\ufeffHouse price data, 2026, final, v2\r\n\r\n" + EUROPEAN.replace("\n", "\r\n"),
        "Price;;\n;;\n" + EUROPEAN,
        "\nMy table\n\n" + CLEAN.replace(",", "\t").replace(".", ","),
        '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    ],
)
def test_tables_as_people_save_them(read, text):
    assert_is_clean(read(text))


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("", [3, 9, 1, 2]),
        ("Unnamed: 0", range(4)),
        ("ID", "wxyz"),
        ("index", [0, 1, 0, 1]),
        ("...1", [2, 5, 6, 9]),
        ("X", [2, 5, 6, 9]),
        ("sample", range(1, 5)),
    ],
)
def test_a_row_index_is_left_out_aloud(read, capsys, heading, cells):
    assert_is_clean(read(with_column(heading, cells)))
    assert "which numbers the rows" in capsys.readouterr().out


def test_options_override_what_is_worked_out(read):
    assert read(with_column("year", range(1, 5)), keep=["year"]).d == 3
    assert_is_clean(read(with_column("name", "wxyz"), drop=["Name"]))
    assert_is_clean(read(CLEAN.replace(",", ":"), delimiter=":"))
    assert_is_clean(read(CLEAN.split("\n", 1)[1], target="3", headings=False))
    assert_is_clean(read(CLEAN.replace("a,", "€,").encode("cp1252"), encoding="cp1252"))
    assert_is_clean(read(CLEAN.encode("utf-16"), encoding="utf-16"))
    for decimal, value in ((".", 1234), (",", 1.234)):
        assert read("a;price\n1,234;1\n", decimal=decimal).train.features[0, 0] == value


def test_no_row_is_taken_for_the_headings_or_swallowed(read):
    assert_is_clean(read(with_column("", range(4)).replace("a,b,price", "0,1,2"), target="2"))
    assert_is_clean(read(with_column("name", ["'t Hooft", "a", "Jones'", "b"]), drop=["name"]))
    assert read("a,spam\n1,ham\n2,spam\n2,ham\n", target="spam", one_hot=True).n == 3
    for text, options, message in (
        ("1,2\n4,3\n5,6\n", {"target": "3"}, "line 1 holds numbers"),
        ("a,price\n1,cat\n2,NA\n", {"one_hot": True}, "row 2 .* missing class"),
        ("a;price\n1.5;1\n", {"decimal": ","}, "has '1.5'"),
    ):
        with pytest.raises(ValueError, match=message):
            read(text, **options)


def test_other_formats_and_odd_paths(read, tmp_path):
    assert_is_clean(read(CLEAN, "year=2026/it's [1].csv"))
    np.savez(tmp_path / "a.npz", X=FEATURES, Price=TARGETS)
    assert_is_clean(read(None, "a.npz"))
    (tmp_path / "t.csv").write_text(CLEAN)
    for columns in ("*", "[a, b] AS embedding, price"):
        duckdb.sql(f"SELECT {columns} FROM '{tmp_path}/t.csv'").write_parquet(
            f"{tmp_path}/a.parquet"
        )
        assert_is_clean(read(None, "a.parquet"))
    np.savez(tmp_path / "b.npz", X=np.array([{}]), price=[1])
    with pytest.raises(ValueError, match="Object arrays cannot be loaded"):
        read(None, "b.npz")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(",4,", ",,"), r"row 2 \(line 3\), column 'b' is empty"),
        (
            "Title\n\n" + CLEAN.replace("\n3,", "\n\n#N/A,"),
            r"row 3 \(line 7\), column 'a' has '#N/A'",
        ),
        (CLEAN.replace("20.5", "NaN"), "row 2 .*column 'price' has 'NaN'"),
        (CLEAN.replace(",20.5", ""), "line 3 ends before column 'price'"),
        (CLEAN.replace("20.5", "20,5"), "line 3 does not fit the table"),
        (CLEAN.replace("\n", ",\n").replace("30,", "3,0"), "row 3 .*column 4 has no heading"),
        (CLEAN.replace("10", "cheap"), "ask for one-hot"),
        (CLEAN.replace("price", "prize"), "Did you mean 'prize'"),
        (CLEAN.replace("b", "a"), "2 columns are headed 'a'"),
        ("a;price\n1,234;1\n5;2\n", "decimals or thousands"),
        ("a;price\n1,5;1.5\n", "decimals or thousands"),
        ("a;price\n1.200;1\n950;2\n", "decimals or thousands"),
        ("Title\n" + CLEAN.replace("price", "prize"), "Did you mean 'prize'"),
        (CLEAN + CLEAN, "row 5 .*column 'a' has 'a'"),
        ("a,price\n", "no row of numbers"),
        ("price\n1\n", "no column of features"),
        (b"\xe9,price\n1,2\n", "not UTF-8"),
    ],
)
def test_a_bad_table_is_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_held_out_rows_are_prepared_by_the_training_rows(read, tmp_path):
    (tmp_path / "test.csv").write_text("CLASS;B;A\nbird;0;3\ncat;1;1\n")
    text, test = "a,b,class\n0,5,cat\n4,5,dog\n0,5,Cat\n4,5,dog\n", tmp_path / "test.csv"
    problem = read(text, target="class", test=test, one_hot=True, standardise=True, intercept=True)
    np.testing.assert_array_equal(problem.train.features[:2], [[-1, 0, 1], [1, 0, 1]])
    np.testing.assert_array_equal(problem.test.features, [[0.5, -5, 1], [-0.5, -4, 1]])
    np.testing.assert_array_equal(problem.train.targets.argmax(axis=1), [1, 2, 1, 2])
    np.testing.assert_array_equal(problem.test.targets, [[1, 0, 0], [0, 1, 0]])


def test_a_share_is_held_out_and_relu_features_keep_half_the_norm(read):
    problem = read(CLEAN, holdout=0.25, normalise_rows=True, relu_features=4000)
    assert sorted([*problem.train.targets, *problem.test.targets]) == TARGETS
    assert (problem.n, problem.d) == (3, 4000)
    np.testing.assert_allclose(np.sum(problem.train.features**2, axis=1), 0.5, rtol=0.15)


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((500, 20)) * rng.pareto(3, (500, 1))
    cells = np.column_stack([rows, rows[:, 0] + 0.3 * rng.standard_normal(500)])
    headings = ",".join([*"abcdefghijklmnopqrst", "y"])
    np.savetxt(tmp_path / "table.csv", cells, delimiter=",", header=headings, comments="")
    return cells


def test_a_config_names_data_and_real_runs_replace_an_untrusted_curve(command, table):
    config = '[Problem]\nFile = "table.csv"\ntarget = "y"\n[time]\nepochs = 2\n[sgd]\nruns = 0\n'
    Path("config.toml").write_text(config + '[rule]\nkind = "adagrad_norm"\nb = 0.1\neta = 2\n')
    status, printed, _ = command("run", "config.toml", "--out", "out")
    curves = np.genfromtxt("out/curves.csv", delimiter=",", names=True)
    assert status == 0
    assert "Real runs are reported in place" in printed
    assert "risk" not in curves.dtype.names
    assert (curves["epochs"][-1], curves["steps"][-1]) == (2, 1000)
    assert curves["sgd_risk_mean"][0] == pytest.approx(np.mean(table[:, -1] ** 2) / 2)


@pytest.mark.slow
def test_the_report_holds_code_that_trains_as_it_says(command, table):
    options = "--target y --epochs 8 --batch-size 4 --normalise-rows --runs 32 --out out"
    status, printed, _ = command("data", "table.csv", *options.split())
    assert status == 0
    assert Path("out/report.txt").read_text() in printed
    rows, targets = table[:, :-1] / np.linalg.norm(table[:, :-1], axis=1)[:, None], table[:, -1]
    safe = float(re.search(r"safe learning rate +(\S+)", printed)[1])
    assert safe == pytest.approx(hdline.DataProblem(rows, targets).threshold(4) / 5, rel=1e-3)
    for section in printed.split("\nBest ")[1:]:
        names, rng, x = {"optax": optax, "hdline": hdline}, np.random.default_rng(0), np.zeros(20)
        exec("\n".join(re.findall(r"^ {6}(.*)", section, re.MULTILINE)), names)
        state = names["optimiser"].init(x)
        for batch in rng.integers(500, size=(1000, 4)):
            gradient = (rows[batch] @ x - targets[batch]) @ rows[batch] / 4
            update, state = names["optimiser"].update(gradient, state)
            x = x + np.asarray(update)
        mean, error = map(float, re.search(r"real runs (\S+) ± (\S+)", section).groups())
        assert abs(np.mean((rows @ x - targets) ** 2) / 2 - mean) < 4.5 * error * np.sqrt(33)
    assert command("run", "out/constant.toml", "--out", "again")[0] == 0
    assert Path("again/curves.csv").read_text() == Path("out/constant.csv").read_text()
