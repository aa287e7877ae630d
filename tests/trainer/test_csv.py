import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.csv_table import read_csv
from trainer.errors import InputError

X = [[0.5, -1.25, 30.0], [2.5, 0.0, 41.0], [1.5, 7.75, 52.0], [3.5, 2.0, 63.0]]
Y = [1, 0, 2, 1]
BODY = "1,0.5,-1.25,30\n0,2.5,0,41\n2,1.5,7.75,52\n1,3.5,2,63\n"
PLAIN = "label,a,b,c\n" + BODY
LABEL_LAST = "0.5,-1.25,30,1\n2.5,0,41,0\n1.5,7.75,52,2\n3.5,2,63,1\n"


def each_line(text, change):
    return "".join(change(index, line) + "\n" for index, line in enumerate(text.splitlines()))


SAVED_AS = {
    "plain": PLAIN,
    "no header": BODY,
    "no header, label last": LABEL_LAST,
    "label last, in capitals": "a,b,c,LABEL\n" + LABEL_LAST,
    "semicolons": PLAIN.replace(",", ";"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "tabs": PLAIN.replace(",", "\t"),
    "spaces": PLAIN.replace(",", " "),
    "spaces after commas": PLAIN.replace(",", ", "),
    "BOM and CRLF": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "BOM without a header": "\ufeff" + BODY,
    "CR": PLAIN.replace("\n", "\r"),
    "UTF-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "UTF-32": PLAIN.encode("utf-32"),
    "Windows-1252": PLAIN.replace(",a", ",größe").encode("cp1252"),
    "a header in another code page": PLAIN.replace(",a", ",長さ、幅").encode("shift_jis"),
    "gzip": gzip.compress(PLAIN.encode()),
    "blank rows": "\n" + PLAIN.replace("\n", "\n\n,,,\n"),
    "no final newline": PLAIN.rstrip(),
    "trailing commas": PLAIN.replace("\n", ",\n"),
    "quoted": each_line(PLAIN, lambda _, line: '"' + line.replace(",", '","') + '"'),
    "Excel's sep line": "sep=;\n" + PLAIN.replace(",", ";"),
    "a title": "Measurements,,,\n\n" + PLAIN,
    "numpy.savetxt": "# " + PLAIN.replace("1,0.5", "1.000e+00,5.000e-01"),
    "pandas's index": each_line(PLAIN, lambda index, line: f"{index - 1 if index else ''},{line}"),
}


def read(folder, content, label_column=None):
    path = folder / "data.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_csv(path, label_column)


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_a_table_reads_the_same(tmp_path, form):
    train = read(tmp_path, SAVED_AS[form]).train
    assert (train.x.tolist(), train.y.tolist()) == (X, Y)


@given(
    seed=st.integers(0, 1000),
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    name=st.sampled_from([None, "label", "Label", "CLASS"]),
    label_first=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_pixel_columns_become_images(tmp_path_factory, seed, delimiter, newline, name, label_first, encoding):
    pixels = np.random.RandomState(seed).randint(0, 256, (12, 64))
    pixels[:, [0, -1]] = 0
    labels = np.arange(12) % 4
    rows = list(zip(labels.tolist(), pixels.tolist(), strict=True))
    if name:
        rows.insert(0, (name, [f"pixel{index}" for index in range(64)]))
    table = [[label, *cells] if label_first else [*cells, label] for label, cells in rows]
    text = newline.join(delimiter.join(map(str, cells)) for cells in table)
    train = read(tmp_path_factory.mktemp("csv"), text.encode(encoding)).train
    assert train.x.dtype == np.uint8
    np.testing.assert_array_equal(train.x, pixels.reshape(12, 8, 8))
    np.testing.assert_array_equal(train.y, labels)


def test_words_are_classes_however_their_accents_and_spaces_are_encoded(tmp_path):
    data = read(tmp_path, "a,class\n1,red oak\n2,\u00e9rable\n3,red\u00a0oak\n4,e\u0301rable\n")
    assert (data.class_names, data.train.y.tolist()) == (("red oak", "\u00e9rable"), [0, 1, 0, 1])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["5€", "™", "½", "°C", "größe"])
def test_symbols_in_labels_are_never_misread(tmp_path, word, encoding):
    data = read(tmp_path, f"class,a\n{word},1\nx,2\n".encode(encoding))
    assert set(data.class_names) == {word, "x"}


@pytest.mark.parametrize("column", ["Kind", "last", "3"])
def test_the_label_column_settles_an_ambiguous_file(tmp_path, column):
    text = "first try,a,kind\n0,0.5,1\n1,1.5,0\n"
    with pytest.raises(InputError, match=r"both the first and the last could be.*--label-column"):
        read(tmp_path, text)
    train = read(tmp_path, text, column).train
    assert (train.x.tolist(), train.y.tolist()) == ([[0, 0.5], [1, 1.5]], [1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace(",0,41", ",41"), "row 3: 3 columns, where the first row has 4"),
        ("\n\n" + PLAIN.replace("7.75", "n/a"), "row 6, column 3 (b): 'n/a' is not a plain number. Fix"),
        (BODY.replace("0.5", "O.5", 1), "row 1, column 2: 'O.5' is not a plain number"),
        (PLAIN.replace("7.75", ""), "row 4, column 3 (b): '' is not a plain number"),
        (PLAIN.replace("7.75", "NaN"), "row 4, column 3 (b): 'NaN' is not a finite number"),
        (PLAIN.replace("52", '"1,052"'), "row 4, column 4 (c): '1,052' is not a plain number"),
        ("label,a,note\n0,1,ok\n1,2,ok\n", "column 3 (note): 'ok' is not a plain number. Nor is the rest"),
        ("label;a\n0;1,250\n1;2\n", "row 2, column 2 (a): '1,250' may be a decimal or a thousand"),
        ("label;a\n0;1,5\n1;2.5\n", "Use one decimal mark only"),
        (PLAIN.replace("\n2,", "\n,"), "row 4: the label is missing"),
        (PLAIN.replace("\n2,", "\ntwo,"), "row 4: the label 'two' is not a number"),
        ("a,class\n1,cat\n2,dog\n3,Cat\n", "row 4: the label 'Cat' is also spelled 'cat'"),
        (PLAIN.replace(",c\n", ",Label\n"), "has 2 columns called label"),
        ("label,a\n", "has no rows of data"),
        ("", "has no rows of data"),
        (b"PK\x03\x04\0\0", "is not a text file"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-12], "is a damaged gzip file"),
    ],
)
def test_faults_name_the_file_and_the_row(tmp_path, content, message):
    with pytest.raises(InputError) as caught:
        read(tmp_path, content)
    assert str(caught.value).startswith(str(tmp_path / "data.csv"))
    assert message in str(caught.value)
