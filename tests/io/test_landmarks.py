import csv

import numpy as np
import pytest
import torch

from meshattn.io.landmark_names import CAESAR_NAMES, caesar_name
from meshattn.io.landmarks import as_landmarks, read_landmarks, write_landmarks

POINTS = {"Sellion": [1.5, -20.25, 1300], "Rt. Axilla, Ant.": [4, 5.125, 6]}
INDICES = {"Sellion": 0, "Rt. Axilla, Ant.": 1234}
LND = """SUBJECT_ID = made up
AUX_LAND = 75
STANDARD =
AUX =
  1    0  1  20.31   1.50  -20.25  1300.00 Sellion
  2 -999  1   0.00   0.00    0.00     0.00 Rt. Infraorbitale
 16    0  1   0.00   0.00    0.00     0.00 Rt. 10th Rib
 30    0  2   6.50   4.00   5.125     6.00 Rt. Axilla, Ant #Rt. Radial Styloid
 74    0  1   5.00   3.00    4.00     5.00 Butt Block
 75    0  1   5.00   3.00    4.00     5.00 Seat corner
END =
"""


@pytest.fixture
def read(tmp_path):
    def read(suffix, content, **options):
        path = tmp_path / f"marks.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return {name: np.asarray(mark).tolist() for name, mark in read_landmarks(path, **options).items()}

    return read


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("lnd", LND),
        ("LND", LND.replace("\n", "\r\n")),
        ("csv", 'name,x,y,z\nSellion,1.5,-20.25,1300\nCrotch,,,\n"Rt. Axilla, Ant.",4,5.125,6'),
        ("csv", "\ufeffname,x,y,z,note\r\nSellion,1.5,-20.25,1300,\r\nRt. Axilla, Ant.,4,5.125,6,ok\r\n"),
        ("csv", "name,x,y,z,\nSellion,1.5,-20.25,1300,\nRt. Axilla, Ant.,4,5.125,6\nCrotch,NA,NA,NA,\n,,,,"),
        ("csv", "name,note,x,y,z,\nSellion,ok,1.5,-20.25,1300,\nRt. Axilla, Ant.,ok,4,5.125,6"),
        ("csv", "sep=;\nName;X;Y;Z\nSellion;1,5;-20,25;1.300,0\nRt. Axilla, Ant.;4;5,125;6"),
        ("csv", 'name,x,y,z\nSellion,"1,5","-20,25",1300\nRt. Axilla, Ant.,4,"5,125",6'),
        (
            "csv",
            "x, y, z\n\nZ (mm),x_mm,Y [mm],Landmark\n1300,1.5,-20.25,Sellion\n6,4,5.125,Rt. Axilla, Ant.",
        ),
        ("csv", "index,name,x,y,z\n0,Sellion,1.5,-20.25,1300\n# moved\n1,Rt. Axilla, Ant.,4,5.125,6"),
        ("csv", ",x,y,z\nSellion,1.5,-20.25,1300\nRt. Axilla, Ant.,4,5.125,6\nButt Block,1,2,3"),
        ("csv", "Subject,7\nSellion,1.5,-20.25,1300\nRt. Axilla, Ant.,4,5.125,6\nCrotch,-999,-999,-999"),
        ("csv", "Größe\nSellion;1,5;-20,25;1 300\nRt. Axilla, Ant.;4;5,125;6".encode("cp1252")),
        ("tsv", "name\tx\ty\tz\nCrotch\t\t\t\nSellion\t1.5\t-20.25\t1.3e3\nRt. Axilla, Ant.\t4\t5.125\t6"),
        ("txt", "1.5 -20.25  1300 Sellion\n4 5.125 6 Rt. Axilla, Ant.\n"),
        ("txt", "# name x y z\nSellion 1.5 -20.25 1300\nRt. Axilla, Ant. 4 5.125 6\n"),
        ("json", '{"Sellion": [1.5, -20.25, 1300], "Crotch": null, "Rt. Axilla, Ant.": [4, 5.125, 6]}'),
        (
            "json",
            '{"subject": 7, "landmarks": [{"name": "Sellion", "x": 1.5, "y": -20.25, "z": 1300},'
            '{"label": "right anterior axilla", "position": [4, 5.125, 6], "confidence": 1}]}',
        ),
    ],
)
def test_positions_read_the_same_in_every_form(read, suffix, content):
    assert read(suffix, content) == POINTS


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("csv", "name,index\nSellion,0\nCrotch,\nRt. Axilla, Ant.,1234.0"),
        ("csv", "Vertex;Landmark\n0;Sellion\n1234;Rt. Axilla, Ant."),
        ("txt", "Sellion 0\nRt. Axilla, Ant. 1234"),
        ("json", '{"Sellion": 0, "Rt. Axilla, Ant.": {"index": 1234}}'),
        ("json", '[{"name": "Sellion", "vertex": 0}, {"name": "Rt. Axilla, Ant.", "vertex": 1234}]'),
    ],
)
def test_indices_read_the_same_in_every_form(read, suffix, content):
    assert read(suffix, content) == INDICES


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", "name,x,y,z\nSelion,1,2,3", r"line 2: 'Selion' is not .* nearest name is 'Sellion'"),
        ("csv", "name,x,y,z\nSellion,1,2,3\nSELLION,,,", r"line 3: 'Sellion' is given twice.*line 2"),
        ("csv", "name,x,y,z\nSellion,1,,3", "line 2: 'Sellion' needs three"),
        ("csv", "name,x,y,z\nSellion,1,2,inf", "line 2: 'Sellion' needs three"),
        ("csv", "name,x,y,z\nSellion,1,2,3..5", "line 2: 'Sellion' needs three"),
        ("csv", "name,x,y,z\n,1,2,3", "line 2: the landmark has no name"),
        ("csv", "name,x,y,z\nSellion,1,5,2,5,3,5", "line 2: .* decimals with points"),
        ("csv", "name;x;y;z\nSellion;1,234;2;3", "line 2: .* decimals or thousands"),
        ("csv", "name;x;y;z\nSellion;1.234;2,5;3", "line 2: .* decimals or thousands"),
        ("csv", "name;index\nSellion;1.000", "line 2: .* decimals or thousands"),
        ("csv", "name,index\nSellion,1.5", "line 2: .* whole vertex index"),
        ("csv", "name,x,y,z,x\nSellion,1,2,3,4", "line 1: several columns"),
        ("csv", "x,y,z,confidence\n1,2,3,4", "line 1: .* column called name"),
        ("csv", "name,index,x,y\nSellion,1,2,3", "line 1: .* all of x, y and z"),
        ("csv", "Sellion,1,2\nCrotch,1,2,3", "line 1: 'Sellion' needs three"),
        ("csv", "name,x,y,z\nSellion,,,", "no landmark has a position"),
        ("csv", "", "is empty"),
        ("csv", "\n", "no header"),
        ("csv", b"PK\3\4\x14\0\0\0", "not a text file"),
        ("json", '{"Sellion": 1,\n"Sellion": 2}', "entry 2: 'Sellion' is given twice"),
        ("json", '{"Sellion": true}', "whole vertex index"),
        ("json", '[{"name": "Sellion", "place": [1, 2, 3]}]', "entry 1: it needs x, y and z"),
        ("json", '{"Sellion": 1,\n"Crotch"', "line 2: it is not valid JSON"),
        ("json", "[[1, 2, 3]]", "list of objects"),
        ("lnd", LND.replace("END =", ""), "cut short"),
        ("lnd", LND.replace("20.31", ""), "line 5: expected seven numbers"),
        ("lnd", LND.replace("Sellion", "Nasion"), "line 5: 'Nasion' is not"),
        ("xlsx", "", "must end with"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(read, suffix, content, message):
    with pytest.raises(ValueError, match=rf"marks\.{suffix}.*{message}"):
        read(suffix, content)


def test_every_name_survives_common_respellings():
    for name in CAESAR_NAMES:
        plain = name.replace("Rt.", "Right").replace("Lt.", "Left").replace(",", "").replace(".", "")
        spellings = name, name.upper(), plain.lower().replace(" ", "_"), plain.replace(" ", "")
        assert set(map(caesar_name, spellings)) == {name}


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("RASIS", "Rt. ASIS"),
        ("acromion_L", "Lt. Acromion"),
        ("Left lateral femoral epicondyle", "Lt. Femoral Lateral Epicn"),
        ("R Fem Med Epic", "Rt. Femoral Medial Epicn"),
        ("Rt. Axilla, An", "Rt. Axilla, Ant."),
        ("Lt. Metatarsal-Phal. 1", "Lt. Metatarsal Phal. I"),
        ("Lt. Thelion/Bustpoin", "Lt. Thelion/Bustpoint"),
        ("right bust point", "Rt. Thelion/Bustpoint"),
        ("Rt. Thelion", "Rt. Thelion/Bustpoint"),
        ("Lt. Humeral L", "Lt. Humeral Lateral Epicn"),
    ],
)
def test_other_spellings(spelling, name):
    assert caesar_name(spelling) == name


@pytest.mark.parametrize(
    "spelling",
    ["Acromion", "10th Rib", "Rt. Radial", "Lt. Axilla", "Rt. Femoral", "Lt. Digit I", "Left knee", "Rt."],
)
def test_a_name_that_could_mean_something_else_is_refused(spelling):
    with pytest.raises(ValueError, match=r"could be|nearest name"):
        caesar_name(spelling)


def test_any_names_stay_as_written(read):
    assert read("csv", "name,index\nleft  hoof,3\n7,4", any_names=True) == {"left hoof": 3, "7": 4}


def test_a_mapping_takes_arrays_and_tensors():
    marks = as_landmarks({"sellion": torch.ones(3), "crotch": np.int32(4), "nuchale": None}, "the marks")
    assert {name: np.asarray(mark).tolist() for name, mark in marks.items()} == {
        "Sellion": [1, 1, 1],
        "Crotch": 4,
    }


def test_written_files_read_back_exactly(tmp_path):
    points = np.random.default_rng(0).normal(size=(73, 3)) * [1e-7, 1, 1e7]
    points[0] = np.nan
    path = tmp_path / "marks.csv"
    write_landmarks(path, CAESAR_NAMES, points, {"confidence": np.full(73, 0.1, "f"), "vertex": range(73)})
    assert path.read_text().splitlines()[:2] == ["name,x,y,z,confidence,vertex", "Sellion,,,,0.1,0"]
    marks = read_landmarks(path)
    assert tuple(marks) == CAESAR_NAMES[1:]
    np.testing.assert_array_equal(list(marks.values()), points[1:])
    with pytest.raises(ValueError, match="'confidence' must have shape"):
        write_landmarks(path, CAESAR_NAMES, points, {"confidence": [1]})
    assert len(read_landmarks(path)) == 72


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_excels_unicode_text(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("name\tx\ty\tz\nZoë\t1\t2\t3\n", encoding, newline="\r\n")
    assert read_landmarks(tmp_path / "a.txt", any_names=True)["Zoë"].tolist() == [1, 2, 3]


def test_names_stay_text_in_a_spreadsheet_and_read_back(tmp_path):
    names = ["=1+1", "+a", "-2", "-", "@SUM(A1)", "#1", "'=quoted", "'plain", '=T("a,b")']
    write_landmarks(tmp_path / "a.csv", names, -np.ones((len(names), 3)), {"=note": ["\t=2"] * len(names)})
    header, *rows = csv.reader((tmp_path / "a.csv").read_text().splitlines())
    assert header[-1] == "'=note"
    assert {(row[0][0], row[1], row[-1]) for row in rows} == {("'", "-1.0", "'\t=2")}
    assert list(read_landmarks(tmp_path / "a.csv", any_names=True)) == names
