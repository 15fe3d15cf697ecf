"""Every test gets a scratch home, the real daemon and an environment that holds nothing else."""

import os

import pytest

from world import World


@pytest.fixture(scope="session")
def shared_world():
    with World() as world:
        yield world


@pytest.fixture(autouse=True)
def clean_environment():
    saved = os.environ.copy()
    os.environ.clear()
    yield
    os.environ.clear()
    os.environ.update(saved)


@pytest.fixture
def world(shared_world):
    """A new workdir, under the daemon that most tests share."""
    with shared_world.entered():
        yield shared_world


@pytest.fixture
def own_world():
    """A world whose daemon has not been started."""
    with World() as world, world.entered():
        yield world
