"""The hash of a user's function changes with what it refers to, also in a notebook's cells."""

import pytest

from plateau_jax.store.code import fingerprint

CELL = """
import argparse, dataclasses, functools

RATE, options, flags = 0.1, {"decay": [0.2]}, argparse.Namespace(clip=0.3)

@dataclasses.dataclass
class Settings:
    warmup: int
    eps = 0.4

    def scale(self):
        return 0.5

settings = Settings(warmup=600)

@functools.cache
def step(momentum=0.7):
    return [RATE * 0.8 for _ in options]

def make(noise):
    return lambda branch, size: (step(), flags, settings, noise, run)

run = functools.partial(make(0.9), size=1000)
unused = 77
"""


def hash_of(cell):
    namespace = {"__name__": "__main__"}
    exec(cell, namespace)
    return fingerprint(namespace["run"])


@pytest.mark.parametrize(
    "number", ["0.1", "0.2", "0.3", "0.4", "0.5", "600", "0.7", "0.8", "0.9", "1000"]
)
def test_each_setting_that_it_can_reach_changes_the_hash(number):
    assert hash_of(CELL.replace(number, "2")) != hash_of(CELL)


def test_what_it_cannot_reach_does_not():
    assert hash_of(CELL.replace("77", "2")) == hash_of(CELL)
