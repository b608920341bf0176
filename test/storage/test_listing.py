"""Patterns and folders, against `glob`, `os.walk` and bash."""

import glob
import random
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from downloads import storage_for
from graphs import run_script
from servers import Fault, serve, serve_drive, serve_gcs, serve_s3

from spdl_nodes.storage import DownloadError, Location, Storage, expand, walk
from spdl_nodes.storage.braces import expand_braces

NAMES = [
    "a-0.tar", "a-1.tar", "a-10.tar", "b.tgz", ".hidden.tar", "sp ace+é.tar", "[x].tar",
    "train/a-0.tar", "train/deep/er/c.tar", "train/.cache/d.tar", "train2/e.tar", "val/a-0.tar",
]  # fmt: skip


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for name in NAMES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


@pytest.fixture(scope="module", params=[serve, serve_s3, serve_gcs, serve_drive])
def server(request, tree):
    with request.param(tree) as server:
        yield server


def contents(paths, storage):
    return [location.read().decode() for location in expand(paths, storage)]


def test_remote_globs_match_what_glob_does(server, tree):
    for pattern in (
        "*.tar",
        "a-[01]*",
        "*/a-*.tar",
        "**/*.tar",
        "train/**",
        "tr*/*",
        ".*.tar",
        "sp a*",
    ):
        expected = glob.glob(pattern, root_dir=tree, recursive=True)
        expected = sorted(name for name in expected if name in NAMES)
        assert contents(f"{server.url}/{pattern}", storage_for(server)) == expected
        assert contents(tree / pattern, Storage()) == expected
    assert contents(f"{server.url}/[x].tar", storage_for(server)) == ["[x].tar"]
    with pytest.raises(FileNotFoundError, match=r"no file matches .*\*\.zip"):
        expand(f"{server.url}/*.zip", storage_for(server))


@pytest.mark.parametrize("folder", ["", "/train", "/train/"])
def test_walk_gives_every_file_below_a_folder(server, folder):
    prefix = "train/" if folder else ""
    root = Location(server.url + folder, storage_for(server))
    expected = sorted(name.removeprefix(prefix) for name in NAMES if name.startswith(prefix))
    assert walk(root) == expected
    assert root.below(expected[-1]).file().read().decode() == prefix + expected[-1]


def test_names_and_braces_make_no_request_and_keep_their_order(server, tree):
    server.requests.clear()
    paths = [f"{server.url}/{{val,train}}/a-0.tar", tree / "b.tgz", f"{server.url}/a-{{1..0}}.tar"]
    found = expand(paths, storage_for(server))
    assert not server.requests and [each.is_local for each in found] == [0, 0, 1, 0, 0]
    expected = ["val/a-0.tar", "train/a-0.tar", "b.tgz", "a-1.tar", "a-0.tar"]
    assert [each.read().decode() for each in found] == expected


def test_a_listing_is_retried_and_never_stale():
    files = {f"{n:04}.tar": b"" for n in range(1001)}  # Over one page.
    with serve_s3(files | {"folder/": b""}) as server:
        server.fail("", None, Fault(503))
        root = Location(server.url, storage_for(server))
        assert walk(root) == list(files) and len(server.gets()) == 3
        server.put("00001.tar", b"")
        assert len(expand(f"{server.url}/0000*", storage_for(server))) == 2


def test_a_folders_query_goes_to_its_files(tree):
    with serve(tree) as server:
        assert contents(f"{server.url}/*/a-*.tar?sig=a*b", Storage()) == [
            "train/a-0.tar",
            "val/a-0.tar",
        ]
        assert {request.query["sig"] for request in server.requests} == {"a*b"}


def test_endless_folders_are_refused():
    with serve({}) as server:
        server.check = lambda request: Fault(200, {"Content-Type": "text/html"}, b'<a href="x/">')
        with pytest.raises(DownloadError, match="over 32 deep"):
            walk(Location(server.url, Storage()))


def test_any_other_fsspec_protocol_works(tree, tmp_path):

    archive = shutil.make_archive(tmp_path / "all", "zip", tree)
    assert contents(f"zip://train/a-0.tar::file://{archive}", Storage()) == ["train/a-0.tar"]

    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe({f"{root}/{name}": name.encode() for name in NAMES})
    assert contents(f"{root}/*/a-*.tar", Storage()) == ["train/a-0.tar", "val/a-0.tar"]
    (location,) = expand(f"{root}/b.tgz", Storage())
    with location.open(2) as stream:
        assert stream.read() == b"tgz"
    memory.rm(root, recursive=True)
    with pytest.raises(FileNotFoundError):
        location.read()
    with pytest.raises(ValueError, match="nosuch"):
        expand("nosuch://a", Storage())


def test_local_paths(tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tree)
    monkeypatch.setenv("HOME", str(tree))
    odd = tmp_path / "v[1]"
    odd.mkdir()
    (odd / "{a,b}.tar").write_text("odd")
    paths = ["b.tgz", "~/b.tgz", (tree / "sp ace+é.tar").as_uri(), odd / "{a,b}.tar", odd / "*.tar"]
    found = expand([*paths, "*.{tgz,zip}"], Storage())
    monkeypatch.chdir(tmp_path)
    expected = ["b.tgz", "b.tgz", "sp ace+é.tar", "odd", "odd", "b.tgz"]
    assert [each.read().decode() for each in found] == expected


@pytest.mark.parametrize(
    ("paths", "error", "message"),
    [
        ("a-{0..2}.tar", FileNotFoundError, "there is no file 'a-2.tar'"),
        ("{train,vall}/*.tar", FileNotFoundError, "no file matches 'vall/"),
        ("train", IsADirectoryError, r"train/\*\.tar"),
        ([], ValueError, "empty"),
        ([3], TypeError, "a path or a URL"),
        (Path("https://127.0.0.1/a.tar"), ValueError, "give a URL as a str"),
        ("pipe:true", ValueError, "never run"),
        ("{0..999999999999}", ValueError, "over 1000000 names"),
        ("{0..9}" * 9, ValueError, "over 1000000 names"),
        ("{a," * 500 + "}" * 500, ValueError, "over 16 deep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_paths_are_named(tree, monkeypatch, paths, error, message):
    monkeypatch.chdir(tree)
    with pytest.raises(error, match=message):
        expand(paths, Storage())


def test_a_local_version_survives_a_copy_and_not_a_change(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"abcdef")
    (location,) = expand(path, Storage())
    with location.open() as stream:
        version = stream.version
    path.unlink()
    path.write_bytes(b"abcdef")
    with location.open(4, version) as stream:
        assert stream.read() == b"ef"
    path.write_bytes(b"abcdeg")
    with pytest.raises(OSError, match="has changed"):
        location.open(4, version)


def test_braces_expand_as_in_bash():
    rng = random.Random(0)

    def pattern(depth):
        ranges = ["{1..3}", "{08..11}", "{3..-1..2}", "{a..c}", "{x}", "{000..2}", "a", "-", ""]
        if depth == 0 or rng.random() < 0.4:
            return rng.choice(ranges)
        return f"{pattern(0)}{{{pattern(depth - 1)},{pattern(depth - 1)}}}"

    patterns = [f"p{pattern(2)}{pattern(1)}" for _ in range(100)] + ["p{a,b", "pa,b}", "p{{a,b}}"]
    script = "\n".join(f"echo {each}" for each in patterns)
    lines = subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout
    assert [" ".join(expand_braces(each)) for each in patterns] == lines.splitlines()


@pytest.mark.parametrize(("url", "extra"), [("s3://bucket/a", "s3"), ("gs://bucket/a", "gcs")])
def test_a_missing_extra_is_named(monkeypatch, url, extra):
    monkeypatch.setitem(sys.modules, f"{extra}fs", None)
    with pytest.raises(ImportError, match=rf"spdl_nodes\[{extra}\]"):
        expand(url, Storage())


def test_http_needs_neither_torch_nor_an_extra(tree):
    with serve(tree) as server:
        output = run_script(
            f"""
            from spdl_nodes.storage import Storage, expand, file_work
            print(expand("{server.url}/*.tgz", Storage())[0].read())
            print({{"torch", "aiohttp", "asyncio", "s3fs", "gcsfs"}} & sys.modules.keys())
        """,
            fresh=True,
        )
    assert output.split() == ["b'b.tgz'", "set()"]
