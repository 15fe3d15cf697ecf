import pytest

from chromium import chromium
from console import DEFAULTS, clean_world


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def world():
    """A daemon that has started with no key."""
    with clean_world() as world:
        world.configure(DEFAULTS)
        world.cli("ls")
        yield world


@pytest.fixture
def hub():
    """A world in which nothing has started."""
    with clean_world() as world:
        yield world
