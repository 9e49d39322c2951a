import bz2
import codecs
import gzip
import lzma

import numpy as np
import pytest
from click import ClickException

from ncd.iq.verbal.vector_file import VectorFile

RECORDS = [
    (b"the", [0.5, -1, 2]),
    (b"at name@domain.com", [9, 9, 9]),  # as in GloVe 840B; omitted from binary files
    (b". . .", [8, 8, 8]),
    (b"at", np.frombuffer(b"\n   \n\n\n?  \n?", "<f4").tolist()),  # its bytes are separators in a binary file
    (b"caf\xc3", [7, 7, 7]),  # Word2Vec truncates long words inside a UTF-8 sequence
    ("naïve\N{NO-BREAK SPACE}word".encode(), [1, 2, 3]),
    (b"the", [6, 6, 6]),
    (b"last", [4, 5, 6.25]),
]
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def encode_text(header=False, newline=b"\n"):
    lines = [word + "".join(f" {value}" for value in vector).encode() for word, vector in RECORDS]
    return newline.join([b"%d 3" % len(lines)] * header + lines) + newline


def encode_binary(separator=b"\n"):
    records = [word + b" " + np.array(vector, "<f4").tobytes() for word, vector in RECORDS if b" " not in word]
    return b"%d 3\n" % len(records) + separator.join([*records, b""])


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        pytest.param("a.txt", encode_text(), id="glove"),
        pytest.param("a.txt", encode_text(header=True), id="numberbatch"),
        pytest.param("a.vec", encode_text(header=True, newline=b" \n") + b"\n", id="trailing whitespace"),
        pytest.param("a.txt", codecs.BOM_UTF8 + encode_text(newline=b"\r\n"), id="bom and crlf"),
        pytest.param("a.txt", codecs.BOM_UTF8 + encode_text(header=True), id="bom and header"),
        pytest.param("a.bin", encode_binary(), id="binary"),
        pytest.param("A.BIN", encode_binary(b""), id="binary without newlines"),
    ],
)
def test_every_format_returns_first_vector_of_each_word(tmp_path, name, content, suffix):
    path = tmp_path / (name + suffix)
    path.write_bytes(COMPRESSORS[suffix](content))
    vectors = VectorFile(path)
    for word, expected in (RECORDS[index] for index in (0, 3, 5, 7)):
        assert np.array_equal(vectors.find_vector(word.decode()), np.float32(expected))
    assert vectors.dimension == 3 and vectors.find_vector("caf") is None and vectors.find_vector(".") is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        pytest.param("a.txt", encode_text(header=True), id="text"),
        pytest.param("a.bin", encode_binary(b""), id="binary"),
        *(pytest.param(f"a.txt{suffix}", COMPRESSORS[suffix](encode_text()), id=suffix) for suffix in (".gz", ".xz")),
    ],
)
def test_truncation_at_any_byte_raises_error_with_filename(tmp_path, name, content):
    for length in range(len(content)):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(ClickException, match=f"{name} is truncated"):
            VectorFile(tmp_path / name)


def test_truncation_inside_line_is_detected_without_header(tmp_path):
    content = encode_text()
    for length in (length for length in range(len(content)) if not content[:length].endswith(b"\n")):
        (tmp_path / "a.txt").write_bytes(content[:length])
        with pytest.raises(ClickException, match=r"a\.txt is truncated"):
            VectorFile(tmp_path / "a.txt")


@pytest.mark.parametrize("line", [b"bad 1 x 3\n", b"bad 1 nan 3\n", b"bad 1  3\n"])
def test_invalid_vector_raises_on_lookup(tmp_path, line):
    (tmp_path / "a.txt").write_bytes(encode_text() + line)
    vectors = VectorFile(tmp_path / "a.txt")
    with pytest.raises(ClickException, match=r"a\.txt"):
        vectors.find_vector("bad")


@pytest.mark.parametrize("name", ["a.bin", "a.txt.gz", "a.txt.bz2", "a.txt.xz"])
def test_content_with_wrong_suffix_is_rejected(tmp_path, name):
    (tmp_path / name).write_bytes(encode_text(header=True))
    with pytest.raises(ClickException, match=f"{name} is truncated, or is not"):
        VectorFile(tmp_path / name)
