import gzip
import re

import numpy as np
import pytest
from PIL import Image

from tests.trainer.runs import idx_bytes, train
from trainer.data import images
from trainer.data.sets import ImageFiles
from trainer.data.sources import load
from trainer.errors import InputError
from trainer.options import parse

X = np.random.RandomState(0).randint(0, 256, (20, 6, 4), np.uint8)
Y = np.arange(20, dtype=np.uint8) % 3


def read(path, *flags):
    return load(parse([f"--data={path}", *flags]))


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


def assert_holds(examples, x, y):
    np.testing.assert_array_equal(examples.x, x)
    np.testing.assert_array_equal(examples.y, y)


@pytest.mark.parametrize(
    "names",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("X_train", "Y_train", "X_test", "Y_test"),
        ("train_images", "train_labels", "test_images", "test_labels"),
    ],
)
def test_an_archive_is_read_under_the_usual_names(tmp_path, names):
    np.savez(tmp_path / "a.npz", **dict(zip(names, (X, Y[:, None], X[:5], Y[:5]), strict=True)))
    data = read(tmp_path / "a.npz")
    assert_holds(data.train, X, Y)
    assert_holds(data.test, X[:5], Y[:5])
    assert data.validation is None


@pytest.mark.parametrize(("flags", "held"), [((), 2), (("--holdout=0.25",), 5)])
def test_held_out_examples_leave_the_training_set_whatever_the_seed(tmp_path, flags, held):
    np.savez(tmp_path / "a.npz", x=np.arange(20.0), y=np.arange(20))
    data, reseeded = (read(tmp_path / "a.npz", *flags, f"--seed={seed}") for seed in (0, 1))
    assert sorted([*data.train.y, *data.validation.y]) == list(range(20))
    assert data.validation.count == held
    assert_holds(data.validation, reseeded.validation.y[:, None], reseeded.validation.y)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": X}, "holds pictures. It needs x_train and y_train"),
        ({"x": X, "y": Y, "x_test": X}, "holds x_test but no y_test"),
        ({"x": X, "y": Y[1:]}, "20 inputs and 19 labels"),
        ({"x": [1.0, np.nan], "y": [0, 1]}, "the input at index 1 holds nan"),
        ({"x": X, "y": Y.astype(str)}, "the labels must be an array of numbers"),
        ({"x": X.astype(object), "y": Y}, "cannot be read as an .npz archive of numbers"),
        ({"x": X, "y": Y, "x_test": X / 255, "y_test": Y}, "training and test inputs differ"),
    ],
)
def test_a_faulty_archive_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with refused(message):
        read(tmp_path / "a.npz")


def write_idx(folder, pack=bytes, suffix=""):
    for part, count in (("train", 20), ("t10k", 5)):
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(X[:count])))
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(Y[:count])))


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx_files_are_read_packed_or_not_whatever_their_name_says(tmp_path, pack, suffix):
    write_idx(tmp_path, pack, suffix)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"left by macOS")
    data = read(tmp_path)
    assert_holds(data.train, X, Y)
    assert_holds(data.test, X[:5], Y[:5])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx_bytes(Y)[:-1], "has 27 bytes; its header promises 28"),
        (idx_bytes(Y[1:]), "20 inputs and 19 labels"),
        (b"<html>Not found", "is not an IDX file"),
        (gzip.compress(idx_bytes(Y), mtime=0)[:-9], "is a damaged gzip file"),
        (None, "has no train labels"),
    ],
)
def test_a_faulty_idx_file_is_explained(tmp_path, content, message):
    write_idx(tmp_path)
    labels = tmp_path / "train-labels-idx1-ubyte"
    labels.write_bytes(content) if content else labels.unlink()
    with refused(message):
        read(tmp_path)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


@pytest.fixture
def pictures(tmp_path):
    """X[0:4] are class 2, and X[4:8] class 10."""
    folder = tmp_path / "pictures"
    for index in range(8):
        save(folder / "Train" / ("2", "10")[index // 4] / f"{index}.PNG", X[index])
    save(folder / "test/10/a.png", X[8])
    return folder


def test_class_folders_are_numbered_in_order_and_clutter_is_skipped(pictures, capsys):
    (pictures / "Train/2/.DS_Store").write_text("")
    (pictures / "Train/2/notes.txt").write_text("")
    save(pictures / "Train/.ipynb_checkpoints/a.png", X[0])
    data = read(pictures)
    assert data.class_names == ("2", "10")
    assert_holds(data.train, X[:8, ..., None], [0] * 4 + [1] * 4)
    assert_holds(data.test, X[8:9, ..., None], [1])
    assert "Skipping 1 file" in capsys.readouterr().out


def test_rotated_16_bit_and_colour_images_join_the_rest(pictures):
    turned = Image.Exif()
    turned[images.ORIENTATION_TAG] = 6
    save(pictures / "Train/2/0.PNG", np.rot90(X[0]), exif=turned)
    save(pictures / "Train/2/1.PNG", X[1].astype(np.uint16) * 257)
    save(pictures / "Train/2/2.PNG", np.dstack([X[2]] * 4))
    np.testing.assert_array_equal(read(pictures).train.x, np.stack([X[:8]] * 3, axis=-1))


def test_images_of_several_sizes_need_a_size(pictures):
    save(pictures / "Train/10/wide.jpg", np.zeros((5, 9), np.uint8))
    with refused("wide.jpg is 9x5"):
        read(pictures)
    assert read(pictures, "--image-size=3").train.x.shape == (9, 3, 3, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Train/2/broken.jpg", "broken.jpg cannot be read as an image"),
        ("Train/3/notes.txt", "3 holds no images"),
        ("test/7/a.png", "7 is a class that the training images lack"),
    ],
)
def test_a_faulty_image_folder_is_explained(pictures, name, message):
    (pictures / name).parent.mkdir(exist_ok=True)
    (pictures / name).write_text("text")
    with refused(message):
        read(pictures)


def _keep_images_on_disk():
    images.IN_MEMORY_BYTES = 0


@pytest.mark.system
def test_images_beyond_memory_train_to_the_same_weights(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "IN_MEMORY_BYTES", 0)
    assert isinstance(read(pictures).train, ImageFiles)
    arguments = [f"--data={pictures}", "--batch-size=3", "--epochs=2", "--no-xla"]
    held = train(tmp_path / "held", arguments)
    streamed = train(tmp_path / "streamed", arguments, before=_keep_images_on_disk)
    assert (held.result["speed"]["input"], streamed.result["speed"]["input"]) == ("resident", "parallel")
    assert streamed.result["class_names"] == ["2", "10"]
    streamed.assert_close_to(held)


def test_the_bundled_sample_holds_every_digit():
    data = read("mnist-sample")
    assert (data.train.x.shape, data.train.x.dtype) == ((5000, 28, 28), np.uint8)
    assert set(data.train.y) == set(data.test.y) == set(range(10))


def test_a_mistyped_name_gets_a_suggestion():
    with refused("Did you mean mnist?"):
        read("minst")
