"""Every writer, on outputs that exist, are not regular files, or cannot be written."""

import os
import resource
import socket
import stat
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import dense
import netCDF4
import pytest
from click.testing import CliRunner

import tensornormal as tn
from tensornormal.cli import inputs, main
from tensornormal.io.atomic import write_atomically
from tensornormal.report import page

NOBODY_ID = 65534
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to change the user")

COMMANDS = {
    "out.tnfit": "fit data.nc --sample-dim trial -o",
    "out.json": "report data.nc --sample-dim trial --simulations 19 --json",
    "out.html": "report data.nc --sample-dim trial --simulations 19 -o",
    "out.nc": "impute data.nc --sample-dim trial -o",
    "out.csv": "impute data.nc --sample-dim trial -o",
    "out.npz": "impute data.nc --sample-dim trial -o",
}
SIGNATURES = {
    "out.tnfit": b"PK",
    "out.json": b"{",
    "out.html": b"<html>",
    "out.nc": b"\x89HDF",
    "out.csv": b"trial,",
    "out.npz": b"PK",
}
for_each_writer = pytest.mark.parametrize("name", COMMANDS)


@pytest.fixture(autouse=True)
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "render_page", lambda *_: b"<html>" * 1000)  # skips the plots
    dense.draw_labeled_data().to_netcdf("data.nc")
    yield tmp_path
    assert not list(tmp_path.glob(".tensornormal-*"))


def run_writer(name, path=None):
    arguments = [*COMMANDS[name].split(), path or name]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def write_text(path, text="new"):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@contextmanager
def limit_file_size(byte_count):
    """Simulate a full disk: writes beyond `byte_count` fail, though with EFBIG."""
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@contextmanager
def drop_privileges():
    os.setresuid(NOBODY_ID, NOBODY_ID, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@pytest.fixture
def shared_directory():
    """A directory that any user can write to, which `tmp_path` is not."""
    with TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


@for_each_writer
def test_existing_output_keeps_its_mode(name):
    Path(name).touch(0o600)
    os.utime(name, (0, 0))
    assert run_writer(name).exit_code == 0
    assert Path(name).read_bytes().startswith(SIGNATURES[name])
    assert get_mode(name) == 0o600
    assert Path(name).stat().st_mtime > 0


def test_temporary_directory_is_private_and_new_output_uses_umask():
    with write_atomically("new") as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path.parent) == 0o700
    Path("plain").touch()
    assert get_mode("new") == get_mode("plain")


def test_existing_output_keeps_its_access_control_list():
    undefined = 0xFFFFFFFF
    # The owner and one named user may read; the owning group may not, though the mode is 640.
    entries = [(1, 6, undefined), (2, 4, NOBODY_ID), (4, 0, undefined), (16, 4, undefined)]
    acl = struct.pack("<I", 2) + b"".join(
        struct.pack("<HHI", *entry) for entry in [*entries, (32, 0, undefined)]
    )
    Path("out").touch()
    try:
        os.setxattr("out", "system.posix_acl_access", acl)
    except OSError, AttributeError:
        pytest.skip("the file system has no POSIX access control lists")
    write_text("out")
    assert os.getxattr("out", "system.posix_acl_access") == acl


@requires_root
def test_existing_output_keeps_its_owner_and_group():
    Path("out").touch(0o640)
    os.chown("out", NOBODY_ID, NOBODY_ID)
    write_text("out")
    status = Path("out").stat()
    assert (status.st_uid, status.st_gid, get_mode("out")) == (NOBODY_ID, NOBODY_ID, 0o640)


@requires_root
def test_group_permissions_are_cleared_if_group_changes(shared_directory):
    (path := shared_directory / "out").touch(0o640)
    os.chown(path, NOBODY_ID, NOBODY_ID)
    with drop_privileges():
        write_text(path)
    assert (path.read_text(), get_mode(path)) == ("new", 0o600)


@requires_root
def test_write_rejects_read_only_file_and_directory(shared_directory):
    (path := shared_directory / "out").write_text("old")
    path.chmod(0o444)
    (shared_directory / "locked").mkdir(0o555)
    with drop_privileges():
        with pytest.raises(tn.InputError, match="it is read-only"):
            write_text(path)
        with pytest.raises(tn.InputError, match=r"no permission to create files in .*locked"):
            write_text(shared_directory / "locked" / "out")
    assert path.read_text() == "old"


def test_write_follows_symlink_and_keeps_other_hard_links():
    Path("target").write_text("old")
    Path("target").chmod(0o600)
    Path("symbolic").symlink_to("target")
    Path("backup").hardlink_to("target")
    write_text("symbolic")
    assert Path("symbolic").is_symlink()
    assert (Path("target").read_text(), get_mode("target")) == ("new", 0o600)
    assert Path("backup").read_text() == "old"


@for_each_writer
def test_fifo_receives_the_output(name):
    os.mkfifo(name)
    # Holding the FIFO open for writing keeps the reader from blocking if the command fails.
    writer_descriptor = os.open(name, os.O_RDWR)
    with Path(name).open("rb") as reader, ThreadPoolExecutor() as pool:
        contents = pool.submit(reader.read)
        try:
            assert run_writer(name).exit_code == 0
        finally:
            os.close(writer_descriptor)
        assert contents.result().startswith(SIGNATURES[name])
    assert Path(name).is_fifo()


def test_character_device_receives_output():
    controller, terminal = os.openpty()
    with os.fdopen(controller, "rb", buffering=0) as reader, os.fdopen(terminal, "wb"):
        write_text(path := Path(os.ttyname(terminal)))
        assert reader.read(3) == b"new"
        assert path.is_char_device()


def test_write_appends_to_descriptor_and_rejects_unwritable_one():
    Path("log").write_text("old ")
    with Path("log").open("ab") as log:
        Path("link").symlink_to(f"/dev/fd/{log.fileno()}")
        write_text("link")
    with pytest.raises(tn.InputError, match="descriptor is closed"):
        write_text("link")
    with Path("log").open("rb") as log, pytest.raises(tn.InputError, match="Bad file descriptor"):
        write_text(f"/dev/fd/{log.fileno()}")
    assert Path("log").read_text() == "old new"


@for_each_writer
@pytest.mark.parametrize(
    ("prefix", "cause"),
    [
        ("absent/", "does not exist"),
        ("data.nc.txt/", "Not a directory"),
        ("directory-", "it is a directory"),
        ("loop-", "symbolic links"),
        ("socket-", "not a regular file"),
        ("x" * 300, "too long"),
    ],
    ids=lambda text: text[:12],
)
def test_unwritable_output_is_rejected_before_reading_data(name, prefix, cause, monkeypatch):
    monkeypatch.setattr(inputs, "open_array", lambda *_: pytest.fail("the data was read"))
    Path("data.nc.txt").touch()
    Path(f"directory-{name}").mkdir()
    Path(f"loop-{name}").symlink_to(f"loop-{name}")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"socket-{name}")
    result = run_writer(name, prefix + name)
    assert result.exit_code == 1
    assert result.output.startswith(f"Error: Cannot write {prefix}{name}: ")
    assert cause in result.output


@for_each_writer
@pytest.mark.parametrize("free_bytes", [0, 1000])
def test_full_disk_is_reported_and_old_output_is_kept(name, free_bytes):
    Path(name).write_text("old")
    with limit_file_size(free_bytes):
        result = run_writer(name)
    assert result.exit_code == 1
    assert result.stderr == f"Error: Cannot write {name}: File too large.\n"
    assert bool(result.stdout) == bool(free_bytes)  # with no space at all, nothing is fitted
    assert Path(name).read_text() == "old"


def test_to_html_rejects_unwritable_path_before_simulating(monkeypatch):
    checks = tn.diagnose(tn.fit(dense.draw_labeled_data(), "trial"), n_simulations=19)
    monkeypatch.setattr(page, "View", lambda _: pytest.fail("the page was built"))
    with pytest.raises(tn.InputError, match="does not exist"):
        checks.to_html("absent/out.html")


def test_imputed_netcdf_file_is_editable():
    run_writer("out.nc")
    with netCDF4.Dataset("out.nc", "a") as dataset:
        assert {"value", "std", "observed"} <= set(dataset.variables)


def test_impute_reports_label_invalid_in_netcdf():
    Path("table.csv").write_text(
        "trial,a/b,value\n"
        + "".join(f"{index // 2},{index % 2},{index**2 % 7}\n" for index in range(40))
    )
    line = "impute table.csv --dims trial,a/b --sample-dim trial -o out.nc"
    assert "NetCDF cannot hold these labels" in CliRunner().invoke(main, line.split()).stderr
