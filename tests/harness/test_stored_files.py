"""Every release reads what earlier ones stored. Never regenerate an archive; add another."""

import shutil
from pathlib import Path

import pytest

from qualify import Case
from qualify.portable.replay import main as replay
from qualify.portable.replay.options import Options


@pytest.fixture
def stored(project):
    """A replayed bundle of the manual's vibration model, and two saved cases, in format 1."""
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), project.root)
    return project


def test_bundle_verifies_and_its_page_is_drawn(stored):
    result = stored.qualify("verify", "vibration")
    assert result.returncode == 0 and "not redrawn" not in result.stdout, result.stdout
    page = (stored.root / "vibration/report.html").read_text()
    assert "Shapes tested" in page and "Latency in ms" in page


def test_todays_replay_reads_its_cases(stored):
    assert replay._replay(stored.root / "vibration", Options(provider="cpu")) == 0


def test_saved_cases_load(stored):
    shaped = Case({"batch": 2, "time": 9}, {"time": [9, 5]}, "natural", seed=3)
    assert Case.load(stored.root / "shaped.json") == shaped
    (signal,) = Case.load(stored.root / "raw.json").inputs
    assert signal.tolist() == [[0.5] * 6] * 3


def test_format_2_verifies_packages_and_replays(project):
    """Its engine is the test double's, and its device result lists no tensors."""
    shutil.unpack_archive(Path(__file__).with_name("format_2.zip"), project.root)
    result = project.qualify("package", "gauge", "--for", "triton")
    assert result.returncode == 0 and "accuracy on the device: 50.0%" in result.stdout
    page = (project.root / "gauge/report.html").read_text()
    assert "How to feed the engine" in page and "Metrics on the labelled samples" in page
    config = (project.root / "model_repository/gauge/config.pbtxt").read_text()
    assert "max_batch_size: 2" in config and "label_filename" in config
    assert replay._replay(project.root / "gauge", Options(provider="cpu")) == 0
