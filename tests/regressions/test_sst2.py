import pytest

pytestmark = pytest.mark.model("distilbert-sst2")


def test_praise_is_positive(export):
    assert export.predict(["I loved it"]) == ["POSITIVE"]


def test_padding_does_not_turn_a_complaint(export):
    praise = "A warm, funny and wise film. " * 20
    assert export.predict(["Awful.", praise]) == ["NEGATIVE", "POSITIVE"]
