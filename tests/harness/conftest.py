import os

import hypothesis
import pytest

pytest.register_assert_rewrite("project")
from project import Project, classifier  # noqa: E402

os.environ.setdefault("OMP_NUM_THREADS", "1")
hypothesis.settings.register_profile(
    "harness", derandomize=True, database=None, deadline=None, max_examples=60
)
hypothesis.settings.load_profile("harness")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tiny import Checkpoints

    return Checkpoints(
        tmp_path_factory.mktemp("checkpoints"), int(os.environ.get("HARNESS_SEED", 0))
    )


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    """Makes projects that share one cache, so that most runs are warm."""
    cache = tmp_path_factory.mktemp("cache")
    return lambda: Project(tmp_path_factory.mktemp("a project"), cache)


@pytest.fixture
def project(new_project):
    return new_project()


@pytest.fixture(scope="session")
def signed_off(new_project, checkpoints):
    """A project whose one model, `tiny`, has qualified. Copy it before changing it."""
    entry = classifier(checkpoints["modernbert"], target="jetpack-5.1")
    project = new_project().models({"tiny": entry})
    project.write(
        "tests/test_cases.py",
        """
        def test_short_beside_long(export):
            export.compare(["ok", "word " * 300]).assert_parity()
        """,
    )
    project.first_run = project.pytest("-n", "2", "--junitxml=own.xml")
    assert project.first_run.returncode == 0, project.first_run.stdout
    return project


@pytest.fixture
def copied(signed_off, project):
    import shutil

    shutil.copytree(signed_off.root, project.root, dirs_exist_ok=True)
    return project
