"""Runs again a case that an earlier failure saved."""

from qualify import Export, Plan


def test_saved_case(export: Export, qualify_plan: Plan) -> None:
    """Parity on the case that --case names. It is collected only with that option."""
    for case in qualify_plan.cases("saved"):
        export.compare(case).assert_parity()
