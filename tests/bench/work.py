"""The pieces of work that several rows share. Each checks its result before it records a time."""

import hashlib
import os

from .rig import ONE_AT_A_TIME, OUTPUT
from .row import expect
from .trees import expect_long_listing, file_names

PARTIAL_FILES, PARTIAL_REMOVED = 42_881, 10_000


def one_at_a_time(trial):
    """Makes a sample now, and returns the function that measures it."""
    sample = trial.flat(trial.sample_size())
    return lambda: trial.bare_remove(ONE_AT_A_TIME, sample, in_flight=1)


def remove(trial, label, mounted, tree, command="rm -rf {}"):
    with mounted as client:
        seconds, calls = client.time(command.format(tree.name))
        tree.expect_gone()
    trial.record(label, tree.entries / seconds, "entries/s", calls)


def remove_some(trial, label, mounted, tree, count=PARTIAL_REMOVED):
    """`xargs rm` of names from all over a directory, then `sync DIR`."""
    names = file_names(PARTIAL_FILES)
    chosen = [names[n * PARTIAL_FILES // count] for n in range(count)]
    with open(OUTPUT, "w") as file:
        file.write("\n".join(chosen))
    with mounted as client:
        seconds, calls = client.time(f"cd {tree.name} && xargs rm <{OUTPUT} && sync .")
        tree.expect_names(set(names) - set(chosen))
    trial.record(label, count / seconds, "entries/s", calls)


def list_long(client, name, files, flags="-fl", readers=1):
    """The seconds until the last of the readers has finished, and the RPCs."""
    start = "".join(f"ls {flags} {name} >{OUTPUT}{n} & p{n}=$!; " for n in range(readers))
    wait = " && ".join(f"wait $p{n}" for n in range(readers))
    seconds, calls = client.time(f"{{ {start}{wait}; }}")
    for n in range(readers):
        expect_long_listing(client.read(f"{OUTPUT}{n}"), files)
    return seconds, calls


def list_cold(trial, label, mounted, tree, **details):
    with mounted as client:
        seconds, calls = list_long(client, tree.name, tree.files, **details)
    trial.record(label, seconds, "s", calls)


def list_on_null_fs(trial, label, files, **details):
    with trial.null_fs(files) as client:
        trial.record(label, list_long(client, "files", files, **details)[0], "s")


def remove_on_null_fs(trial, label, files):
    """It refuses the last `rmdir` unless it has been asked to remove every file."""
    with trial.null_fs(files) as client:
        seconds, _ = client.time("rm -rf files")
    trial.record(label, (files + 1) / seconds, "entries/s")


def disk_usage(trial, label, mounted, tree):
    with mounted as client:
        seconds, calls = client.time(f"du --inodes {tree.name} >{OUTPUT}")
        lines = client.read(OUTPUT).splitlines()
    expect("directories that du saw", len(lines), tree.directories)
    expect("entries that du saw", int(lines[-1].split()[0]), tree.entries)
    trial.record(label, seconds, "s", calls)


def megabits(mebibytes):
    return (mebibytes << 20) * 8 / 1e6


def copy_in_and_out(trial, mount, tree, mebibytes, prefix=""):
    """Writes random data through one mount, and reads it back through another."""
    remote = f"{tree.name}/data"
    with mount() as client:
        client.time(f"head -c {mebibytes}M /dev/urandom >{OUTPUT}")
        seconds, calls = client.time(f"dd if={OUTPUT} of={remote} bs=1M conv=fsync status=none")
        with open(tree.path / "data", "rb") as file:
            digest = hashlib.file_digest(file, "md5").hexdigest()
        expect("the digest of what was written", digest, client.digest(OUTPUT))
    trial.record(f"{prefix}write", megabits(mebibytes) / seconds, "Mbit/s", calls)

    with mount() as client:
        client.time(f"rm {OUTPUT}")
        seconds, calls = client.time(f"dd if={remote} of={OUTPUT} bs=1M status=none")
        expect("the digest of what was read", client.digest(OUTPUT), digest)
        client.time(f"rm {OUTPUT}")
    trial.record(f"{prefix}read", megabits(mebibytes) / seconds, "Mbit/s", calls)
    os.unlink(tree.path / "data")
