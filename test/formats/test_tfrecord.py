import gzip
import io
import zlib

import numpy as np
import pytest
from format_samples import COMPRESSORS, Pipe, is_view_of, noise, read_until_error, spoiled
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from fuzz.writers import masked_crc, tfrecord, tfrecord_header
from spdl_nodes.io import FormatError, iter_tfrecord, parse_example
from spdl_nodes.io._tfrecord import index_tfrecord, read_record, stream_tfrecord

# The hardware checksum works in strides of 1536 bytes, and a stream in blocks of 256 KiB.
RECORDS = [noise(size, size) for size in (5, 0, 1535, 1536, 1537, 4619, 270_000, 9)]
FILE = tfrecord(RECORDS)


def from_index(file):
    index = index_tfrecord(file)
    for offset, size in zip(index.offsets, index.sizes, strict=True):
        yield read_record(file[offset : offset + size + 4], offset, size, base=offset)
    if index.damage:
        raise FormatError(index.damage)


READERS = {
    "memory": iter_tfrecord,
    "file": lambda file: iter_tfrecord(io.BytesIO(file)),
    "pipe": lambda file: iter_tfrecord(Pipe(file, 7 if len(file) < 1000 else 777)),
    "zlib": lambda file: iter_tfrecord(zlib.compress(file, 1)),
    "index": from_index,
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def test_the_tests_own_checksum_is_crc32c():
    rotated = (int.from_bytes(masked_crc(b"123456789"), "little") - 0xA282EAD8) % 2**32
    assert (rotated << 15 | rotated >> 17) % 2**32 == 0xE3069283  # The standard's check value.


@each_reader
def test_records_come_back(read):
    assert list(read(FILE)) == RECORDS
    assert list(read(FILE * 20)) == RECORDS * 20
    assert list(read(b"")) == []


def test_records_of_a_buffer_are_views():
    assert all(is_view_of(record, FILE) for record in iter_tfrecord(FILE) if record)


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_compressed_files(codec):
    assert list(iter_tfrecord(Pipe(COMPRESSORS[codec](FILE)))) == RECORDS


@pytest.mark.parametrize("signature", [b"\x1f\x8b\x08", b"\x78\x9c"])
def test_a_length_that_looks_like_compression(signature):
    record = bytes(int.from_bytes(signature, "little"))
    assert list(iter_tfrecord(tfrecord([record]))) == [record]


@each_reader
def test_every_spoiled_byte_and_every_cut_is_an_error(read):
    file = tfrecord([b"first", b"second"])
    for offset in range(21, len(file)):
        message = f"offset 21 has a bad {'length' if offset < 33 else 'data'} checksum"
        assert read_until_error(read(spoiled(file, offset)), message) == [b"first"]
    for size in range(22, len(file)):
        assert read_until_error(read(file[:size]), "offset 21 is cut off") == [b"first"]
    assert read_until_error(read(spoiled(FILE, 280_000 - 5000)), "data checksum") == RECORDS[:6]
    read_until_error(read(b"some other file"), "not a TFRecord")
    for size in 2**50, 2**64 - 1:
        read_until_error(read(tfrecord_header(size) + b"data"), "offset 0 is cut off")


def test_a_stream_resumes_after_every_record():
    whole = list(stream_tfrecord(Pipe(FILE)))
    assert [data for data, _ in whole] == RECORDS
    for number, (_, offset) in enumerate(whole):
        assert list(stream_tfrecord(io.BytesIO(FILE[offset:]), offset)) == whole[number + 1 :]


def test_inflation_is_limited():
    records = iter_tfrecord(gzip.compress(FILE, 1), max_bytes=1536)
    assert read_until_error(records, "inflates past max_bytes=1536") == RECORDS[:4]


def example_class(packed):
    """Build tf.train.Example with the protobuf package."""

    def field(name, number, kind, more=""):
        kind = f"type: {kind}" if kind.startswith("TYPE_") else f'type_name: "{kind}"'
        return f'field {{ name: "{name}" number: {number} {kind} {more} }}'

    many = "label: LABEL_REPEATED"
    numbers = f"{many} options {{ packed: {str(packed).lower()} }}"
    kinds = "Bytes", "Float", "Int64"
    lists = [field(k.lower(), i + 1, k, "oneof_index: 0") for i, k in enumerate(kinds)]
    messages = {
        "Bytes": field("value", 1, "TYPE_BYTES", many),
        "Float": field("value", 1, "TYPE_FLOAT", numbers),
        "Int64": field("value", 1, "TYPE_INT64", numbers),
        "Feature": " ".join(lists) + ' oneof_decl { name: "kind" }',
        "Entry": field("key", 1, "TYPE_STRING") + field("value", 2, "Feature"),
        "Features": field("feature", 1, "Entry", many),
        "Example": field("features", 1, "Features"),
    }
    text = "".join(f'message_type {{ name: "{name}" {body} }}' for name, body in messages.items())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(f'name: "e" {text}', descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def serialised(packed=True, **features):
    example = example_class(packed)()
    for name, (kind, values) in features.items():
        feature = example.features.feature.add(key=name).value
        if kind:
            getattr(feature, kind).SetInParent()
            getattr(feature, kind).value.extend(values)
    return example.SerializeToString()


@pytest.mark.parametrize("packed", [True, False])
def test_examples_equal_what_protobuf_wrote(packed):
    features = {
        "image/encoded": ("bytes", [noise(20_000), b"", b"x"]),
        "étiquette": ("int64", [0, 1, -1, 127, 128, 2**63 - 1, -(2**63)]),
        "boxes": ("float", [0.5, -1.25, float("inf")]),
        "no floats": ("float", []),
        "no integers": ("int64", []),
        "unset": (None, []),
    }
    message = serialised(packed, **features)
    parsed = parse_example(message)
    assert {name: list(values) for name, values in parsed.items()} == {
        name: values for name, (_, values) in features.items()
    }
    assert parsed["boxes"].dtype == parsed["no floats"].dtype == np.float32
    assert parsed["étiquette"].dtype == parsed["no integers"].dtype == np.int64
    assert is_view_of(parsed["image/encoded"][0], message)


def test_joined_examples_merge():
    first = serialised(a=("int64", [1]), b=("int64", [2]))
    assert parse_example(first + serialised(a=("bytes", [b"x"]))) == {"a": [b"x"], "b": [2]}
    assert parse_example(b"") == {}


def test_other_messages_and_cuts_are_errors():
    message = serialised(a=("int64", [300, 2]), b=("float", [1]))
    for size in range(1, len(message)):
        with pytest.raises(FormatError, match=r"cut off or is not a tf\.train"):
            parse_example(message[:size])
    with pytest.raises(FormatError, match="SequenceExample"):
        parse_example(message + b"\x12\0")
    with pytest.raises(FormatError, match=r"not a tf\.train\.Example"):
        parse_example(b"\x18\1")
