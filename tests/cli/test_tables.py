"""From a file to a problem: what is read, what is left out, and what is refused."""

import gzip

import duckdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hdline
from hdline.cli.learning.dataset import load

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
        return load(hdline.LeastSquares(), path, **{"target": "price", **options}).problem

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
        "House price data\n" + CLEAN.replace(",", "   ").replace("\n", " \n  "),
        "# " + CLEAN.replace(",", " \t"),
        CLEAN.replace("a,", '"floor\narea",'),
        '"A title\non two lines"\n' + CLEAN.replace("b,", '"b"  ,'),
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


@pytest.mark.parametrize("cells", [[""] * 4, [f"0{day}.03.2021" for day in "1234"]])
def test_a_column_with_nothing_to_learn_is_left_out_aloud(read, capsys, cells):
    assert_is_clean(read(with_column("when", cells)))
    assert "left out column 'when'" in capsys.readouterr().out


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
    assert_is_clean(read(CLEAN.replace("a,b,price", "2019,2020,2021"), target="2021"))
    assert_is_clean(read(CLEAN.replace("a,b,price", "400,450,7"), target="7", headings=True))
    for text, options, message in (
        ("1,2\n4,3\n5,6\n", {"target": "3"}, "--no-headings"),
        ("3,-0.1,0.2\n42,0.1,0.8\n", {"target": "3"}, "--no-headings"),
        ("3,red,0.2\n42,red,0.8\n", {"target": "3"}, "--no-headings"),
        ("3,0.2,cat\n4,0.8,dog\n", {"target": "cat", "one_hot": True}, "--no-headings"),
        ("1.5,2.5\n3.5,4.5\n", {"target": "2"}, "--no-headings"),
        ("a;price\n1.5;1\n", {"decimal": ","}, "has '1.5'"),
    ):
        with pytest.raises(ValueError, match=message):
            read(text, **options)


def test_other_formats_and_odd_paths(read, tmp_path):
    assert_is_clean(read(CLEAN, "year=2026/it's [1].csv"))
    assert_is_clean(read(gzip.compress(CLEAN.encode()), "table.csv.gz"))
    for damaged in (gzip.compress(CLEAN.encode())[:-9], CLEAN.encode()):
        with pytest.raises(ValueError, match=r"table\.csv\.gz: .*(ended before|Not a gzip)"):
            read(damaged, "table.csv.gz")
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
        ("Title\n\n" + CLEAN.replace("\n3,", "\n\n#REF!,"), "line 7 has '#REF!' in column 'a'"),
        (CLEAN.replace("20.5", "inf"), "line 3 has 'inf' in column 'price'"),
        (
            CLEAN.replace(",4,", ",four,").replace("7,", "7x,"),
            "'7x' in column 'a'.*'four' in column 'b'",
        ),
        (CLEAN.replace("7,", "2023_01,"), "line 5 has '2023_01'"),
        (with_column("cost", ["$5", "$5", "$7", "$7"]), "'.5' in column 'cost' .and 3 more"),
        (with_column("c", ["", "", "NA", "1"]), "3 of 4 rows have a missing value: 3 in 'c'"),
        (CLEAN.replace("20.5", '"20.5'), "a quote on line 3 is not closed"),
        (CLEAN.replace("1.5", "1e200"), "unlike 'a'. Pass --standardise"),
        ("a\tprice\n50\t950\n51\t1.200\n", "line 3 has '1.200' .* decimals or thousands"),
        ("a,price\n50,950\n51,1.234\n", "decimals or thousands"),
        (CLEAN.replace(",20.5", ""), "line 3 ends before column 'price'"),
        (CLEAN.replace("20.5", "20,5"), "line 3 has 4 cells, but the table has 3"),
        (
            CLEAN.replace("\n", ",\n").replace("30,", "3,0"),
            "line 4 has '0' in a column with no heading",
        ),
        (CLEAN.replace("10", "cheap"), "line 2 has 'cheap' in column 'price'"),
        (CLEAN.replace("price", "prize"), "Did you mean 'prize'"),
        (CLEAN.replace("b", "a"), "2 columns are headed 'a'"),
        ("a;price\n1,234;1\n5;2\n", "decimals or thousands"),
        ("a;price\n1,5;1.5\n", "decimals or thousands"),
        ("a;price\n1.200;1\n950;2\n", "decimals or thousands"),
        ("Title\n" + CLEAN.replace("price", "prize"), "Did you mean 'prize'"),
        (CLEAN + CLEAN, "line 6 has 'a' in column 'a'"),
        ("a,price\n1,low\n2,high\n", "pass --one-hot"),
        ("a,price\n", "no row of numbers"),
        ("price\n1\n", "no column of features"),
        (b"\xe9,price\n1,2\n", "not UTF-8.*cp1252"),
        (CLEAN.encode("utf-16"), "not UTF-8.*utf-16"),
        (CLEAN.encode("utf-16-le"), "not UTF-8.*utf-16"),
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


def as_text(delimiter=",", **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


A, B, PRICE = np.random.default_rng(0).standard_normal((3, 200)).round(3)


@given(
    st.sampled_from([",", ";", "\t", "|", "  "]),
    st.sampled_from(".,"),
    st.sampled_from(["", "My price list\n\n", "# price\n", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.booleans(),
    st.integers(0, 1000),
)
def test_any_mix_of_habits_gives_the_same_numbers(
    tmp_path_factory, delimiter, decimal, title, ending, has_headings, seed
):
    values = np.random.default_rng(seed).standard_normal((6, 3)) * [1, 1e-7, 1e5]
    quote = '"' * (delimiter == decimal)
    cells = [[quote + str(x).replace(".", decimal) + quote for x in row] for row in values]
    rows = [["a", "b", "Price"]] * has_headings + cells
    text = (title + "\n".join(map(delimiter.join, rows))).replace("\n", ending)
    (path := tmp_path_factory.getbasetemp() / "habits.txt").write_bytes(text.encode())
    options = {"target": "price"} if has_headings else {"target": "3", "headings": False}
    train = load(hdline.LeastSquares(), path, **options).problem.train
    np.testing.assert_array_equal(np.hstack([train.features, train.targets]), values)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "950", "2,000"], [1234.5, 950, 2000]),
        (["1.234,5", "950", "2.000"], [1234.5, 950, 2000]),
        (["1\xa0234,5", "950", "2 000"], [1234.5, 950, 2000]),
        (["1'234.5", "950", "2'000"], [1234.5, 950, 2000]),
        (["1.125", "2", "3.375"], [1.125, 2, 3.375]),
        (["1.200", "950", "0.5"], [1.2, 950, 0.5]),
    ],
)
def test_other_numbers_settle_what_a_mark_means(read, cells, values):
    problem = read(as_text("\t", a=[5, 5, 9], price=cells))
    np.testing.assert_array_equal(problem.train.targets.ravel(), values)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN + "11.75,10.001,100.5\n",
        CLEAN + "11.75,10,100.5\n",
        CLEAN + "Total,10.001,100.5\nAverage,2.5,25.125\n",
        CLEAN.replace("\n", "\n11.75,10.001,100.5\n", 1),
    ],
)
def test_a_row_of_totals_is_left_out_aloud(read, capsys, text):
    assert_is_clean(read(text))
    assert "which sums up the other rows" in capsys.readouterr().out


@given(st.integers(6, 30), st.integers(0, 1000))
def test_no_ordinary_row_is_taken_for_totals(tmp_path_factory, n, seed):
    values = np.random.default_rng(seed).integers(-1, 2, (n, 4)) + np.array([2, 0, 0, 0])
    path = tmp_path_factory.getbasetemp() / "counts.csv"
    np.savetxt(path, values, "%d", header="a b c y")
    assert load(hdline.LeastSquares(), path, "y").problem.n == n


@pytest.mark.parametrize(
    ("counter", "is_dropped"),
    [
        (np.delete(np.arange(1, 202), 77), True),
        (np.random.default_rng(0).permutation(250)[:200], True),
        (np.arange(5001, 5201), True),
        (np.arange(1950, 2020), False),
        (np.arange(18, 66), False),
        (np.arange(200) // 2, False),
        (np.arange(200) ** 2, False),
    ],
)
def test_a_counter_is_told_from_a_feature(read, counter, is_dropped):
    n = len(counter)
    assert read(as_text(n=counter, a=A[:n], price=PRICE[:n])).d == 2 - is_dropped
    if np.all(np.diff(counter) > 0):
        assert read(as_text(a=A[:n], b=B[:n], price=PRICE[:n], n=counter)).d == 3 - is_dropped


@pytest.mark.parametrize("unit", [1e200, 1e-200, 1e300])
def test_preparing_does_not_depend_on_a_columns_unit(read, unit):
    problem = read(as_text(a=unit * A, b=B, price=PRICE), standardise=True)
    np.testing.assert_allclose(problem.train.features[:, 0], (A - A.mean()) / A.std(), 0, 1e-12)
    rows = read(as_text(a=unit * A, b=unit * B, price=PRICE), normalise_rows=True).train.features
    np.testing.assert_allclose(rows[:, 0], A / np.hypot(A, B), 0, 1e-12)


@pytest.mark.parametrize("size", [1.0, 1e25])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_rounding_noise_is_not_made_a_feature(read, capsys, dtype, size):
    shares = np.random.default_rng(0).dirichlet(np.ones(5), 200).astype(dtype)
    total = (dtype(size) * shares).sum(axis=1)
    assert np.ptp(total) > 0
    noisy = read(as_text(a=A, b=B, total=total, price=PRICE), standardise=True)
    assert "constant but for rounding" in capsys.readouterr().out
    clean = read(as_text(a=A, b=B, price=PRICE), standardise=True)
    assert noisy.threshold(1) / noisy.d == pytest.approx(clean.threshold(1) / clean.d, rel=1e-4)


@pytest.mark.parametrize("stamps", [1.7e9 + A, 1.7e15 + np.sign(A)])
def test_small_real_changes_in_a_large_number_are_kept(read, stamps):
    problem = read(as_text(a=stamps, b=B, price=PRICE), standardise=True)
    assert problem.train.features[:, 0].std() == pytest.approx(1, rel=1e-2)


MIXED = """name,month,a,b,price
p,2023_01,1,5,1
q,2023_02,3,?,2
r, 2023_02,3,6,3
s,NA,9,9,4
t,2023_02,1,5,
u,2023_02,3,6,6
v,2023_01,1,5,7
"""


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_text_is_one_hot_and_incomplete_rows_are_counted(read, capsys, tmp_path, form):
    (tmp_path / "t.csv").write_text(MIXED)
    duckdb.sql(
        f"FROM read_csv('{tmp_path}/t.csv', nullstr=['?', 'NA', ''], types={{'month': 'TEXT'}})"
    ).write_parquet(f"{tmp_path}/t.parquet")
    problem, printed = read(None, f"t.{form}"), capsys.readouterr().out
    first, second = [1, 0, 1, 5], [0, 1, 3, 6]
    np.testing.assert_array_equal(problem.train.features, [first, second, second, first])
    np.testing.assert_array_equal(problem.train.targets.ravel(), [1, 3, 6, 7])
    assert "3 of 7 rows for missing values: 1 in 'month', 1 in 'b', 1 in 'price'" in printed
    assert "made column 'month' one-hot, with 2 values" in printed
    assert "left out column 'name', which is text with 7 different values" in printed
    assert read(None, f"t.{form}", keep=["name"]).d == 8
    scaled = read(None, f"t.{form}", standardise=True).train.features
    np.testing.assert_array_equal(scaled[0], [0.5, -0.5, -1, -1])


def test_a_test_file_takes_the_training_files_categories(read, capsys, tmp_path):
    (test := tmp_path / "test.csv").write_text("b,a,price,MONTH\n1,2,3,2023_02\n4,5,6,new\n,1,1,x")
    np.testing.assert_array_equal(
        read(MIXED, test=test).test.features, [[0, 1, 2, 1], [0, 0, 5, 4]]
    )
    assert "test.csv: column 'month' has 1 new value" in capsys.readouterr().out


def test_a_missing_class_is_no_class(read):
    problem = read("a,price\n5,cat\n2,NA\n7,dog\n", one_hot=True)
    np.testing.assert_array_equal(problem.train.targets, np.eye(2))


def test_parquet_headings_that_differ_only_in_case(read, tmp_path):
    path = tmp_path / "a.parquet"
    query = "SELECT {'x': 1, 'y': [2]} AS nested, i AS rate, 10 * i AS Qate FROM range(5, 8) t(i)"
    duckdb.sql(query).write_parquet(str(path))
    path.write_bytes(path.read_bytes().replace(b"Qate", b"Rate"))  # DuckDB would not write it.
    for target, values in (("Rate", [50, 60, 70]), ("rate", [5, 6, 7])):
        problem = read(None, "a.parquet", target=target, drop=["nested"])
        np.testing.assert_array_equal(problem.train.targets.ravel(), values)
    with pytest.raises(ValueError, match="2 columns are headed 'RATE'"):
        read(None, "a.parquet", target="RATE")


def test_the_size_limit_counts_what_a_gz_file_unpacks_to(read, monkeypatch):
    monkeypatch.setattr("hdline.cli.files.reading.MAX_FILE_BYTES", 1000)
    with pytest.raises(ValueError, match="too large"):
        read(gzip.compress(100 * CLEAN.encode()), "table.csv.gz")
