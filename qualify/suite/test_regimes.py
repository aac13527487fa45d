from qualify import Export, Plan, not_applicable


def test_regimes(export: Export, qualify_plan: Plan) -> None:
    """Parity at the cheapest shape of every regime, and on both sides of its edges."""
    for case in qualify_plan.cases("regimes") or not_applicable("smoke depth reads no regimes"):
        export.compare(case).assert_parity()
    for case in qualify_plan.cases("device-only"):
        export.leave_to_device(case)


def test_branches_on_values(export: Export, qualify_plan: Plan) -> None:
    """Where PyTorch's code looks at the input's values, parity on each way that it can go."""
    for case in qualify_plan.cases("branches") or not_applicable("no input turns a branch"):
        export.compare(case).assert_parity()
