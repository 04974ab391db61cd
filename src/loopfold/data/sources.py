"""Bytes as text, in a given encoding, in a form of Unicode, or in Windows-1252.

The forms of Unicode show in their bytes. For any other file chardet names the code page. Only
Windows-1252 is read on its word, since it confuses the others with their near relatives.

Which files a user means, their bytes, and whether they have changed.

Files from the Hugging Face hub, or from its cache when there is no network.
"""

import errno
import gzip
import hashlib
import io
import logging
import os
import re
import stat
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from loopfold.data.in_memory import InMemoryPath, holds_rows
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import DISK_FULL

log = logging.getLogger(__name__)


SNIFF_BYTES = 4096
BOM = "\ufeff"
SAMPLED_WORDS, SAMPLED_BYTES = 1000, 8192
NEARLY_AS_LIKELY, NO_OPINION = 0.85, 0.1  # a share of chardet's best confidence, and a confidence

_REMEDY = "save the file as UTF-8, or name its encoding in --encoding"
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # those that text does not have
_INVALID = re.compile("[\udc80-\udcff]")  # a byte that is not UTF-8, under surrogateescape
_WORD = re.compile(rb"[\x40-\xff]+")  # the second byte of an East Asian character may be ASCII
_HIGH_PAIR = re.compile(rb"[\x80-\xff]{2}")
_WESTERN = re.compile("[\xa0-\xff\u2010-\u2026]")  # accents, dashes and quotation marks


def _wide_encoding(head: bytes) -> str | None:
    # UTF-32's byte-order mark begins with UTF-16's, so it is tried first.
    for encoding in "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be":
        if head.startswith(BOM.encode(encoding)):
            return encoding
    # Without a mark, UTF-16 shows in its zero bytes: nearly all are at even offsets, or at odd.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(head) // 64):
        encoding = "utf-16-be" if even > odd else "utf-16-le"
        if not _CONTROL.search(head.decode(encoding, "replace")):
            return encoding
    return None


def is_binary(head: bytes, encoding: str | None = None) -> bool:
    text = head.decode(encoding or _wide_encoding(head) or "latin-1", "replace")
    return head.startswith(b"%PDF-") or len(_CONTROL.findall(text)) > max(1, len(head) // 100)


@contextmanager
def decoded(
    opener: Callable[[], AbstractContextManager[BinaryIO]], path: Path, encoding: str | None = None
) -> Iterator[TextIO]:
    """The text, without a byte-order mark and with every line ending in a bare line feed."""
    try:
        b" ".decode(encoding or "utf-8", "replace")
    except (LookupError, ValueError):
        raise LoopfoldError(
            f"--encoding {encoding!r:.40} is unknown; give a name such as utf-8, cp1251 or gbk"
        ) from None
    with opener() as file:
        head = file.read(SNIFF_BYTES)
    remedy = "check --encoding" if encoding else "give text, JSON Lines or Parquet"
    require(not is_binary(head, encoding), f"{path} is not a text file; {remedy}")
    encoding = encoding or _wide_encoding(head)
    if encoding is None:
        with opener() as file, io.TextIOWrapper(file, "utf-8", "surrogateescape") as text:
            encoding = _narrow_encoding(text, path, has_bom=head.startswith(BOM.encode()))
    with opener() as file, io.TextIOWrapper(file, encoding) as text:
        try:
            if head.decode(encoding, "replace").startswith(BOM):
                text.read(1)
            yield text
        except UnicodeError:
            raise LoopfoldError(f"{path} is not {encoding}, or is cut off; {_REMEDY}") from None


def _narrow_encoding(text: TextIO, path: Path, has_bom: bool) -> str:
    """UTF-8 or Windows-1252. Reads the whole file, since its first accent may be at the end."""
    line, first_bad_line = 1, 0
    valid = western = invalid = 0
    words: dict[bytes, None] = {}  # only those beyond ASCII, which the rest would outvote
    while block := text.read(1 << 20):
        if not block.isascii():
            good = block.encode("utf-8", "ignore").decode()
            valid += len(good) - len(good.encode("ascii", "ignore"))
            western += len(_WESTERN.findall(good))
            if len(good) < len(block) and (bad := _INVALID.search(block)):
                invalid += len(block) - len(good)
                first_bad_line = first_bad_line or line + block.count("\n", 0, bad.start())
                if len(words) < SAMPLED_WORDS:
                    words |= _telling_words(block.encode("utf-8", "surrogateescape"))
        line += block.count("\n")
    if not invalid:
        return "utf-8"
    # A code page is valid UTF-8 only by accident, as ß is before a quotation mark.
    where = f"{path}, line {first_bad_line}"
    is_mixed = has_bom or valid > invalid
    guess = None if is_mixed else _code_page(b" ".join(words)[:SAMPLED_BYTES])
    require(
        guess in (None, "cp1252"),
        f"{where} is not UTF-8, and its encoding is in doubt; {_REMEDY}"
        + (f": try --encoding {guess}, or cp1252 for a Western language" if guess else ""),
    )
    require(
        guess and western * 100 <= invalid,
        f"{where}: neither UTF-8 nor another encoding throughout; {_REMEDY}",
    )
    return "cp1252"


def _telling_words(data: bytes) -> dict[bytes, None]:
    """The different words beyond ASCII. A lone sign, such as £ or a dash, tells no language."""
    lines = b" ".join(line for line in data.splitlines() if not line.isascii())
    words = dict.fromkeys(_WORD.findall(lines))
    return {word: None for word in words if not word.isascii() and len(set(word)) > 1}


@lru_cache(maxsize=16)  # a file is opened several times
def _code_page(words: bytes) -> str:
    """The likeliest one, which is cp1252 if that is nearly as likely, or "" if there is none."""
    import chardet  # slow to import, and not needed for Unicode

    western, rival, likeliest = 0.0, "", 0.0
    for found in chardet.detect_all(words + b" ", ignore_threshold=True):
        name, confidence = (found["encoding"] or "utf-8").lower(), found["confidence"]
        if words.decode(name, "replace") == words.decode("cp1252", "ignore"):
            western = max(western, confidence)
        elif confidence > likeliest and name != "utf-8":
            rival, likeliest = name, confidence
    if max(western, likeliest) < NO_OPINION:  # units such as m² are no words, but stand in ASCII
        return rival if _HIGH_PAIR.search(words) else "cp1252"
    return "cp1252" if western >= NEARLY_AS_LIKELY * likeliest else rival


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
            found.append(InMemoryPath(path) if holds_rows(path) else path)
    distinct = {path.resolve(): path for path in found}
    if len(distinct) < len(found):
        repeated = Counter(path.resolve() for path in found).most_common(1)[0][0]
        log.warning("A file that is named more than once, as %s is, is read once.", repeated)
    return list(distinct.values())


def _data_of_index(path: Path) -> Path:
    """Megatron's corpus is named by its .bin file, its .idx file, or what their names share."""
    stem = os.fspath(path).removesuffix(".idx")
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


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII))


def download(name: str, patterns: list[str], otherwise: str) -> Path:
    """The folder with a model's files that match. `otherwise` is what else `name` may mean."""
    from huggingface_hub import constants, snapshot_download, utils  # slow to import

    class QuietBar(utils.tqdm):
        """Shows only on a terminal, and only if the wait is long."""

        def __init__(self, *arguments: object, **keywords: object) -> None:
            super().__init__(*arguments, **keywords | {"disable": None, "delay": 2, "leave": False})

    try:
        with _quiet():
            return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=QuietBar))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        if isinstance(error, OSError) and error.errno in (*DISK_FULL, errno.EACCES, errno.EROFS):
            raise LoopfoldError(
                f"cannot store {name} in {constants.HF_HUB_CACHE}: {first_line(error)}; free some "
                "disk space, or name another folder in HF_HOME"
            ) from None
        raise LoopfoldError(
            f"{name} is not {otherwise}, and the Hugging Face hub did not give it; check the "
            "name, the network and, for a gated model, your login"
        ) from None


def is_known(name: str, file: str) -> bool:
    """Whether a model's file is either cached or known not to exist. The cache keeps the answer."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if try_to_load_from_cache(name, file) is None:
        try:
            with _quiet():
                hf_hub_download(name, file)
        except Exception as error:
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            return isinstance(error, errors.EntryNotFoundError) and not is_offline
    return True


@contextmanager
def _quiet() -> Iterator[None]:
    """The hub's client would report each attempt to connect."""
    log = logging.getLogger("huggingface_hub")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
