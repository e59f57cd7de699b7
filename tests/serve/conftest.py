import pytest

from tests.models import micro_model
from tests.serve.servers import running


@pytest.fixture(scope="session")
def hybrid():
    return micro_model("sambay")


@pytest.fixture(scope="session")
def server(hybrid):
    with running(hybrid, max_batch=16, max_context=100_000, max_body_bytes=200_000) as served:
        yield served
