"""qualify beside two plain scripts on ModernBERT-base. Run it on an idle machine.

python tests/benchmarks/speed.py [--several]
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from measuring import measure

HERE = Path(__file__).parent.resolve()
CHECKPOINT = "answerdotai/ModernBERT-base"
MAIN_JOB = ("-n", "auto", "--model", "modernbert")
NO_BUILDER = ("-k", "not engine_builds")
ROUNDS = 3


def show_phases(label, phases):
    print(f"  {label}: " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in phases.items()))


def module_times(root, total):
    phases = Counter()
    for case in ElementTree.parse(root / "reports/modernbert/junit.xml").iter("testcase"):
        phases[case.get("classname").rpartition("test_")[2]] += float(case.get("time"))
    phases["start and bundle"] = total - sum(phases.values())
    return {name: seconds for name, seconds in phases.items() if seconds > 0.05}


def ratio(label, value, yardstick):
    print(f"{label:<48}{value / yardstick:5.2f}")


def main(root, several):
    shutil.copy(HERE.parents[1] / "models.toml", root)
    shutil.copytree(HERE.parent / "regressions", root / "tests")
    env = os.environ | {"QUALIFY_CACHE": str(root / ".cache"), "PYTHONPATH": str(HERE)}

    def pytest(label, *args, cold=False):
        for folder in (".cache", "reports") if cold else ():
            shutil.rmtree(root / folder, ignore_errors=True)
        result = measure(label, [sys.executable, "-m", "pytest", *args], root, env)
        if args == MAIN_JOB:
            show_phases("by test module", module_times(root, result.seconds))
        return result

    def script(label, *cases):
        command = [sys.executable, HERE / "plain_script.py", CHECKPOINT, "plain.onnx", *cases]
        result = measure(label, command, root, env)
        show_phases("by phase", json.loads(result.output.splitlines()[-1]))
        return result

    pytest("recording the cases", "-p", "record_cases", "--model", "modernbert")
    baseline = script("baseline", "recorded")
    serial = pytest("cold, serial", "--model", "modernbert", cold=True)
    rounds = [
        {
            "script": script("one-sentence script"),
            "cold, no builder": pytest("cold, no builder", *MAIN_JOB, *NO_BUILDER, cold=True),
            "cold": pytest("cold", *MAIN_JOB, cold=True),
            "warm": pytest("warm", *MAIN_JOB),
            "one regression test": pytest("one test, warm", *MAIN_JOB, "-k", "short_row_beside"),
        }
        for _ in range(ROUNDS)
    ]
    cold = rounds[0]["cold"]
    print(f"\n{len(list(root.glob('recorded/*')))} cases")
    for label in rounds[0]:  # A machine's speed drifts, so each round has its own yardstick.
        seconds = median(own[label].seconds for own in rounds)
        times = median(own[label].seconds / own["script"].seconds for own in rounds)
        ratio(f"{label} ({seconds:.1f} s) / script", times, 1)
    ratio("cold / baseline", cold.seconds, baseline.seconds)
    ratio("-n auto / serial, one model", cold.seconds, serial.seconds)
    ratio("peak memory / 6 GB, one model", cold.gigabytes, 6)
    if several:
        with open(root / "models.toml", "a") as file:
            for at in range(4):  # Each range differs, so that no two share a cache entry.
                print(f'[models.m{at}]\nextends = "modernbert"', file=file)
                print(f"axes.sequence = [2, {512 - at}]", file=file)
        two = pytest("two models, cold", "-n", "auto", "--model", "m0,m1", cold=True)
        four = pytest("four models, cold", "-n", "auto", "--model", "m?", cold=True)
        one_by_one = pytest("four models, cold, serial", "--model", "m?", cold=True)
        ratio("-n auto / serial, four models", four.seconds, one_by_one.seconds)
        ratio("peak memory / 6 GB, four models", four.gigabytes, 6)
        ratio("peak memory, four models / two", four.gigabytes, two.gigabytes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--several", action="store_true", help="also run two and four models")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().several)
