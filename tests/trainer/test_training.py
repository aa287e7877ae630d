import json
import subprocess
import sys

import numpy as np
import pytest

from tests.trainer.runs import ROOT, Output, job, sample, train, with_tensorflow
from trainer.cluster import promised_devices


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits") / "out"
    env = {"TRAINRIG_SAMPLE_DATA": "1", "TRAINRIG_DATA_URL": "http://127.0.0.1:9"}
    return train(folder, ["--data=mnist", "--epochs=3"], env)


def test_a_rehearsal_trains_on_the_bundled_digits_and_says_so(digits):
    assert "Using the bundled sample of MNIST" in digits.log
    assert digits.result["data"] == "mnist-sample"


def test_the_mlp_learns_real_digits_on_the_fast_path(digits):
    result = digits.result
    assert result["test_accuracy"] > 0.89
    assert (result["format"], result["steps"], result["resumed_from_step"]) == (1, 120, None)
    assert result["devices"] == ["/device:CPU:0"]
    assert (result["speed"]["xla"], result["speed"]["input"]) == (True, "resident")


def test_the_output_folder_holds_what_the_toolkit_reads(digits):
    assert [(row["epoch"], row["step"], row["examples"]) for row in digits.metrics] == [
        (1, 40, 5000),
        (2, 80, 5000),
        (3, 120, 5000),
    ]
    progress = json.loads((digits.folder / "progress.json").read_text())
    assert (progress["step"], progress["total_steps"], progress["epoch"]) == (120, 120, 3)
    assert progress["loss"] > 0 and progress["examples_per_second"] > 0
    assert [path.name for path in (digits.folder / "checkpoints").iterdir()] == ["step-00000120.npz"]
    assert not list(digits.folder.rglob("*.partial"))


def _read_back(folder):
    import keras
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    data = np.load(ROOT / "trainer/data/sample/mnist-sample.npz")
    logits = keras.saving.load_model(folder / "model.keras")(data["x_test"] / 255)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(data["y_test"], logits)
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("epoch/val_accuracy")
    return (np.argmax(logits, 1) == data["y_test"]).mean(), float(loss), [event.value for event in events]


def test_the_saved_model_and_the_events_agree_with_the_result(digits):
    accuracy, loss, curve = with_tensorflow(_read_back, digits.folder)
    assert (accuracy, loss) == pytest.approx(
        (digits.result["test_accuracy"], digits.result["test_loss"]), rel=1e-5
    )
    assert curve == pytest.approx([row["val_accuracy"] for row in digits.metrics])


def test_a_model_with_convolutions_is_not_compiled_on_a_cpu(tmp_path):
    np.savez(tmp_path / "tiny.npz", x=np.zeros((20, 8, 8), np.uint8), y=np.arange(20) % 2)
    result = train(tmp_path / "out", ["--model=cnn", "--data", tmp_path / "tiny.npz", "--epochs=1"]).result
    assert (result["speed"]["xla"], result["speed"]["fused_update"]) == (False, True)
    assert result["test_examples"] == 2  # a tenth is held out


def _fit_with_keras():
    import keras

    from tests.trainer import samples

    keras.utils.set_random_seed(0)
    model = samples.compiled()
    model.fit(*samples.arrays()[0], batch_size=256, epochs=3, verbose=0)
    return model.get_weights()


def test_a_compiled_model_trains_as_under_keras_fit_though_its_batch_is_padded(tmp_path):
    run = train(tmp_path / "out", job("compiled", "arrays", "--batch-size=256", "--epochs=3"))
    for index, expected in enumerate(with_tensorflow(_fit_with_keras)):
        np.testing.assert_allclose(run.checkpoint.arrays[f"model/{index}"], expected, atol=1e-6)


def test_float_labels_are_a_regression(tmp_path):
    run = train(tmp_path / "out", job("one_output", "quantities", "--optimizer=SGD", "--learning-rate=0.3"))
    assert run.result["test_accuracy"] is None
    assert run.result["test_loss"] < 0.01


def test_one_output_with_whole_labels_is_a_binary_classifier(tmp_path):
    run = train(tmp_path / "out", job("one_output", "two_classes", "--learning-rate=0.3"))
    assert "binary_crossentropy" in run.log
    assert run.result["test_accuracy"] > 0.85


def test_float16_comes_with_loss_scaling_and_resumes_in_float32(tmp_path):
    run = train(tmp_path / "out", job("plain", "arrays", "--precision=mixed_float16", "--learning-rate=0.05"))
    assert run.checkpoint.arrays["loss_scale/0"] > 1
    assert run.result["test_accuracy"] > 0.7
    assert train(run.folder, job("plain", "arrays", "--epochs=3")).result["resumed_from_step"] == 22


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (job("broken"), "ZeroDivisionError (" + sample("")),
        (job("plian"), "has no function plian. Did you mean plain?"),
        (job("arrays"), "must return a Keras 3 model"),
        (job("plain", "ragged"), "examples need a static shape"),
        (job("plain", "stream", "--examples=300", "--classes=3"), "ran out of examples in epoch 1"),
        (job("plain", "arrays", "--classes=2"), "has the label 2"),
        (job("plain", "arrays", "--optimizer=adma"), "Did you mean adam?"),
        (job("plain", "arrays", "--loss=mse"), "compares outputs with labels one to one"),
        (job("compiled", "arrays", "--data=mnist-sample"), "takes inputs of shape (12,)"),
    ],
)
def test_faults_in_the_users_code_are_explained(tmp_path, arguments, message):
    assert message in train(tmp_path / "out", arguments, code=2).log


def test_a_missing_gpu_is_never_a_silent_cpu_run(tmp_path):
    env = {"TRAINRIG_ACCELERATOR": "gpu", "TRAINRIG_ACCELERATOR_COUNT": "2"}
    assert "should have 2 GPU(s), but TensorFlow" in train(tmp_path / "out", job(), env, code=1).log


@pytest.mark.parametrize(
    ("visible", "required"), [(None, 4), ("2", 1), ("GPU-8f, GPU-0c", 2), ("0,-1,1", 1), ("", 4), ("-1", 4)]
)
def test_a_job_may_name_fewer_cards_but_not_none(monkeypatch, visible, required):
    monkeypatch.setenv("TRAINRIG_ACCELERATOR", "gpu")
    monkeypatch.setenv("TRAINRIG_ACCELERATOR_COUNT", "4")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert promised_devices() == ("gpu", required)


@pytest.mark.parametrize("flags", [(), ("--logical-devices=2",)])
def test_what_xla_cannot_compile_leads_to_the_flags_that_avoid_it(tmp_path, flags):
    log = train(tmp_path / "out", job("uses_strings", "arrays", "--xla", *flags), code=1).log
    assert "add --no-xla --no-fused-update" in log


def test_a_failing_input_pipeline_is_not_blamed_on_xla(tmp_path):
    log = train(
        tmp_path / "out", job("plain", "missing_file", "--xla", "--examples=20", "--classes=3"), code=1
    ).log
    assert "no-such-file" in log and "--no-xla --no-fused-update" not in log


@pytest.mark.chaos
def test_launch_leaves_the_users_own_trainer_and_models_importable(tmp_path, monkeypatch):
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer/__init__.py").write_text("WIDTH = 7\n")
    (tmp_path / "models.py").write_text("DEPTH = 1\n")
    (tmp_path / "trainer/net.py").write_text(
        "import keras, models\nfrom . import WIDTH\n"
        "def build(classes):\n"
        "    hidden = [keras.layers.Dense(WIDTH) for _ in range(models.DEPTH)]\n"
        "    last = keras.layers.Dense(classes, 'softmax')\n"
        "    return keras.Sequential([keras.Input((784,)), *hidden, last])\n"
    )
    monkeypatch.setenv("TRAINRIG_OUTPUT", str(tmp_path / "out"))
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")  # as on a host with Horovod
    arguments = ["--model=trainer/net.py:build", "--data=mnist-sample", "--epochs=1", "--no-xla"]
    done = subprocess.run(
        [sys.executable, ROOT / "trainer/launch.py", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert Output(tmp_path / "out").checkpoint.arrays["model/0"].shape == (784, 7)


def _show_whether_steps_are_due_at_each_evaluation():
    from trainer import loop, reporting

    def shown(self):
        progress = json.loads((self._session.options.output / "progress.json").read_text())
        print(f"step {progress['step']}, stepping {progress['stepping']};", flush=True)
        return run(self)

    run, loop.Evaluation.run, reporting.PROGRESS_SECONDS = loop.Evaluation.run, shown, 0


@pytest.mark.chaos
def test_no_steps_are_due_while_the_validation_compiles(tmp_path):
    log = train(tmp_path / "out", job(), before=_show_whether_steps_are_due_at_each_evaluation).log
    assert "step 11, stepping False;" in log and "step 22, stepping True;" in log
