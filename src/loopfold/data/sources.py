"""Finds the files that a user names, on disk or on the hub, and opens and fingerprints them.

Text is read as UTF-8 if it is valid UTF-8, and otherwise chardet names its encoding. Only UTF-16,
UTF-32 and Windows-1252 are read on chardet's word, since it confuses the other code pages with
their near relatives. Any other guess is offered as the --encoding to try.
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
# chardet is slow, and ASCII outvotes a few accents, so it is shown only a sample of a file.
SAMPLED_HEAD, SAMPLED_WORDS, SAMPLED_BYTES = 256, 1000, 8192
NEARLY_AS_LIKELY = 0.85  # of chardet's best confidence
NO_OPINION = 0.1  # a confidence

_REMEDY = "save the file as UTF-8, or name its encoding in --encoding"
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # characters that text does not have
_INVALID = re.compile("[\udc80-\udcff]")  # a byte that is not UTF-8, under surrogateescape
_WORD = re.compile(rb"[\x40-\xff]+")  # the second byte of an East Asian character may be ASCII
_HIGH_PAIR = re.compile(rb"[\x80-\xff]{2}")
_WESTERN = re.compile("[\xa0-\xff\u2010-\u2026]")  # accents, dashes and quotation marks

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


def find_files(paths: Sequence[Path], skip: Sequence[Path] = ()) -> list[Path]:
    """Returns the named files and the readable ones in the named folders, each once, in order.

    The folders in `skip` are not searched.
    """
    found: list[Path] = []
    skipped = {path.resolve() for path in skip}
    for path in map(_data_of_index, paths):
        require(
            os.path.exists(path),  # noqa: PTH110, as Path's own raises on a name that is too long
            f"{path!s:.200} does not exist; check the path"
            + ("" if path.suffix else ". In Python, give texts as [{'text': ...}, ...]"),
        )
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
    """Returns the .bin file of a Megatron corpus that is named by its .idx file or its stem."""
    stem = os.fspath(path).removesuffix(".idx")
    is_pair = all(Path(stem + suffix).is_file() for suffix in (".bin", ".idx"))
    return Path(stem + ".bin") if is_pair and (path.suffix == ".idx" or not path.exists()) else path


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields a folder's files, less hidden ones and our own output. Follows each link once."""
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
    """Returns those of a folder's files that are data: its texts, or its shards of token ids."""
    texts, binaries = [], []
    shards = [p for p in paths if p.suffix.lower() in TOKEN_SUFFIXES and p.stat().st_size]
    for path in paths:
        if path in shards or _data_of_index(path) != path:
            continue
        with open_bytes(path) as file:
            head = file.read(SNIFF_BYTES)
        if _is_binary(head, _wide_encoding(head)) and not is_parquet(path):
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
    """Chooses between a folder's shards of token ids and its texts, or refuses if in doubt.

    Notes only describe the shards beside them, and a small .bin among much text is no corpus.
    """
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


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Yields the file's content, decompressed if it is gzip or zstd, whatever its name."""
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


def is_parquet(path: Path) -> bool:
    """Returns whether the file is Parquet, by its name or its first bytes."""
    with open_bytes(path) as file:
        return path.suffix.lower() == ".parquet" or file.read(5) == b"PAR1\x15"


def open_text(path: Path, encoding: str | None = None) -> AbstractContextManager[TextIO]:
    """Opens a file, which may be compressed, as text. By default the encoding is detected."""
    return decoded(lambda: open_bytes(path), path, encoding)


@contextmanager
def decoded(
    opener: Callable[[], AbstractContextManager[BinaryIO]], path: Path, encoding: str | None = None
) -> Iterator[TextIO]:
    """Yields the text of the stream that `opener` opens, which `path` names in messages.

    The text has no byte-order mark, and each of its lines ends in a bare line feed.
    """
    try:
        b" ".decode(encoding or "utf-8", "replace")
    except (LookupError, ValueError):
        raise LoopfoldError(
            f"--encoding {encoding!r:.40} is unknown; give a name such as utf-8, cp1251 or gbk"
        ) from None
    with opener() as file:
        head = file.read(SNIFF_BYTES)
    remedy = "check --encoding" if encoding else "give text, JSON Lines or Parquet, or --encoding"
    encoding = encoding or _wide_encoding(head)
    require(not _is_binary(head, encoding), f"{path} is not a text file; {remedy}")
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


def _is_binary(head: bytes, encoding: str | None) -> bool:
    text = head.decode(encoding or "latin-1", "replace")
    return head.startswith(b"%PDF-") or len(_CONTROL.findall(text)) > max(1, len(head) // 100)


def _wide_encoding(head: bytes) -> str | None:
    """Returns UTF-16 or UTF-32, if chardet takes a file's first bytes for that."""
    if b"\0" not in head and b"\xff" not in head:  # spares UTF-8, which has neither, the wait
        return None
    guess = _detect(head[:SAMPLED_HEAD])
    return guess if guess.startswith(("utf-16", "utf-32")) else None


def _narrow_encoding(text: TextIO, path: Path, has_bom: bool) -> str:
    """Returns UTF-8 or Windows-1252, and refuses a file that is in doubt or mixes the two.

    It reads the whole file, since the first accent may be at its end.
    """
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
    guess = None if is_mixed else _detect(b" ".join(words)[:SAMPLED_BYTES] + b" ")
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
    """Returns the different words beyond ASCII. A lone sign, such as £, tells no language."""
    lines = b" ".join(line for line in data.splitlines() if not line.isascii())
    words = dict.fromkeys(_WORD.findall(lines))
    return {word: None for word in words if not word.isascii() and len(set(word)) > 1}


@lru_cache(maxsize=16)  # a file is opened several times
def _detect(sample: bytes) -> str:
    """Returns chardet's guess, or "" if it has none. Windows-1252 wins if nearly as likely."""
    import chardet  # slow to import

    western, rival, likeliest = 0.0, "", 0.0
    for found in chardet.detect_all(sample, ignore_threshold=True):
        name, confidence = (found["encoding"] or "utf-8").lower(), found["confidence"]
        if sample.decode(name, "replace") == sample.decode("cp1252", "ignore"):
            western = max(western, confidence)
        elif confidence > likeliest and name != "utf-8":
            rival, likeliest = name, confidence
    if max(western, likeliest) < NO_OPINION:  # units such as m² are no words, but stand in ASCII
        return rival if _HIGH_PAIR.search(sample) else "cp1252"
    return "cp1252" if western >= NEARLY_AS_LIKELY * likeliest else rival


def fingerprint(files: Sequence[Path]) -> str:
    """Returns a hash of the files' contents, so that data may move without counting as changed.

    If some file is larger than `sampled_hash` reads, a dash and a hash of all its bytes follow.
    """
    large = [path for path in files if path.stat().st_size > _BLOCK * _BLOCKS_HASHED]
    sampled, digest = sampled_hash(files), hashlib.sha256()
    for path in large:
        with open_bytes(path), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"{sampled}-{digest.hexdigest()[:16]}" if large else sampled


def sampled_hash(files: Sequence[Path]) -> str:
    """Returns a quick hash, which reads at most 64 MiB of a file, from all over it."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with open_bytes(path), path.open("rb") as file:  # open_bytes explains any OSError
            for offset in range(0, size, max(_BLOCK, size // _BLOCKS_HASHED)):
                file.seek(offset)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:16]


def private_mode(files: Sequence[Path]) -> int:
    """Returns the most permissions that a copy of the files' content may have."""
    paths = {file.resolve() for file in files}
    modes = [path.stat().st_mode for path in paths]
    folders = {parent for path in paths for parent in path.parents}
    is_public = all(mode & stat.S_IROTH for mode in modes) and all(
        folder.stat().st_mode & stat.S_IXOTH for folder in folders
    )
    return 0o666 if is_public else 0o600  # the copy's group may be another than theirs


def is_hub_name(name: str) -> bool:
    """Returns whether `name` is spelled like a model on the hub, such as "owner/model"."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII))


def download(name: str, patterns: list[str], otherwise: str) -> Path:
    """Returns the cached folder of a hub model, after fetching its files that match `patterns`.

    For the error message, `otherwise` says what else `name` could have been.
    """
    from huggingface_hub import constants, snapshot_download, utils  # slow to import

    class QuietBar(utils.tqdm):
        """A progress bar that shows only on a terminal, and only if the wait is long."""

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
    """Returns whether a hub model's file is cached or known not to exist, after trying for it."""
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
    """Silences the hub's client, which would report each attempt to connect."""
    log = logging.getLogger("huggingface_hub")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
