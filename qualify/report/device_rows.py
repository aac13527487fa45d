"""A replay's result as one row of a table, for the terminal and the page."""

from qualify.portable.replay.report import DeviceReport

HEADINGS = ("module", "verdict", "JetPack", "p50", "p95", "memory", "power mode")


def machine_name(report: DeviceReport) -> str:
    machine = report["machine"]
    if not machine.get("jetson"):
        return "not a Jetson"
    return machine.get("module_name") or machine.get("board") or "a Jetson"


def cells(module: str | None, verdict: str, report: DeviceReport | None) -> tuple[str, ...]:
    """The row under `HEADINGS`. `report` is None if the module has no result."""
    if report is None:
        return module or "-", verdict, "-", "-", "-", "-", "-"
    timed, memory = report.get("latency_ms"), report.get("peak_memory_mb")
    return (
        machine_name(report),
        verdict,
        report["machine"].get("jetpack") or "-",
        f"{timed['p50']:.3g} ms" if timed else "-",
        f"{timed['p95']:.3g} ms" if timed else "-",
        f"{memory:,} MB" if memory else "-",
        report.get("power_mode") or "-",
    )
