"""Results and model folders on their way to disk: nothing is lost, and nobody gains access."""

import csv
import errno
import gzip
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from fmgnn_fast.app.files import writing
from fmgnn_fast.app.files.folder import Slot, one_writer
from fmgnn_fast.app.files.replacing import replacing

TABLE, TEXT = {"id": pa.array(["a"])}, "id\na\n"
posix = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and /dev/fd")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def save(name="model", value=1.0, size=1):
    (slot := Slot("saved", name)).write({}, {"w": torch.full((size,), value)})
    return slot


def test_written_text_is_exact_unless_a_spreadsheet_would_run_it(monkeypatch):
    monkeypatch.setattr(writing, "_BATCH_CELLS", 4)
    exact = ["007", "NA", "-5", " a ", 'say "hi", twice', "two\nlines", "'tis"]
    formulas = ["=1+1", "+a", "-a", "@a", "\t=1", "'=1+1"]
    for name in ("out.csv", "out.tsv.gz", "out.parquet"):
        writing.write_table(Path(name), {"id": pa.array(exact + formulas).dictionary_encode()})
    expected = [[cell] for cell in ["id", *exact, *("'" + cell for cell in formulas)]]
    with open("out.csv", newline="") as plain, gzip.open("out.tsv.gz", "rt", newline="") as packed:
        assert list(csv.reader(plain)) == list(csv.reader(packed, delimiter="\t")) == expected
    assert pq.read_table("out.parquet")["id"].to_pylist() == exact + formulas


def test_a_name_that_promises_compression_is_not_given_to_plain_text():
    writing.write_table(Path("out.csv.zst"), TABLE)
    assert pa.input_stream("out.csv.zst", "zstd").read().decode() == TEXT
    with pytest.raises(ValueError, match=r"compressed as \.gz or \.zst"):
        writing.write_table(Path("out.csv.bz2"), TABLE)


@posix
def test_a_replaced_file_keeps_its_mode_and_the_links_to_it():
    Path("real.csv").touch(0o600)
    Path("link.csv").symlink_to("real.csv")
    writing.write_table(Path("link.csv"), TABLE)
    assert Path("link.csv").is_symlink()
    assert (Path("real.csv").read_text(), mode(Path("real.csv"))) == (TEXT, 0o600)


@posix
@pytest.mark.parametrize("opened", ["a", "w"])
def test_an_open_descriptor_is_added_to(opened):
    with open("log", opened, buffering=1) as log:
        Path("stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        log.write("before\n")
        writing.write_table(Path("stdout"), TABLE)
        log.write("after\n")
    assert Path("log").read_text() == f"before\n{TEXT}after\n"


@posix
def test_a_named_pipe_is_written_to_and_stays():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    writing.write_table(Path("pipe"), TABLE)
    assert (os.read(reader, 99).decode(), Path("pipe").is_fifo()) == (TEXT, True)
    os.close(reader)


@posix
def test_the_files_of_a_model_are_replaced_by_no_other_output():
    save()
    Path("link.csv").symlink_to("saved/model.json")
    for path in (*Path("saved").iterdir(), Path("link.csv"), Path("saved/checkpoint.json")):
        with pytest.raises(ValueError, match="belongs to a saved model"), replacing(path):
            pass
    writing.write_table(Path("saved/predictions.csv"), TABLE)


@posix
def test_a_private_model_stays_private_and_so_is_its_checkpoint():
    save()
    Path("saved/model.json").chmod(0o600)
    save("checkpoint"), save(value=2.0)
    assert [*map(mode, Path("saved").iterdir())] == [0o600] * 4


@posix
@pytest.mark.parametrize("output", ["saved", "out.csv", "out.parquet"])
def test_a_disk_that_fills_up_is_named_and_leaves_the_old_files(output):
    """A limit on the size of files fails the same writes as a full disk."""
    import resource

    def write(size):
        numbers = {"x": torch.arange(size).numpy() * 0.37}
        save(size=size) if output == "saved" else writing.write_table(Path(output), numbers)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    write(1)
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"^cannot write {output}: .*{os.strerror(errno.EFBIG)}"):
            write(100_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before


def test_a_second_thread_is_refused_and_the_first_goes_on():
    with one_writer("saved"), ThreadPoolExecutor() as pool:
        for _ in range(2):
            with pytest.raises(ValueError, match="another run is writing to saved"):
                pool.submit(save).result()
            save()
    assert len(os.listdir("saved")) == 2


@posix
def test_the_lock_of_a_killed_process_is_free():
    Path("saved").mkdir()
    hold = "import filelock\nwith filelock.FileLock('saved/.lock'): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(ValueError, match="another run is writing"):
            save()
        other.send_signal(signal.SIGKILL)
        other.wait()
    assert save().exists()


def test_checkpoints_that_are_set_aside_are_named_and_still_open(caplog):
    folders = [save("checkpoint", value).set_aside() for value in (1.0, 2.0)]
    assert [Slot(aside, "checkpoint").read()[1]["w"].item() for aside in folders] == [1, 2]
    assert f"--out {folders[1]} --resume" in caplog.text
    assert not Slot("saved", "checkpoint").exists()
