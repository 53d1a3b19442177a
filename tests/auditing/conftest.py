import pytest


@pytest.fixture(autouse=True)
def short_descents(monkeypatch):
    """These models are linear or nearly so, and fall to a few steps as they do to twenty."""
    monkeypatch.setattr("vfl_repro.evasion.worst_case.WHITE_BOX_STEPS", 3)
