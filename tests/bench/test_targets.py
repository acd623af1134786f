"""Targets, floors, and the page that reports them."""

import pytest

from bench import page
from bench.results import GROWTH, HELD_OUT, Entry, Floor, Results, Row, Target
from bench.suite import CASES


def row(ms=2.0, size="tiny", **fields):
    ours = Entry("meshattn", "agrees", samples_ms=[ms], peak_bytes=3_000_000)
    rival = Entry("eager", "agrees", samples_ms=[6.0], peak_bytes=12_000_000)
    return Row("knn", size, "forward", ours, [], [rival], **fields)


def results(*rows):
    return Results("the command", "a date", "cpu", "a chip", 2, {}, list(rows))


@pytest.mark.parametrize(
    ("met", "missed"),
    [
        (Target(3), Target(3.1)),
        (Target(3, memory_share=0.25), Target(3, memory_share=0.2)),
        (Target(ms=2), Target(ms=1.9)),
        (Target(megabytes=3), Target(megabytes=2.9)),
    ],
)
def test_every_part_of_a_target_counts(met, missed):
    assert row(target=met).meets_target and not row(target=missed).meets_target


def test_without_a_rival_no_speedup_is_met():
    alone = row(target=Target(1))
    alone.rivals[0].status = "disagrees"
    assert not alone.meets_target


def test_the_page_counts_misses_keeps_them_and_gives_floors_and_growth(tmp_path):
    rows = [
        row(target=Target(2), floor=Floor(10**6, 10**6, 10**10, 10**9)),
        row(5.0, "odd", group=HELD_OUT, target=Target(1.5), floor=Floor(10**6, 0, 10**10, 10**9)),
        row(0.25, "tinier", group=GROWTH, tenfold="tiny"),
    ]
    results(*rows).save(tmp_path / "cpu.json")
    loaded = Results.load(tmp_path / "cpu.json")
    assert loaded.rows == rows
    text = page.markdown(loaded)
    assert "1 of the 2 rows" in text and "| knn | 3.00x (1 of 1) |  | 1.20x (0 of 1) |" in text
    assert "| 3.00x | 2x | 50% FMA |" in text
    assert "| 1.20x | 1.5x **missed** | 2.0% bytes |" in text.split("### Held out")[1]
    assert "| tinier | 0.250 | tiny | 2.00 | 8.00x |" in text


def test_no_two_rows_share_a_name_and_each_growth_row_has_its_partner():
    for cases in CASES.values():
        assert len({(case.group, case.label) for case in cases}) == len(cases)
        assert {case.tenfold for case in cases if case.group == GROWTH} <= {case.label for case in cases}
