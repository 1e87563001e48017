import bz2
import gzip
import lzma

import numpy as np
import pytest
from scipy import sparse

from fastlt.io.data import read_data

CLEAN = "1 1:0.5 3:-2\n-1\n2 2:1e-3 3:4\n"
ROWS, LABELS = [[0.5, 0, -2], [0, 0, 0], [0, 1e-3, 4]], [1, -1, 2]
SPELLINGS = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "tabs_and_padding": CLEAN.replace(" ", " \t").replace("\n", " \n ").encode(),
    "comments": ("# données\n" + CLEAN.replace("\n", " # 4:1\n")).encode("latin-1"),
    "blank_lines": CLEAN.replace("\n", "\n\n \n").encode(),
    "qid": CLEAN.replace("1 1:", "1 qid:7 1:").encode(),
    "no_final_newline": CLEAN.strip().encode(),
    "signs_and_points": b"+1.0 1:.5 3:-2.\n-1\n+2 2:1E-03 3:+4\n",
}
FAULTS = {
    "1 1:0.5 2:": "'2:' is not an index and a number",
    "1 1:0,5": "'1:0,5' is not an index and a number",
    "1 0.5 0.7": "'0.5' is not an index and a number",
    "1 -1:2": "'-1:2' is not an index",
    "1 2:1 2:1": "index 2 follows 2",
    "1 3:1 2:1": "index 2 follows 3",
    "1 99999999999:1": "index 99999999999 is above the limit",
    "1:0.5 2:1": "the label '1:0.5' is not a number",
    "1,0.5,0.7": "the label '1,0.5,0.7' is not a number",
    "1 1:nan": "a value is NaN or infinite",
    "inf 1:1": "a value is NaN or infinite",
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="data.txt"):
        (tmp_path / name).write_bytes(content)
        return read_data(tmp_path / name)[""]

    return write_and_read


def assert_clean(data):
    np.testing.assert_array_equal(data.with_columns(1, 3).X.toarray(), ROWS)
    np.testing.assert_array_equal(data.y, np.array(LABELS), strict=True)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_rows(read, name):
    assert_clean(read(SPELLINGS[name]))


@pytest.mark.parametrize(("module", "ending"), [(gzip, "gz"), (bz2, "BZ2"), (lzma, "xz")])
def test_compressed_text_whole_and_cut_short(read, module, ending):
    packed = module.compress(SPELLINGS["bom"])
    assert_clean(read(packed, f"data.{ending}"))
    for broken in (packed[:-9], CLEAN.encode()):
        with pytest.raises(ValueError, match="damaged, cut short"):
            read(broken, f"data.{ending}")


@pytest.mark.parametrize("line", FAULTS)
def test_a_fault_is_named_with_its_line(read, line):
    with pytest.raises(ValueError, match=rf"data\.txt, line 5: {FAULTS[line]}"):
        read(f"# title\n\n1 1:1\n0\n{line}\n1 1:1\n".encode())


def test_a_file_without_rows(read):
    with pytest.raises(ValueError, match="has no rows"):
        read(b"# nothing\n")


def test_columns_are_padded_or_dropped_but_never_shifted(read):
    data = read(CLEAN.encode())
    np.testing.assert_array_equal(data.with_columns(0, 5).X.toarray(), np.pad(ROWS, [(0, 0), (1, 1)]))
    np.testing.assert_array_equal(data.with_columns(1, 2, drop_others=True).X.toarray(), np.array(ROWS)[:, :2])
    with pytest.raises(ValueError, match="line 1: index 3 is not among the model's features, 1 to 2"):
        data.with_columns(1, 2)


def test_npz_whole_split_and_sparse(tmp_path):
    path, rows = tmp_path / "data.npz", sparse.csr_array(ROWS)
    np.savez(path, X=ROWS, y=np.array(LABELS)[:, None])
    np.testing.assert_equal(vars(read_data(path)[""]), {"source": str(path), "X": ROWS, "y": LABELS, "lines": None})
    pieces = {f"X_train_{piece}": getattr(rows, piece) for piece in ("data", "indices", "indptr", "shape")}
    np.savez_compressed(path, **pieces, y_train=LABELS, x_test=np.uint8([[1, 2, 3]]))
    train, test = read_data(path).values()
    np.testing.assert_equal([train.X.toarray(), train.y, test.X, test.y], [ROWS, LABELS, [[1, 2, 3]], None])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": ROWS}, r"must hold either X and y.*\['features'\]"),
        ({"X": ROWS, "y": [1]}, "X has 3 rows, but y has shape"),
        ({"X": [[np.nan]], "y": [1]}, "X contains NaN"),
        ({"X": ROWS, "y": np.array([1, "a", None], object)}, "Object arrays cannot be loaded"),
    ],
)
def test_npz_faults(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=rf"data\.npz.*{message}"):
        read_data(tmp_path / "data.npz")
