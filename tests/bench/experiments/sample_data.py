"""Small data sets in the formats that the experiments read."""

import io
import pickle
import random
import tarfile

import numpy as np
from PIL import Image

NUMBERS = {"eins": "one", "zwei": "two", "drei": "three", "fünf": "five", "zwölf": "twelve"}


def cifar(count, seed):
    """Images whose colour gives their class."""
    labels = np.arange(count) % 10
    colours = np.random.default_rng(0).integers(0, 200, (10, 3, 1, 1))
    noise = np.random.default_rng(seed).integers(0, 56, (count, 3, 32, 32))
    return (colours[labels] + noise).astype(np.uint8), labels


SPLITS = {"train": cifar(60, 1), "test": cifar(10, 2)}


def _batches():
    parts = zip(*(np.split(array, 5) for array in SPLITS["train"]), strict=True)
    return {f"data_batch_{i}": p for i, p in enumerate(parts, 1)} | {"test_batch": SPLITS["test"]}


def cifar_python(root):
    folder = root / "cifar-10-batches-py"
    folder.mkdir()
    for name, (images, labels) in _batches().items():
        batch = {b"data": images.reshape(-1, 3072), b"labels": labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    return folder


def cifar_binary(root):
    folder = root / "cifar-10-batches-bin"
    folder.mkdir()
    for name, (images, labels) in _batches().items():
        rows = np.column_stack([labels, images.reshape(-1, 3072)]).astype(np.uint8)
        (folder / f"{name}.bin").write_bytes(rows.tobytes())
    return folder


def cifar_archive(root):
    (root / "download").mkdir()
    path = root / "download" / "cifar-10-python.tar.gz"
    with tarfile.open(path, "w:gz") as tar:
        tar.add(cifar_python(root), "cifar-10-batches-py")
    return path


def cifar_arrays(root, **changes):
    arrays = {f"x_{name}": images.transpose(0, 2, 3, 1) for name, (images, _) in SPLITS.items()}
    arrays |= {f"y_{name}": labels[:, None] for name, (_, labels) in SPLITS.items()}
    np.savez(root / "cifar.npz", **arrays | changes)
    return root / "cifar.npz"


def cifar_packed_files(root):
    arrays = {}
    for name, (images, labels) in SPLITS.items():
        files = [io.BytesIO() for _ in images]
        for image, file in zip(images, files, strict=True):
            Image.fromarray(image.transpose(1, 2, 0)).save(file, "PNG")  # lossless, to compare
        arrays[f"jpeg_{name}"] = np.frombuffer(b"".join(f.getvalue() for f in files), np.uint8)
        arrays[f"offsets_{name}"] = np.cumsum([0, *(file.tell() for file in files)])
        arrays[f"y_{name}"] = labels
    np.savez(root / "packed.npz", **arrays)
    return root / "packed.npz"


def image_folders(root, test="test"):
    for name, (images, labels) in zip(["train", test], SPLITS.values(), strict=True):
        for i, (image, label) in enumerate(zip(images, labels, strict=True)):
            folder = root / name / f"class{label}"
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{i}.png")
    return root


def parallel_text(root, stems=("train", "val", "test_2016_flickr"), variant=".lc.norm.tok"):
    source = random.Random(0)
    for stem, count in zip(stems, (64, 6, 6), strict=True):
        german = [source.choices(list(NUMBERS), k=source.randint(4, 6)) for _ in range(count)]
        english = [map(NUMBERS.get, sentence) for sentence in german]
        for language, lines in {"de": german, "en": english}.items():
            text = "".join(" ".join(line) + "\n" for line in lines)
            (root / f"{stem}{variant}.{language}").write_text(text, encoding="utf-8")
    return root


def text_file(root):
    path = root / "text.txt"
    path.write_text("Grüße, 世界!\nTo be, or not to be.\n" * 60, encoding="utf-8")
    return path
