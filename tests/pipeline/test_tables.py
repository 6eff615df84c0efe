import gzip

import numpy as np
import pandas as pd
import pytest

from brainbraid.pipeline.errors import DataError
from brainbraid.pipeline.features import read_features
from brainbraid.pipeline.people import levels, numbers, read_people
from brainbraid.pipeline.table_writing import write_rows, write_table
from brainbraid.pipeline.tables import read_table

PEOPLE = "participant_id\tdiagnosis\nsub-001\tAD\nsub-002\tCN\nsub-010\tAD\n"
CLEAN = "participant_id\tleft\tright\nsub-001\t1.5\t-2\nsub-010\tn/a\t0.25\n"
EXPECTED = [[1.5, -2], [np.nan, np.nan], [np.nan, 0.25]]


def folder_with(tmp_path, name, content):
    (tmp_path / "participants.tsv").write_text(PEOPLE)
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("volume.tsv", CLEAN),
        ("volume.csv", CLEAN.replace("\t", ",")),
        ("volume.tsv", CLEAN.replace("\t", ",")),
        ("volume.tsv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("volume.csv", CLEAN.replace("\t", ";").replace(".", ",")),
        ("volume.tsv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("volume.tsv", "\n" + CLEAN.replace("\n", "\n\n\t\t\n")),
        ("volume.csv", "Volumes, by hand\n\n" + CLEAN.replace("\t", ",")),
        ("volume.csv", "Volumes,,\n" + CLEAN.replace("\t", ",")),
        ("volume.tsv", CLEAN.replace("sub-", "").replace("participant_id", "SubjID ")),
        ("volume.tsv", CLEAN.replace("participant_id", "Measure:volume").replace("n/a", "")),
        ("volume.csv", '"","left","right"\n"sub-010",NA,0.25\n"sub-001",1.5,\N{MINUS SIGN}2'),
        ("volume.csv", '"",SubjID,left,right\n"1",001,1.5,-2\n"2",010,NA,0.25\n'),
        ("volume.csv", ",participant_id,left,right\n0,sub-001,1.5,-2\n1,sub-010,,0.25\n"),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, name, content):
    data = read_features(folder_with(tmp_path, name, content))
    assert data.X.columns.tolist() == ["volume:left", "volume:right"]
    np.testing.assert_array_equal(data.X, EXPECTED)
    assert data.present["volume"].tolist() == [True, False, True]


def test_a_spreadsheet_reads_as_the_clean_table(tmp_path):
    rows = [
        ["A title", "", ""],
        [""] * 3,
        ["participant_id", "left", "right"],
        ["001", 1.5, -2],
        ["010", None, 0.25],
    ]
    folder = folder_with(tmp_path, "notes.txt", "not a table")
    pd.DataFrame(rows).to_excel(folder / "volume.xlsx", header=False, index=False)
    np.testing.assert_array_equal(read_features(folder).X, EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("0.25", ">1700"), r"volume.tsv, column 'right', row 3: .* '>1700'"),
        (CLEAN.replace("0.25", "inf"), r"column 'right', row 3"),
        (CLEAN.replace("0.25", "1e60"), r"column 'right', row 3"),
        (CLEAN.replace("sub-010", ""), r"row 3: no participant"),
        (CLEAN.replace("1.5", "1,500").replace("0.25", "2"), r"column 'left', row 2: .*thousands"),
        (CLEAN.replace("sub-010", "001"), r"rows 2 and 3: sub-001 appears twice"),
        (CLEAN.removesuffix("\t0.25\n"), r"row 3: 2 cells under a header of 3"),
        (CLEAN.replace("right", "left"), r"more than one column named 'left'"),
        (CLEAN.replace("sub-0", ""), r"leading zeros"),
        (CLEAN.replace("sub-0", "x"), r"No row of .* is in the participants table"),
        (CLEAN.encode("utf-16"), r"not UTF-8"),
        (CLEAN.splitlines()[0], r"a header but no rows"),
        ("", r"no header"),
        (CLEAN.split("\n", 1)[1], r"no header"),
        (CLEAN.removeprefix("participant_id\t"), r"3 cells under a header of 2"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_features(folder_with(tmp_path, "volume.tsv", content))


def test_unmatched_rows_are_listed(tmp_path):
    data = read_features(folder_with(tmp_path, "volume.tsv", CLEAN + "sub-777\t1\t1\n"))
    assert len(data.X) == 3
    assert "sub-777" in data.notes[0]


def test_spellings_are_one_column_and_one_level(tmp_path):
    (tmp_path / "participants.csv").write_text(
        "id,SEX ,Group,age\n1,M,AD,70\n2,male,ad ,89+\n3,F,CN,3\n4,M,AD,5"
    )
    people = read_people(tmp_path)
    assert levels(people["sex"]).tolist() == ["M", "M", "F", "M"]
    assert levels(people["group"]).tolist() == ["AD", "AD", "CN", "AD"]
    assert numbers(people, "group") is None
    with pytest.raises(DataError, match=r"participants.csv, column 'age', row sub-2: .*'89\+'"):
        numbers(people, "age")


def test_visits_take_their_own_values_before_the_persons(tmp_path):
    (tmp_path / "participants.tsv").write_text("participant_id\tage\tsex\nsub-1\t70\tF\nsub-2\t60\tM\n")
    (tmp_path / "sub-1").mkdir()
    (tmp_path / "sub-1" / "sub-1_sessions.tsv").write_text("session_id\tage\nses-a\tn/a\nses-b\t72\n")
    (tmp_path / "phenotype").mkdir()
    (tmp_path / "phenotype" / "dx.tsv").write_text("participant_id\tsession_id\tdx\n1\ta\tMCI\n1\tb\tAD\n")
    (tmp_path / "genes.tsv").write_text("participant_id\te4\nsub-1\t2\nsub-2\t0\n")
    data = read_features(tmp_path)
    assert data.people.index.tolist() == [("sub-1", "ses-a"), ("sub-1", "ses-b"), ("sub-2", "")]
    assert data.people.fillna("").to_numpy().tolist() == [
        ["70", "F", "MCI"],
        ["72", "F", "AD"],
        ["60", "M", ""],
    ]
    assert data.X["genes:e4"].tolist() == [2, 2, 0]


def test_formulas_are_written_as_text_and_read_back(tmp_path):
    table = pd.DataFrame({"=name": ["=1+1", "@x", "-1", "+A1", "a\tb"], "value": [1.0, np.nan, -2, 3, 4]})
    write_table(tmp_path / "out.tsv", table)
    assert (tmp_path / "out.tsv").read_text().startswith("'=name\tvalue\n'=1+1\t1\n'@x\tn/a\n-1\t-2\n'+A1")
    assert read_table(tmp_path / "out.tsv")["=name"].tolist() == table["=name"].tolist()


def test_wide_numbers_survive_exactly(tmp_path):
    values = np.random.default_rng(0).lognormal(0, 8, (3, 50)).astype(np.float32)
    values[1, 2] = np.nan
    keys = pd.DataFrame({"participant_id": ["sub-001", "sub-002", "sub-010"]})
    rows = ["\t".join(map(str, row)).encode() for row in values]
    write_rows(folder_with(tmp_path, "x", "") / "wide.tsv", keys, [f"f{j}" for j in range(50)], rows)
    np.testing.assert_array_equal(read_features(tmp_path).X, values)


def test_raw_freesurfer_and_enigma_sheets_are_feature_tables(shared, tmp_path):
    for cohort, sheet, width in (("aomic_piop2", "*aseg*.tsv", 226), ("enigma_epilepsy", "metr2*.csv", 20)):
        source = shared / "cohorts" / cohort
        folder = tmp_path / cohort
        folder.mkdir()
        (folder / "participants.tsv").symlink_to(source / "participants.tsv")
        raw = next((source / "original").glob(sheet))
        (folder / raw.name).symlink_to(raw)
        expected = pd.read_csv(raw, sep=None, engine="python", index_col=0).sort_index()
        assert len(expected) == width
        np.testing.assert_allclose(read_features(folder).X, expected, rtol=1e-6)


def test_a_table_beyond_the_limits_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("brainbraid.pipeline.tables.MOST_BYTES", 10**6)
    with pytest.raises(DataError, match="over the limit of 1 MB"):
        read_features(folder_with(tmp_path, "volume.tsv.gz", gzip.compress(CLEAN.encode() * 50_000)))


def test_a_visit_spelt_in_two_ways_is_refused(tmp_path):
    (tmp_path / "sessions.csv").write_text("participant_id,session_id,age\nsub-001,ses-01,70\n")
    with pytest.raises(DataError, match="both ses-01 and ses-1"):
        read_features(folder_with(tmp_path, "volume.tsv", "participant_id\tsession\tleft\nsub-001\t1\t2\n"))


def test_a_comma_separated_network_of_400_regions_is_read(tmp_path):
    names = ",".join(f"edge{number}" for number in range(79_800))
    data = read_features(folder_with(tmp_path, "network.csv", f"id,{names}\n002{',0.5' * 79_800}\n"))
    assert data.X.sum(axis=1).tolist() == [0, 39_900, 0]


def test_a_tidy_table_is_parsed_in_blocks_and_never_held_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr("brainbraid.pipeline.tables._BLOCK_BYTES", 32)
    folder = folder_with(tmp_path, "volume.tsv", CLEAN + "\n")
    monkeypatch.setattr("brainbraid.pipeline.tables.open_table", None)
    np.testing.assert_array_equal(read_features(folder).X, EXPECTED)


def test_one_column_in_two_spellings_is_merged_unless_they_disagree(tmp_path):
    (tmp_path / "participants.csv").write_text("id,Sex,SEX\n1,M,\n2,,F\n3,F,F\n")
    assert read_people(tmp_path)["sex"].tolist() == ["M", "F", "F"]
    (tmp_path / "participants.csv").write_text("id,Sex,SEX\n1,M,F\n")
    with pytest.raises(DataError, match="'Sex' and 'SEX' are one name, and disagree"):
        read_people(tmp_path)
