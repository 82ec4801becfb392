import pytest


@pytest.fixture
def refusal(fmha):
    """The message of a command that must exit with 2."""

    def call(*words):
        ran = fmha(*words)
        assert ran.status == 2, ran
        return ran.err

    return call
