"""The fixtures, in the order that they are built. Those without an underscore are public."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

import qualify
from qualify.errors import Failure, not_the_files_fault
from qualify.memory import give_back
from qualify.portable.logs import giving_up

if TYPE_CHECKING:
    from qualify import Candidate, Entry, Export, HostBuild, Plan, Reference


def _running(request: pytest.FixtureRequest) -> Any:
    return request.config.pluginmanager.get_plugin("qualify-running")


@pytest.fixture(scope="session")
def qualify_entry(request: pytest.FixtureRequest) -> Entry:
    """One selected entry of models.toml. The other fixtures follow it."""
    return _running(request).entry(request.param)


@pytest.fixture(scope="session")
def qualify_reference(request: pytest.FixtureRequest, qualify_entry: Entry) -> Iterator[Reference]:
    """The checkpoint, as eager FP32 PyTorch."""
    from qualify.reference.lone_file import LoneFile

    kind = qualify.Reference if qualify_entry.has_model else LoneFile
    with not_the_files_fault():
        reference = kind(qualify_entry, _running(request).run(qualify_entry.name))
    yield reference
    vars(reference).clear()  # Before the next model loads, whatever still refers to this one.
    give_back()


@pytest.fixture(scope="session")
def qualify_file(qualify_reference: Reference) -> Iterator[Candidate]:
    """The ONNX file, exported or supplied."""
    from qualify.candidate.candidate import obtain_candidate
    from qualify.comparison.ahead import work_ahead

    with not_the_files_fault(), contextlib.closing(work_ahead(qualify_reference)) as meanwhile:
        candidate = obtain_candidate(qualify_reference, meanwhile)
    yield candidate
    vars(candidate).clear()


@pytest.fixture(scope="session")
def qualify_plan(qualify_reference: Reference, qualify_file: Candidate) -> Plan:
    """The cases to try."""
    return qualify.Plan(qualify_reference, qualify_file)


@pytest.fixture(scope="session")
def qualify_build(
    request: pytest.FixtureRequest, qualify_reference: Reference, qualify_file: Candidate
) -> Iterator[HostBuild]:
    """The engine that NVIDIA's builder makes on this machine, beside the other tests."""
    with contextlib.closing(qualify.HostBuild(qualify_reference, qualify_file)) as build:
        if any(item.name.startswith("test_engine_builds") for item in request.session.items):
            with giving_up("starting the builder early", Failure):  # That test reports it.
                build.start()
        yield build


@pytest.fixture(scope="session")
def export(
    qualify_reference: Reference, qualify_file: Candidate, qualify_plan: Plan, qualify_build: object
) -> Export:
    """The ONNX export of one selected entry of models.toml, ready to be compared with PyTorch."""
    from qualify.comparison.comparator import Comparator
    from qualify.comparison.recorder import Recorder

    comparator = Comparator(qualify_reference, qualify_file, qualify_plan)
    return qualify.Export(Recorder(comparator, qualify_reference.run))
