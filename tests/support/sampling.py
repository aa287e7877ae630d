"""Keeps `make test` short: of a slow test's variants, it runs one, and `make chaos` runs the others."""

import pytest


def sampled(names, variants, quick):
    rows = [each if isinstance(each, tuple) else (each,) for each in variants]
    marks = [[] if each == quick else [pytest.mark.chaos] for each in variants]
    params = [pytest.param(*row, marks=mark) for row, mark in zip(rows, marks, strict=True)]
    assert quick in variants
    return pytest.mark.parametrize(names, params)
