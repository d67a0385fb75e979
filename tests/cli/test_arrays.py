import numpy as np
import pytest

from hdline.cli.files.arrays import read_array

EXPECTED = {"eigenvalues": [2.5, 1e-3], "teacher": [-0.5, 3]}


@pytest.mark.parametrize(
    "text",
    [
        "eigenvalue,teacher\n2.5,-0.5\n1e-3,3\n",
        "\ufeffTeacher;Eigenvalues\r\n-0,5;2,5\r\n3;0,001\r\n;\r\n",
        "My spectrum, 2026\n\nλ\tx_star\n2.5\t−0.5\n\n1E-3\t3",
        ",lambda,note,teacher\n0,2.5,first,-0.5\n1,0.001,,3\n",
        "name,note,lambda,teacher\na,b,2.5,-0.5\nc,d,0.001,3\n",
        "# made by hand\n# eigenvalues teacher\n2.5   -0.5\n 0.001  3\n",
        "Teacher\nnote,lambda,teacher,more\na,2.5,-0.5\n#b,9,9,9\nc,0.001,3,x\n",
        "The teacher\nlambda teacher\n2.5\t -0.5\n0.001 3\n# the end\n",
        '"eigenvalue", "teacher"\n"2,5", "-0,5"\n"0,001", "3"\n',
    ],
)
@pytest.mark.parametrize("name", EXPECTED)
def test_tables_as_people_save_them(tmp_path, text, name):
    (path := tmp_path / "table.csv").write_text(text, encoding="utf-8")
    np.testing.assert_array_equal(read_array(path, name), EXPECTED[name])


@pytest.mark.parametrize(
    "text",
    [
        "2.5\n0.001",
        "2.5,0.001",
        "values\n2.5\n.001",
        "# eigenvalues, sorted\n2.5\n.001",
        "Run 5\n2.5\n.001",
        "Lambda\n2,5\n0,001",
    ],
)
def test_a_lone_vector_needs_no_heading(tmp_path, text):
    (path := tmp_path / "vector.csv").write_text(text)
    np.testing.assert_array_equal(read_array(path, "eigenvalues"), EXPECTED["eigenvalues"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,4\n", "not clear which part is teacher"),
        ("eigenvalue\n1\n2\n", "must have one column headed 'teacher'"),
        ("teacher,teacher\n1,2\n", "one column headed"),
        ("eigenvalue,teacher\n1,2\n3,\n", "line 3 has '' in column 'teacher'"),
        ("eigenvalue,teacher\n1,5,2,5\n", "line 2 has 4 cells"),
        ("teacher\nn/a\n2\n", "line 2 has 'n/a'"),
        ("teacher,start\n1,1\n#DIV/0!,2\n", "line 3 has '#DIV/0!'"),
        ("1.O\n2\n", "line 1 has '1.O'"),
        ("teacher\n1,234\n12\n", "decimals or thousands"),
        ("teacher;start\n1.200;950\n", "line 2 has '1.200' .* decimals or thousands"),
        ("teacher\n950\n1.200\n", "line 3 has '1.200' .* decimals or thousands"),
        ("teacher\n2023_01\n", "line 2 has '2023_01'"),
        ("nan\n1\n2\n", "line 1 has 'nan'"),
        ("0\n2.5\n1e-3\n", "the heading that pandas writes"),
        ("0,1\n2.5,0.5\n0.5,1.0\n", "the heading that pandas writes"),
        ("", "no row of numbers"),
    ],
)
def test_ambiguous_tables_say_why(tmp_path, text, message):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_array(path, "teacher")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("teacher;start\n1,234;0,5\n", [1.234]),
        ("teacher;start\n1.200;0.5\n", [1.2]),
        ("teacher\n1.200\n", [1.2]),
        ("teacher\n1\n1.125\n2\n", [1, 1.125, 2]),
        ("0.0\n2.5\n", [0, 2.5]),
        ("0\n2\n2.5\n", [0, 2, 2.5]),
    ],
)
def test_the_rest_of_a_table_settles_a_doubt(tmp_path, text, values):
    (path := tmp_path / "table.csv").write_text(text)
    np.testing.assert_array_equal(read_array(path, "teacher"), values)


def test_a_npy_file_never_runs_code(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    with pytest.raises(ValueError, match="Object arrays cannot be loaded"):
        read_array(tmp_path / "objects.npy", "teacher")


@pytest.mark.parametrize("name", ["matrix.txt", "matrix.txt.gz"])
@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_a_matrix_as_numpy_saves_it(tmp_path, name, delimiter):
    matrix = np.random.default_rng(0).standard_normal((3, 3))
    np.savetxt(tmp_path / name, matrix, delimiter=delimiter, header="K of run 5", footer="end")
    np.testing.assert_array_equal(read_array(tmp_path / name, "covariance"), matrix)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_gets_advice_that_a_spectrum_can_take(tmp_path, encoding):
    (path := tmp_path / "table.csv").write_text("teacher,µ\n1,2\n", encoding=encoding)
    with pytest.raises(ValueError, match=r"Save it as UTF-8\.$"):
        read_array(path, "teacher")
