import pytest


@pytest.fixture
def no_diagnosis(monkeypatch):
    """A diagnosis takes seconds, and cannot change the exit status."""
    monkeypatch.setattr("fmha_ref.verify.diagnose.diagnosis.explain", lambda *_: None)
