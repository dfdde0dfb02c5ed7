"""An HTTP server over a scripted backend, shared by the entrypoints' tests."""

import pytest

from tests.support.http_server import scripted_api


@pytest.fixture(scope="session")
def api():
    with scripted_api(enable_request_statistics=True) as running:
        yield running
