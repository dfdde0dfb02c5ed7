"""Divides a test's cases between `make test` and `make test-long`."""

import pytest


def long_except(names, *quick):
    """The names as parameters, all but the quick ones marked as long."""
    assert {*quick} <= {*names}
    return [name if name in quick else pytest.param(name, marks=pytest.mark.long) for name in names]
