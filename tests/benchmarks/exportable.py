"""Runs `qualify init` and the suite on a tiny random checkpoint of each architecture.

Each result is kept in the output folder, so a second run goes on where the first one stopped.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "harness"))

import architectures
import transformers
from architectures import Architecture
from project import Project

# Those that optimum-onnx exports come first, since people export them most.
POPULAR = Path(__file__).with_name("popular_architectures.txt").read_text().split()
VERDICTS = ("qualified", "rejected", "incomplete", "no task")


def in_order(every_task):
    others = [name for name in architectures.all_model_types() if name not in POPULAR]
    random.Random(0).shuffle(others)  # So that any first few are a fair draw.
    for name in [*POPULAR, *architectures.VARIANTS, *others]:
        tasks = architectures.tasks_of(name.partition("+")[0])
        for task in tasks if every_task else tasks[:1]:
            yield Architecture(name, task)


def result_file(architecture, output):
    return output / f"{architecture.name}.{architecture.task}.json"


def measure(architecture, output):
    started = time.monotonic()
    root = output / "projects" / f"{architecture.name}.{architecture.task}"
    shutil.rmtree(root, ignore_errors=True)
    result = vars(architecture) | verdict_of(architecture, Project(root, root / "cache"))
    result["seconds"] = round(time.monotonic() - started)
    result_file(architecture, output).write_text(json.dumps(result, indent=1))
    if result["verdict"] in ("qualified", "not built"):
        shutil.rmtree(root)
    summary = f"{result['verdict']:<11}{result['seconds']:>4} s  {result['detail'][:110]}"
    print(f"{architecture.name:<26}{architecture.task:<23}{summary}", flush=True)


def verdict_of(architecture, project):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        architectures.save_checkpoint(architecture, project.root / "checkpoint")
    except architectures.NotBuilt as problem:
        return {"verdict": "not built", "detail": str(problem)}
    initialised = project.qualify("init", "checkpoint", "--name=model")
    if initialised.returncode:
        return {"verdict": "no task", "detail": initialised.stdout}
    ran = project.pytest("--model=model")
    (project.root / "pytest.log").write_text(ran.stdout)
    signoff = project.signoff("model")
    if signoff["verdict"] == "qualified":
        return {"verdict": "qualified", "detail": signoff["export"]["exporter"]}
    return {"verdict": signoff["verdict"], "detail": project.told("model")}


def print_table(results):
    built = [result for result in results if result["verdict"] != "not built"]
    print(f"\n| Task | Tried | {' | '.join(VERDICTS)} |\n|{'---|' * (len(VERDICTS) + 2)}")
    for task in [*architectures.AUTO_CLASSES, "all"]:
        counts = Counter(result["verdict"] for result in built if task in ("all", result["task"]))
        if counts:
            cells = " | ".join(str(counts[verdict]) for verdict in VERDICTS)
            print(f"| {task} | {counts.total()} | {cells} |")
    for verdict in (*VERDICTS[1:], "not built"):
        names = [result["name"] for result in results if result["verdict"] == verdict]
        print(f"\n{verdict} ({len(names)}): {', '.join(names)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run these again, and no others")
    parser.add_argument("--first", type=int, help="stop after this many")
    parser.add_argument("--every-task", action="store_true", help="not only the usual task of each")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--output", type=Path, default=Path("build/architectures"))
    args = parser.parse_args()
    output = args.output.absolute()
    output.mkdir(parents=True, exist_ok=True)

    listed = list(in_order(args.every_task))
    if args.names:
        due = [each for each in listed if each.name in args.names]
    else:
        due = [each for each in listed[: args.first] if not result_file(each, output).exists()]
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(measure, each, output) for each in due]:
            job.result()
    files = (result_file(each, output) for each in listed)
    print_table([json.loads(file.read_text()) for file in files if file.exists()])


if __name__ == "__main__":
    main()
