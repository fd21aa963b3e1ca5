"""The container of a model file: an uncompressed ZIP of one JSON document and NumPy arrays."""

import io
import json
import math
import os
import zipfile
from typing import Any, TypeAlias

import numpy as np
from numpy.lib import format as npy

from jaxsvm.files.atomic import FilePath, replacing

FORMAT, VERSION = "jaxsvm model", 2
_DOCUMENT = "model.json"
_FOREIGN = "this is not a jaxsvm model file"

Arrays = dict[str, np.ndarray]
Json: TypeAlias = Any  # nothing is known of a file's values until they are checked


class ModelFileError(ValueError):
    """A model cannot be read from a file, or written to one. The message names the cause."""


def write_archive(path: FilePath, document: dict[str, Json], arrays: Arrays) -> None:
    """Write a document and its arrays, whole or not at all."""
    text = json.dumps(
        {"format": FORMAT, "version": VERSION, **document, "arrays": list(arrays)}, indent=1
    )
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # ZipInfo's date is fixed, so equal models give equal files.
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(array, order="C"), (1, 0), allow_pickle=False)


def read_archive(path: FilePath) -> tuple[dict[str, Json], Arrays]:
    """A file's document and arrays. Nothing is allocated for a size that it only declares."""
    with open(path, "rb") as file:
        start = file.read(8)
        if start == b"svm_type":
            raise ModelFileError("this is a LIBSVM model; import it first")
        if not start.startswith(b"PK"):
            raise ModelFileError(_FOREIGN if start else "the file is empty")
        try:
            with zipfile.ZipFile(file) as archive:
                _check_members(archive, os.fstat(file.fileno()).st_size)
                document = _read_document(archive)
                # ZIP's own directory has no checksum, and could lose a member unnoticed.
                names = set(document["arrays"])
                return document, {name: _read_array(archive, f"{name}.npy") for name in names}
        except ModelFileError:
            raise
        except Exception as error:  # zipfile and NumPy raise many types for damaged bytes
            raise ModelFileError(f"the file is truncated or damaged ({error})") from None


def _check_members(archive: zipfile.ZipFile, file_size: int) -> None:
    if _DOCUMENT not in archive.namelist():
        raise ModelFileError(_FOREIGN)
    members = archive.infolist()
    declared = sum(max(member.file_size, member.compress_size) for member in members)
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ModelFileError("the archive is compressed, which a model file never is")
    if declared > file_size:
        raise ModelFileError(f"it declares {declared:,} bytes, but has {file_size:,}")


def _read_document(archive: zipfile.ZipFile) -> dict[str, Json]:
    document = json.loads(archive.read(_DOCUMENT))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ModelFileError(_FOREIGN)
    if document["version"] > VERSION:
        raise ModelFileError(
            f"the file has format version {document['version']}, and this release reads up to "
            f"version {VERSION}; upgrade jaxsvm"
        )
    return document


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    data = archive.read(name)
    stream = io.BytesIO(data)
    npy.read_magic(stream)
    shape, _, dtype = npy.read_array_header_1_0(stream)
    if dtype.kind not in "biufUSMm" or not dtype.itemsize:
        raise ModelFileError(f"{name} has the type {dtype}, which is not plain data")
    held = len(data) - stream.tell()
    if math.prod(shape) * dtype.itemsize != held or max(shape, default=0) >= 2**31:
        raise ModelFileError(f"{name} declares the shape {shape}, but holds {held:,} bytes")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
