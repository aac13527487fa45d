import pytest

from qualify import Case

pytestmark = pytest.mark.model("modernbert")


def test_short_row_beside_a_long_one(export):
    export.compare(["ok", "word " * 300]).assert_parity()


def test_padding_that_fills_a_whole_window(export):
    """From 65 pad tokens on, one sees nothing but padding, and a mask of -inf gives NaN."""
    case = Case(shape={"batch": 2, "sequence": 70}, rows={"sequence": [70, 4]})
    export.compare(case).assert_parity()
