import pytest

from tests import soak


@pytest.fixture(autouse=True)
def short_descents(monkeypatch):
    """These models are linear or nearly so, and fall to a few steps as they do to twenty."""
    monkeypatch.setattr("vfl_repro.evasion.worst_case.WHITE_BOX_STEPS", 3)


@pytest.fixture(autouse=True)
def no_worth(monkeypatch):
    """It costs a training for each party, and the tutorial's test measures it."""
    if not soak.IS_ON:
        monkeypatch.setattr("vfl_repro.auditing.advice.Advice._measure_worth", lambda _: "Skipped.")
