"""Which files a user means, their bytes, and whether they have changed."""

import gzip
import hashlib
import io
import logging
import re
import stat
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from loopfold.data.encoding import SNIFF_BYTES, decoded, is_binary
from loopfold.errors import LoopfoldError, first_line, require

log = logging.getLogger(__name__)

TOKEN_SUFFIXES = (".bin", ".npy")
_OUR_OUTPUTS = (
    ("ladder.json",),
    ("run.json", "metrics.jsonl"),
    ("study.json", "runs"),
    ("store.json", "tokens.bin"),
    ("config.json", "model.safetensors"),
)
_NOTES = re.compile(r"readme|licen[cs]e|notice|.*(\.md|\.json|\.ya?ml|\.log|\.py|\.sh)$", re.I)
_BLOCK, _BLOCKS_HASHED = 1 << 20, 64


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's content, decompressed if it is gzip or zstd, whatever its name."""
    try:
        with path.open("rb") as file:
            magic = file.peek(4)[:4]
            if magic[:2] == b"\x1f\x8b":  # pyarrow refuses gzip that is padded with zeros
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file))
            elif magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":
                import pyarrow  # takes 30 MB

                yield io.BufferedReader(pyarrow.input_stream(file, compression="zstd"))
            else:
                yield file
    except (OSError, EOFError, zlib.error) as error:
        remedy = "check the file" if getattr(error, "errno", None) else "it is damaged or cut off"
        if "requires too much memory" in str(error):  # pyarrow's zstd has a window of 128 MiB
            remedy = "it was compressed with --long, so unpack it first with zstd -d --long=31"
        raise LoopfoldError(f"cannot read {path}: {first_line(error)}; {remedy}") from None


def open_text(path: Path, encoding: str | None = None) -> AbstractContextManager[TextIO]:
    return decoded(lambda: open_bytes(path), path, encoding)


def is_parquet(path: Path) -> bool:
    with open_bytes(path) as file:
        return path.suffix.lower() == ".parquet" or file.read(5) == b"PAR1\x15"


def find_files(paths: Sequence[Path], skip: Sequence[Path] = ()) -> list[Path]:
    """The named files, and those under the named folders in order, except under `skip`."""
    found: list[Path] = []
    skipped = {path.resolve() for path in skip}
    for path in map(_data_of_index, paths):
        require(path.exists(), f"{path} does not exist; check the path")
        if path.is_dir():
            found += _readable(path, list(_walk(path, set(skipped))))
        else:
            require(path.is_file(), f"{path} is a pipe or a device; save its text to a file first")
            require(path.stat().st_size, f"{path} is empty; give a file with text in it")
            found.append(path)
    distinct = {path.resolve(): path for path in found}
    if len(distinct) < len(found):
        repeated = Counter(path.resolve() for path in found).most_common(1)[0][0]
        log.warning("A file that is named more than once, as %s is, is read once.", repeated)
    return list(distinct.values())


def _data_of_index(path: Path) -> Path:
    """Megatron's corpus is named by its .bin file, its .idx file, or what their names share."""
    stem = str(path).removesuffix(".idx")
    is_pair = all(Path(stem + suffix).is_file() for suffix in (".bin", ".idx"))
    return Path(stem + ".bin") if is_pair and (path.suffix == ".idx" or not path.exists()) else path


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, each once. Leaves out hidden entries, and loopfold's own output."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif not path.is_dir():
            log.warning("Left out %s, which is a broken link or not a file.", path)
        elif path.resolve() not in seen and not _is_our_output(path):
            yield from _walk(path, seen)


def _is_our_output(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in names) for names in _OUR_OUTPUTS)


def _readable(folder: Path, paths: list[Path]) -> list[Path]:
    texts, binaries = [], []
    shards = [p for p in paths if p.suffix.lower() in TOKEN_SUFFIXES and p.stat().st_size]
    for path in paths:
        if path in shards or _data_of_index(path) != path:
            continue
        with open_bytes(path) as file:
            head = file.read(SNIFF_BYTES)
        if is_binary(head) and not is_parquet(path):
            binaries.append(path)
        elif head:
            texts.append(path)
    if shards:
        texts = _shards_or_texts(folder, shards, texts, binaries)
    require(texts, f"{folder} has no text, JSON Lines or Parquet files with anything in them")
    if binaries:
        log.warning("Left out %d files that are not text, such as %s.", len(binaries), binaries[0])
    return texts


def _shards_or_texts(
    folder: Path, shards: list[Path], texts: list[Path], left_out: list[Path]
) -> list[Path]:
    """Notes describe the shards beside them, and a small .bin among much text is no corpus."""
    prose = [path for path in texts if not _NOTES.match(path.name) or path.stat().st_size > _BLOCK]
    in_shards, in_prose = (sum(p.stat().st_size for p in some) for some in (shards, prose))
    if in_prose * 100 <= in_shards:
        return shards
    require(
        in_shards * 10 <= in_prose,
        f"{folder} has both text, such as {prose[0].name}, and token ids, such as "
        f"{shards[0].name}; name the files that you mean",
    )
    left_out += shards
    return texts


def private_mode(files: Sequence[Path]) -> int:
    """Returns the most permissions that a copy of the files' content may have."""
    paths = {file.resolve() for file in files}
    modes = [path.stat().st_mode for path in paths]
    folders = {parent for path in paths for parent in path.parents}
    is_public = all(mode & stat.S_IROTH for mode in modes) and all(
        folder.stat().st_mode & stat.S_IXOTH for folder in folders
    )
    return 0o666 if is_public else 0o600  # the copy's group may be another than theirs


class Fingerprint(str):
    """That of large files: a hash of samples, a dash, and a hash of every byte.

    It equals its first part, which is all that format 1 stored.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and other[:] in (self[:], self.partition("-")[0])

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.partition("-")[0])


def fingerprint(files: Sequence[Path]) -> str:
    """A hash of the contents, so that data may move."""
    large = [path for path in files if path.stat().st_size > _BLOCK * _BLOCKS_HASHED]
    sampled, digest = sampled_hash(files), hashlib.sha256()
    for path in large:
        with open_bytes(path), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return Fingerprint(f"{sampled}-{digest.hexdigest()[:16]}") if large else sampled


def sampled_hash(files: Sequence[Path]) -> str:
    """It reads only 64 MiB of a larger file, from all over it."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with open_bytes(path), path.open("rb") as file:  # open_bytes words any OSError
            for offset in range(0, size, max(_BLOCK, size // _BLOCKS_HASHED)):
                file.seek(offset)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:16]
