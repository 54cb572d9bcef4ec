"""A damaged `.npz` gets one error that names the cause."""

import io
import zipfile

import numpy as np
import pytest

from onnxweave import InvalidInput, Unsupported
from onnxweave.model import sample_file
from onnxweave.model.sample_file import read_samples
from tests.helpers import normal

X = normal(4, 8)


def saved(how=np.savez, x=X):
    how(buffer := io.BytesIO(), x=x)
    return buffer.getvalue()


def zipped(content, name="x.npy"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def array(old=b"", new=b""):
    np.save(buffer := io.BytesIO(), X)
    return buffer.getvalue().replace(old.ljust(len(new)), new.ljust(len(old)))


def read(content, folder):
    (folder / "in.npz").write_bytes(content)
    return {name: each.values for name, each in read_samples(folder / "in.npz").items()}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (array(), r"numpy\.savez"),
        (saved()[:-30], "it is truncated"),
        (saved().replace(X.tobytes()[:8], bytes(8)), "'x' is damaged: Bad CRC"),
        (zipped(array(b"'shape': (4, 8)", b"'shape': (4, 8 ")), "'x' is damaged"),
        (zipped(array(b"(4, 8)", b"(4, 7)")), r"'x' is damaged: it has 128 bytes for .*\[4, 7\]"),
        (zipped(array(b"(4, 8), }", b"(4, 80000000000), }")), r"128 bytes for .*80000000000"),
        (saved(x=np.array([{}], object)), "'x' holds pickled Python objects"),
        (zipped(b"", "data.pkl"), "other files than arrays, such as 'data.pkl'"),
        (saved(x=np.empty((0, 2**40), np.int8)), "'x' has the shape .* over the limit"),
    ],
    ids=range(10),
)
def test_the_cause_is_named(content, cause, tmp_path):
    with pytest.raises(InvalidInput, match=rf"in\.npz is not a usable \.npz file: .*{cause}"):
        read(content, tmp_path)


@pytest.mark.parametrize("how", [np.savez, np.savez_compressed])
def test_no_changed_byte_gives_other_numbers_or_another_error(how, tmp_path):
    whole, refused = saved(how), 0
    np.testing.assert_array_equal(read(whole, tmp_path)["x"], X, strict=True)
    for place, mask in np.ndindex(len(whole), 2):
        content = bytearray(whole)
        content[place] ^= (1, 0xFF)[mask]
        try:
            found = read(content, tmp_path)
        except (InvalidInput, Unsupported):
            refused += 1
        else:
            assert found.keys() == {"x"} and np.array_equal(found["x"], X), place
    assert refused > len(whole)


def test_one_that_inflates_beyond_the_memory_is_not_read(tmp_path, monkeypatch):
    content = saved(np.savez_compressed, np.zeros(10**7, np.float32))
    monkeypatch.setattr(sample_file, "memory_bytes", lambda: 10**8)
    monkeypatch.delattr(np.lib.format, "read_array")
    with pytest.raises(Unsupported, match=r"save smaller ones\. The largest is 'x'"):
        read(content, tmp_path)


@pytest.mark.parametrize("x", [np.asfortranarray(X), np.array(["é", ""]), np.float32(1), X[:0]])
def test_any_plain_array_is_read(x, tmp_path):
    np.testing.assert_array_equal(read(saved(x=x), tmp_path)["x"], x, strict=True)
