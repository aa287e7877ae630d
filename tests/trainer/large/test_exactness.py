"""A planned step gives the plain step's outputs, gradients and layer state."""

import re

import numpy as np
import pytest

#: On small models, the default slowdown would leave most operations alone.
EAGER_TO_SAVE = {"slowdown": 3}
MIXES = [EAGER_TO_SAVE, {"swap": 3, "prefetch": 2, "slowdown": 2}, {"swap": 100, "recompute": False}]


def assert_same(ours, plain, tolerance=2e-5):
    """Relative to each array's largest value, or to 1 for gradients that cancel to nothing."""
    for got, expected in zip(ours, plain, strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * max(1, np.abs(expected).max()))


def counts(line):
    """Recomputed operations and swapped tensors."""
    found = [re.search(rf"{verb} (\d+)", line) for verb in ("recompute", "swap")]
    return [int(match[1]) if match else 0 for match in found]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("residual", "graph"),
        pytest.param("stack", "xla", marks=pytest.mark.chaos),
        ("stack", "eager"),
        pytest.param("stack", "any batch", marks=pytest.mark.chaos),
        pytest.param("text", "graph", marks=pytest.mark.chaos),
        ("siamese", "graph"),
        ("Subclassed", "eager"),
    ],
)
def test_recomputing(experiment, name, mode):
    ours, line = experiment("two_steps", name, EAGER_TO_SAVE, mode)
    assert_same(ours, experiment("two_steps", name, None, mode)[0])
    assert counts(line)[0] > 0


def test_mixed_precision(experiment):
    """AddN starts from whichever input it may overwrite, so sums can differ in float16's last bits."""
    ours, _ = experiment("two_steps", "half_precision", EAGER_TO_SAVE)
    assert_same(ours, experiment("two_steps", "half_precision", None)[0], tolerance=2**-8)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.chaos
def test_generated_models(experiment, seed):
    mix = MIXES[seed % 3]
    ours, line = experiment("two_steps", seed, mix, device=f"CPU:{seed % 2}")
    assert_same(ours, experiment("two_steps", seed, None)[0])
    assert [count > 0 for count in counts(line)] == [mix.get("recompute", True), "swap" in mix]


@pytest.mark.parametrize(
    ("name", "mode", "count", "parts"),
    [
        ("stack", "graph", 3, [(0, 2), (2, 4), (4, 6)]),
        ("siamese", "any batch", 2, [(0, 3), (3, 6)]),
        ("Subclassed", "eager", 9, [(row, row + 1) for row in range(6)]),
    ],
)
def test_accumulation_equals_calling_the_model_on_each_part(experiment, name, mode, count, parts):
    ours, line = experiment("two_steps", name, {"accumulate": count}, mode)
    assert_same(ours, experiment("two_steps", name, None, "eager", parts)[0])
    assert f"{count} micro-batches" in line


@pytest.mark.chaos
def test_accumulation_on_two_replicas(experiment):
    ours = experiment("mirrored_accumulation", {"accumulate": 2}, None)
    assert_same(ours, experiment("mirrored_accumulation", None, [(0, 3), (3, 6)]))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.chaos
def test_fit_and_its_checkpoint(experiment, tmp_path, mirrored):
    ours, printed = experiment("fitted", {"swap": 1, "slowdown": 3}, tmp_path, mirrored)
    assert_same(ours, experiment("fitted", None, tmp_path, mirrored)[0])
    assert printed.count("Large model:") == 1
    assert min(counts(printed)) > 0


def test_noise_from_outside_keras_is_kept_and_not_drawn_again(experiment):
    ours, expected = experiment("hidden_noise")
    assert_same([ours], [expected])


def test_outputs_keep_their_masks(experiment):
    plain, ours = experiment("output_masks")
    assert not plain.all()
    assert (ours == plain).all()
