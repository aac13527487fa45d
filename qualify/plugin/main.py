"""The real plugin: options, and the parts that each kind of process needs."""

import os
from collections.abc import Generator

import pytest

from qualify.devices.options import add_device_options
from qualify.errors import ConfigError
from qualify.plugin.project_root import RUNNING_MODELS

_parser: list[pytest.Parser] = []  # Kept, to tell what was typed from what a setting added.


def pytest_addoption(parser: pytest.Parser) -> None:
    _parser[:] = [parser]
    add = parser.getgroup("qualify", "qualifying ONNX exports").addoption
    add(
        "--model",
        action="append",
        default=[],
        metavar="NAME",
        help="entry of models.toml to qualify; repeatable, takes commas, globs and 'all'",
    )
    add("--models-file", metavar="PATH", help="default: models.toml at the project's root")
    add("--reports", metavar="DIR", help="default: reports/ at the project's root")
    add("--checkpoint", metavar="PATH", help="use this checkpoint for the one selected model")
    add("--onnx", metavar="PATH", help="qualify this existing file for the one selected model")
    add("--target", metavar="NAME", help="use this JetPack profile for the one selected model")
    add("--baseline", metavar="BUNDLE", help="hold the one selected model to this one's metrics")
    add(
        "--depth",
        choices=("smoke", "standard", "deep"),
        default="standard",
        help="how many cases to run; smoke never signs off",
    )
    add("--fresh", action="store_true", help="ignore the cache, and run everything")
    add("--sweep-seed", type=int, metavar="N", help="vary the sweep; default: 0")
    add("--case", metavar="PATH", help="run only this saved case")
    # A project may have a --device of its own, for PyTorch. conftest.py has been read by now.
    if parser.parse_known_and_unknown_args(["--device=probe"])[1]:
        add_device_options(add)


def pytest_configure(config: pytest.Config) -> None:
    """Read the settings, and register the plugin's objects. A mistake is a usage error."""
    config.addinivalue_line("markers", "model(*names): run this test only for these models")
    config.addinivalue_line("markers", "more_cases: skip this test once a case has failed")
    if config.option.help:
        return
    from qualify.plugin.settings import WouldBeLost, read_settings

    try:
        settings = read_settings(config, *_parser)
    except ConfigError as error:
        if not isinstance(error, WouldBeLost):
            from qualify.plugin.stale_signoffs import withdraw

            withdraw(
                config, _parser[0], [*config.getini("addopts"), *config.invocation_params.args]
            )
        raise pytest.UsageError(str(error)) from None

    from qualify.plugin.collection import Collection
    from qualify.plugin.controller import Controller
    from qualify.plugin.running import Running
    from qualify.plugin.transport import worker_link

    held = (f"{entry.file}:{entry.family or name}" for name, entry in settings.entries.items())
    environment = pytest.MonkeyPatch()
    environment.setenv(RUNNING_MODELS, "\n".join(held))
    config.add_cleanup(environment.undo)
    config.pluginmanager.import_plugin("qualify.plugin.fixtures")
    if hasattr(config, "workerinput"):
        link = worker_link(config)
    else:
        controller = Controller(config, settings)
        config.pluginmanager.register(controller, "qualify-controller")
        link = controller.receive
    config.pluginmanager.register(Collection(settings, link), "qualify-collection")
    config.pluginmanager.register(Running(config, settings, link), "qualify-running")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    """Keep `-n auto` to the workers that the cores and the memory can serve."""
    from qualify.plugin.resources import affordable_workers

    workers = yield
    if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return workers
    names, option = config.option.model, config.option
    one_model = len(names) == 1 and names != ["all"] and not set(names[0]) & set(",*?[")
    if one_model and (option.keyword or option.case):  # Starting workers would take longest.
        return 0
    return min(workers, affordable_workers())
