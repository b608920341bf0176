import io
import pickle
import zipfile

import numpy as np
import pytest
from format_samples import is_view_of, spoiled

from fuzz.writers import npy, npy_with_header, zip64_of, zip_of
from spdl_nodes.io import FormatError, load_npy, load_npz

NUMBERS = np.arange(24).reshape(2, 3, 4)
PADDED = np.dtype([("a", "u1"), ("m/s", "<f8")], align=True)
NESTED = [("x", ">i2", (2, 3)), ('it\'s "y"\\', [(("title", "z"), "S3"), ("é", "<U2")])]
CODES = ["?", "i1", "<u2", ">i4", "<f2", ">f8", "c16", "g", "S2", "U3", "M8[ms]", "m8[D]"]
ARRAYS = {
    **{code: NUMBERS.astype(code) for code in CODES},
    "transposed": NUMBERS.T,
    "fortran": np.asfortranarray(NUMBERS.astype(">f4")),
    "0-d": np.array(2.5),
    "empty": np.zeros((3, 0, 2), order="F"),
    "no width": np.zeros(3, "V0"),
    "padded": np.array([(1, 2.5), (3, 4.5)], PADDED),
    "nested": np.array([([[1, 2, 3], [4, 5, 6]], (b"abc", "éa"))], NESTED),
    "records": np.ones((2, 2), [("a", "<i4", (2,)), ("b", [("c", "?")])]).T,
}


def assert_same(array, expected):
    assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
    assert array.flags.f_contiguous == expected.flags.f_contiguous
    assert np.array_equal(array, expected)


def npz(save=np.savez, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize("name", ARRAYS)
def test_npy_equals_numpy(name):
    for version in (1, 0), (2, 0), (3, 0):
        file = npy(ARRAYS[name], version)
        array = load_npy(file)
        assert_same(array, np.load(io.BytesIO(file)))
        assert is_view_of(array, file) or not array.nbytes
        assert not array.flags.writeable


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_unicode_fields_and_long_headers():
    for fields in [("画像", "f4")], [(f"field{i}", "u1") for i in range(4000)]:
        assert_same(load_npy(npy(np.ones(2, fields))), np.ones(2, fields))


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<i2', 'fortran_order': False, 'shape': (1L, 2L), }\n",
        '{"shape":(1,2,),"fortran_order":False,"descr":"<i2"}',
        "{u'descr': u'<i2',\r\n\t'fortran_order': False, 'shape': (1, 2)}",
    ],
)
def test_headers_of_other_writers(header):
    assert load_npy(npy_with_header(header, b"\1\0\2\0")).tolist() == [[1, 2]]


def test_arrays_do_not_share_a_structured_dtype():
    file = npy(ARRAYS["padded"])
    load_npy(file).dtype.names = "p", "q"
    assert load_npy(file).dtype.names == ("a", "m/s")


@pytest.mark.parametrize("array", [np.array([{}, None]), np.zeros(1, [("a", [("b", "O")])])])
def test_objects_are_refused(array):
    with pytest.raises(FormatError, match="pickled Python objects"):
        load_npy(npy(array))
    arrays = load_npz(npz(good=NUMBERS, bad=array))
    assert_same(arrays["good"], NUMBERS)
    with pytest.raises(FormatError, match=r"'bad\.npy'.*pickled Python objects"):
        arrays["bad"]


def header_with(descr="'u1'", shape="()"):
    return npy_with_header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", b"x")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "not an NPY"),
        (npz(a=NUMBERS), "use load_npz"),
        (b"\x93NUMPY\4\0\0\0\0\0", "version 4"),
        (b"\x93NUMPY\2\0\0\0\0\x40", "past the limit of 262144"),
        (header_with(shape="(-1,)"), "damaged at offset 62"),
        (header_with(shape=str((2**40, 2**40))), "damaged"),
        (header_with(shape=str((2**40,))), "cut off"),
        (header_with(shape=str((0, 2**62, 2**62))), "make no array"),
        (header_with(shape=str((1,) * 65)), "limit of 64"),
        (header_with("[" * 10_000), "deeper than the limit"),
        (header_with("__import__('os')"), "damaged"),
        (header_with("'M8[s/0]'"), "fraction"),
        (header_with(r"[('a', [('b', 'm8[s\x2f0]')])]"), "fraction"),
        (header_with("[('a', 'i8', 'M8[s/0]')]"), "must hold integers"),
        (header_with("'float7'"), "unknown to NumPy"),
        (header_with("('u1', (0,))", "(2,)"), "only a field"),
        (npy_with_header("{'descr': 'u1', 'shape': ()}", b"x"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_say_what_is_wrong(file, message):
    with pytest.raises(FormatError, match=message):
        load_npy(file)


def test_a_cut_anywhere_is_an_error():
    for load, file in (load_npy, npy(NUMBERS)), (load_npz, npz(a=NUMBERS, b=NUMBERS)):
        for size in range(len(file)):
            with pytest.raises(FormatError):
                load(file[:size])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_equals_numpy(save):
    file = npz(save, **ARRAYS, **{"é/b.npy": NUMBERS})
    arrays, expected = load_npz(file), np.load(io.BytesIO(file))
    assert list(arrays) == arrays.files == expected.files
    for name, array in pickle.loads(pickle.dumps(arrays)).items():
        assert_same(array, expected[name])
        assert is_view_of(arrays[name], file) == (save is np.savez and array.nbytes > 0)
    assert "0-d.npy" in arrays and arrays["0-d.npy"] == 2.5
    assert "missing" not in arrays and arrays.get("missing") is None
    assert len(load_npz(npz(save))) == 0


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_npz_with_zip64(method):
    file = zip64_of([("a.npy", npy(1)), ("b.npy", npy(NUMBERS))], method)
    assert b"PK\6\6" in file
    assert_same(load_npz(file)["b"], NUMBERS)


def test_npz_checksums():
    file = npz(a=NUMBERS, b=np.ones(3))
    file = spoiled(file, file.index(NUMBERS.tobytes()))
    with pytest.raises(FormatError, match=r"'a\.npy' at offset 0 has a bad checksum"):
        load_npz(file, verify=True)["a"]
    assert_same(load_npz(file, verify=True)["b"], np.ones(3))

    file = npz(np.savez_compressed, a=NUMBERS)
    with pytest.raises(FormatError, match="bad checksum"):
        load_npz(spoiled(file, file.index(b"PK\1\2") + 16))["a"]
    with pytest.raises(FormatError, match="max_bytes=100"):
        load_npz(file, max_bytes=100)["a"]


def test_members_that_are_no_arrays():
    arrays = load_npz(zip_of([("notes.txt", b"text"), ("bare", npy(7)), ("bad.npy", b"text")]))
    assert (arrays["notes.txt"], arrays["bare"]) == (b"text", 7)
    with pytest.raises(FormatError, match=r"'bad\.npy'.*not an NPY"):
        arrays["bad"]
