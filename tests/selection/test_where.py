"""A condition compares each cell as what it is, or stops the command."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from pipeline.errors import ConfigError
from pipeline.selection.filters.cells import IncomparableError
from pipeline.selection.filters.where import Condition
from tests.support import formats

COLUMNS = {
    "licenses": pa.array([["mit"], ["gpl-3.0"], ["mit", "agpl-3.0"], [], None]),
    "single": pa.array([0.9, 0.1, 0.7, 0.90001, float("nan")], pa.float32()),
    "half": pa.array(np.array([0.9, 0.1, 0.7, 0.91, 0], np.float16)),
    "double": pa.array([0.9, 0.89999999, 0.7, 2.703125, None]),
    "singles": pa.array([[0.1, 0.9], [0.1], [], [None], None], pa.list_(pa.float32())),
    "price": pa.array([Decimal("1.10"), Decimal("2.00"), None, None, None]),
    "ok": pa.array([True, False, None, True, False]),
    "day": pa.array([date(2024, 3, 5), date(2023, 12, 31), date(2024, 3, 6), None, None]),
    "seen": pa.array([datetime(2024, 3, day, 10, tzinfo=UTC) for day in range(3, 8)]),
}


@pytest.fixture(scope="module")
def table(new_mill):
    mill = new_mill()
    mill.write("a.parquet", formats.parquet(pa.table(COLUMNS | {"text": ["some text"] * 5})))
    mill.run(corpus__keep_fields=list(COLUMNS))
    return mill


def kept(mill, *conditions, **keys):
    removed = {row["row"] for row in mill.removed(select__where=list(conditions), **keys)}
    return [row["row"] for row in mill.rows() if row["row"] not in removed]


def meets(cell, condition):
    return Condition.parse(f"field {condition}", "select.where").comparison.is_met_by(cell)


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        ("licenses not in gpl-3.0,agpl-3.0", [0, 3]),
        ("licenses == mit", [0, 2]),
        ("single>=0.9", [0, 3]),
        ("single<=0.1", [1]),
        ("single in 0.7,0.9", [0, 2]),
        ("half>=0.9", [0, 3]),
        ("double>=0.9", [0, 3]),
        ("double>2.703", [3]),
        ("singles>=0.9", [0]),
        ("price==1.1", [0]),
        ("ok==1", [0, 3]),
        ("day>=2024", [0, 2]),
        ("seen<=2024-03-05", [0, 1, 2]),
    ],
)
def test_a_column_of_a_table_is_compared_by_its_type(table, condition, rows):
    assert kept(table, condition) == rows


def test_the_columns_stay_strings(table):
    first = table.rows()[0]
    assert (first["licenses"], first["ok"], first["day"]) == ('["mit"]', "true", "2024-03-05")


@pytest.mark.parametrize(
    ("cell", "condition", "is_met"),
    [
        ("['mit', 'gpl-3.0']", "not in gpl-3.0", False),
        ("['mit' 'gpl-3.0']", "== gpl-3.0", True),
        ('[["a"], ["b"]]', "== b", True),
        ("[]", "!= []", False),
        ("[deleted]", "!= ann", True),
        ("a,b", "in 'a,b','c'", True),
        ("9007199254740993", "== 9007199254740992", False),
        ("0.8999999761581421", "== 0.8999999761581421", True),
        ("0.8999999761581421", "< 0.9", False),
        ("0.5", "> 0.49999999", True),
        ("1700000128.0", "> 1700000100", True),
        ("-Infinity", "< 0", True),
        ("NaN", "!= 3", False),
        ("nan", "== nan", True),
        ("10", "< '9'", True),
        ("n/a", "in 3,unknown", False),
        ("TRUE", "== true", True),
        ("true", "> 0", True),
        ("false", "== no", True),
        ("0", "== false", True),
        ("Yes", "!= true", False),
        ("n", "== no", False),
        ("True", "!= maybe", True),
        ("2023-14", ">= 2023-06", True),
        ("2024-03-05T23:30:00-05:00", "== 2024-03-06", True),
        ("2024-03-05 10:00:00", ">= 2024-03-05T09:00", True),
        ("2024-03-05T10:00:00Z", "> 2024-03-05", False),
        ("2024-03-31", "<= 2024-03", True),
        ("2023", "< 2024-06-01", True),
        ("9 Mar 2023", ">= '2024-01-01'", False),
        ("2024-03-05", "> 1 March 2024", True),
        ("01/02/2024", ">= 2023-06-01", True),
        ("01/02/2024", ">= 01/15/2024", False),
        ("01/02/2024", ">= 15/01/2024", True),
    ],
)
def test_a_cell_is_compared_as_what_it_is(cell, condition, is_met):
    assert meets(cell, condition) == is_met


@pytest.mark.parametrize(
    "cell",
    [
        "2024/3/25",
        "20240325",
        "20240325101500",
        "25.03.2024",
        "3/25/2024",
        "25/03/2024 10:15",
        "3/25/2024 12:05:00 AM",
        "25-Mar-2024",
        "March 25, 2024",
        "Monday, March 25th, 2024 at 3:00 pm",
        "Mon, 25 Mar 2024 10:15:00 GMT",
        "Sun, 24 Mar 2024 20:15:00 -0700 (PDT)",
        "Sun, 24 Mar 2024 20:15:00 EDT",
        "2024-03-25 10:15:00 UTC",
        "2024年3月25日",
    ],
)
def test_a_date_in_any_usual_form_is_compared_in_time(cell):
    conditions = ("> 2024-03-24", "== 2024-03-25", "< 2024-03-26", "< 2024-03-25", "> 2024-03-25")
    assert [meets(cell, condition) for condition in conditions] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("cell", "condition", "reason"),
    [
        ("n/a", ">= 3", "is not a number"),
        ("3,5", "!= 3", "is not a number"),
        ('["a"]', "> 1", "is not a number"),
        ('{"a": 1}', "!= x", "holds an object"),
        ("maybe", "!= true", "is not true or false"),
        ("yesterday", ">= 2024-01-01", "is not a date"),
        ("1700000000", ">= 2024-01-01", "is not a date"),
        ("True", ">= abc", "is true or false, whereas 'abc' is not"),
        ("[false]", "< abc", "is true or false, whereas 'abc' is not"),
        ("2024-03-05", ">= today", "whereas 'today' is not"),
        ("01/02/2024", ">= 2024-01-15", "day or the month first"),
        ("25/02/2024", ">= 01/15/2024", "does not have the month first"),
        ("2024", ">= 2024-06-01", "too rough"),
    ],
)
def test_a_cell_that_cannot_be_compared_is_no_verdict(cell, condition, reason):
    with pytest.raises(IncomparableError) as raised:
        meets(cell, condition)
    assert reason in raised.value.reason


@pytest.mark.parametrize("operator", ["<", "<=", ">", ">=", "==", "not in"])
def test_the_cells_that_are_judged_at_once_get_the_verdicts_that_they_get_one_by_one(operator):
    numbers = ["0.9", "0.8999999761581421", "0.9000001", "0.89", "-3", "12", "1e-05", "0", "-0.0"]
    dates = [f"2024-03-{day:02}{time}" for day in range(1, 10) for time in ("", "T00:10+14:00", " 23:50:00-12:00")]
    for cells, value in ((numbers, "0.9"), (numbers, "0"), (dates, "2024-03-05"), (dates, "2024-03-05T12:00")):
        comparison = Condition.parse(f"field {operator} {value}", "select.where").comparison
        *verdicts, of_null = comparison.clear_verdicts(pa.array([*cells, None]))
        judged = {cell: verdict for cell, verdict in zip(cells, verdicts, strict=True) if verdict >= 0}
        assert len(judged) > 5
        assert judged == {cell: comparison.is_met_by(cell) for cell in judged}
        assert of_null == -1


def test_an_ambiguous_date_in_the_condition_is_refused():
    with pytest.raises(ConfigError, match="YYYY-MM-DD"):
        meets("2024-01-01", ">= 01/02/2024")


def test_the_command_stops_and_quotes_the_cell_and_its_advice_works(mill):
    records = [{"id": 1, "score": 4}, {"id": "b", "score": "n/a"}, {"id": 3, "score": 2}]
    mill.write("a.jsonl", formats.lines(record | {"text": "text"} for record in records))
    mill.run(corpus__keep_fields=["score"])
    with pytest.raises(ConfigError, match=r"(?s)a.jsonl:1 \(b\).* 'n/a', which is not a number.*score != 'n/a'"):
        kept(mill, "score>=3")
    assert kept(mill, "score != 'n/a'", "score>=3") == [0]
    assert kept(mill, "id not in 1,2") == [1, 2]


def test_masking_keeps_different_values_apart_and_within_reach_of_a_condition(mill):
    authors = [f"author{number}@mail.org" for number in range(40)]
    records = [{"id": author, "author": author, "to": [author, "all"], "text": author[:8]} for author in authors]
    mill.write("a.jsonl", formats.lines(records))
    mill.run(corpus__keep_fields=["author", "to"], corpus__mask=["email"])
    assert "mail.org" not in str(mill.rows())
    assert len({row["author"] for row in mill.rows()}) == 40
    for field in ("id", "author", "to"):
        assert kept(mill, f"{field} in author3@mail.org,author5@mail.org") == [3, 5]
    (source,) = mill.select(select__validation_fraction=0.5, select__split_by="author").sources
    assert 10 <= source.validation_documents <= 30
    with pytest.raises(ConfigError, match="is masked"):
        kept(mill, "author<m")
