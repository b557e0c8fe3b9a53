"""prune-updatedb on files as people type them. tests/systemd has the real updatedb."""

from pathlib import Path

import pytest

from lab import run

SCRIPT = Path(__file__).resolve().parents[2] / "mount-helpers/prune-updatedb"


@pytest.mark.parametrize(
    "before, after",
    [
        (b'PRUNEFS="nfs"\n', b'PRUNEFS="fuse.briskfs nfs"\n'),
        (b'\t PRUNEFS = "" # \xe9\r\n', b'\t PRUNEFS = "fuse.briskfs " # \xe9\r\n'),
        (b'#PRUNEFS="a"\nPRUNEFS="b"', b'#PRUNEFS="a"\nPRUNEFS="fuse.briskfs b"'),
        (b'PRUNEFS="a" # "fuse.briskfs"\n', b'PRUNEFS="fuse.briskfs a" # "fuse.briskfs"\n'),
        (b'PRUNEFS="fuse.briskfs2"\n', b'PRUNEFS="fuse.briskfs fuse.briskfs2"\n'),
        (b'PRUNEFS="nfs FUSE.briskfs"\n', b'PRUNEFS="nfs FUSE.briskfs"\n'),
    ],
)
def test_the_type_is_added_once_and_taken_out_again(tmp_path, before, after):
    (tmp_path / "real").write_bytes(before)
    (tmp_path / "a link").symlink_to("real")
    for _ in range(2):
        run(SCRIPT, "add", tmp_path / "a link")
        assert (tmp_path / "real").read_bytes() == after
    run(SCRIPT, "remove", tmp_path / "a link")
    assert (tmp_path / "real").read_bytes() == before


def test_a_missing_list_is_made_but_not_a_missing_file(tmp_path):
    file = tmp_path / "updatedb.conf"
    run(SCRIPT, "add", file)
    assert not file.exists()
    file.write_text('# PRUNEFS="nfs"')
    run(SCRIPT, "add", file)
    assert file.read_text() == '# PRUNEFS="nfs"\nPRUNEFS="fuse.briskfs "\n'
