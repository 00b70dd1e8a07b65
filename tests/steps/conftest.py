import pytest

from tests.steps.support import Counting


@pytest.fixture(autouse=True)
def let_go_of_writers():
    yield
    Counting.unclosed.clear()
