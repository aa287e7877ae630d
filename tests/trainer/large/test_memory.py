"""The allocator's peak really falls, and swapped tensors really travel."""

import pytest

from trainer.large import LargeModelError


@pytest.fixture(scope="module")
def plain_peak(peak_bytes):
    return peak_bytes(None)


def test_the_plain_peak_is_made_of_activations(plain_peak):
    """Each of six blocks keeps about three. Scratch space in the peak would flatter the shares below."""
    activation = 6 * 4096 * 16 * 4
    assert 6 * 2 <= plain_peak / activation <= 6 * 5


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({}, 0.45),
        ({"swap": 100, "recompute": False}, 0.3),
        pytest.param({"accumulate": 3, "recompute": False}, 0.45, marks=pytest.mark.chaos),
    ],
    ids=["default", "swapping alone", "accumulation alone"],
)
def test_the_peak_falls(peak_bytes, plain_peak, settings, share):
    assert peak_bytes(settings) < share * plain_peak


def test_the_peak_falls_under_an_eager_tape(peak_bytes):
    assert peak_bytes({}, "eager") < 0.4 * peak_bytes(None, "eager")


@pytest.mark.chaos
def test_swapped_tensors_cross_devices_and_wait_to_come_back(experiment):
    leaving, returning, waiting = experiment("transfers", {"swap": 3, "recompute": False})
    assert leaving == 3
    assert returning == waiting >= 3


@pytest.mark.chaos
def test_disable_undoes_enable(experiment):
    assert experiment("printed_after_disabling") == ("", True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("second_derivative",), "first derivatives only"),
        (("enable_a_layer",), "needs a Keras 3 model"),
        (("late_unified_memory",), "before building the model"),
        (("two_steps", "stack", {"swap": 2}, "xla"), "compiled step.* cannot swap"),
        (("two_steps", "hidden_randomness", {"accumulate": 2}), "other numbers the second time"),
        (("two_steps", "stack", {"swap": -1}), "swap must be a whole number"),
        (("two_steps", "stack", {"slowdown": 0.5}), "slowdown must be a factor above 1"),
    ],
)
def test_what_cannot_work_is_refused(experiment, call, message):
    with pytest.raises(LargeModelError, match=message):
        experiment(*call)
