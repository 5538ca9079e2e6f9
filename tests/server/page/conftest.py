"""One browser and one server serve all the tests of the page. Each test has a fresh profile."""

import pytest

from tests.server.page.browser import launched, visiting
from tests.server.servers import running, wait_until


@pytest.fixture(scope="package")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture(scope="package")
def shared_server(pipeline):
    with running(pipeline, page=True) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.before_pass = lambda: None
    shared_server.unpaused.set()
    wait_until(lambda: not shared_server.answers_held())


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as page:
        yield page
