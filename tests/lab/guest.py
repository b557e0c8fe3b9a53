"""A virtual machine under software emulation, for what the host's kernel may not have.

Start one only inside a private network namespace: its tap device joins it to that namespace and
to nothing else, and its shell asks for no password. Every machine dies at its time limit.
"""

import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from . import guest_kernel

HOST_ADDRESS = "10.77.0.1"
GUEST_ADDRESS = "10.77.0.2"
PREFIX_LENGTH = 24
TAP = "guest0"
SHELL_PORT = 7000

# For an init script that has loaded virtio_net.
NETWORK_SCRIPT = f"""
ip link set lo up
ip address add {GUEST_ADDRESS}/{PREFIX_LENGTH} dev eth0
ip link set eth0 up
"""

HOST_ROOT_MODULES = ["virtio_pci", "fuse", "virtio_net", "9pnet_virtio", "9p", "overlay"]
HOST_ROOT_SCRIPT = f"""{NETWORK_SCRIPT}
mkdir /host /changes
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /root
mount -t tmpfs -o mode=755 tmpfs /root/run
cp /bin/busybox /root/run/busybox
for directory in proc sys dev; do mount --move /$directory /root/$directory; done
ln -s /proc/self/fd /root/dev/fd
mkdir /root/dev/shm
rm -f /root/etc/nsswitch.conf  # the host's name servers are out of reach
echo "hosts: files" >/root/etc/nsswitch.conf
exec switch_root /root /run/busybox sh -c '
    /run/busybox nc -ll -p {SHELL_PORT} -e /run/busybox sh &
    echo "the shell is listening"
    wait'
"""


def add_tap():
    """Makes the host's end of the guest's network, unless it is there already."""
    names = {name for _, name in socket.if_nameindex()}
    if TAP in names:
        return
    if names != {"lo"}:
        raise RuntimeError(f"a guest needs a private network namespace; this one has {names}")
    for command in (
        f"tuntap add {TAP} mode tap",
        f"address add {HOST_ADDRESS}/{PREFIX_LENGTH} dev {TAP}",
        f"link set {TAP} up",
    ):
        subprocess.run(["ip", *command.split()], check=True, timeout=60)


class Machine:
    """One run of qemu. `console` is the file that takes what the guest writes to ttyS0."""

    def __init__(
        self,
        initramfs,
        console,
        *,
        timeout,
        memory="1G",
        cpus=1,
        append="",
        qemu=(),
        kernel=guest_kernel.KERNEL_PACKAGE,
    ):
        add_tap()
        self.console = Path(console)
        command = ["timeout", "--foreground", "--kill-after=5", str(timeout), "qemu-system-x86_64"]
        command += ["-accel", "tcg", "-m", memory, "-smp", str(cpus)]
        command += ["-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"]
        command += ["-kernel", guest_kernel.kernel(kernel).image, "-initrd", initramfs]
        command += ["-append", f"console=ttyS0 quiet panic=-1 mitigations=off {append}"]
        command += ["-netdev", f"tap,id=net,ifname={TAP},script=no,downscript=no"]
        command += ["-device", "virtio-net-pci,netdev=net,romfile=", *qemu]
        with open(self.console, "wb") as output:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
            )

    def output(self):
        return self.console.read_text(errors="replace")

    def wait_for(self, text):
        """Returns once the console shows `text`, and raises if the machine ends without it."""
        while True:
            ended = self.process.poll() is not None
            if text in self.output():
                return
            if ended:
                raise RuntimeError(f"the guest ended before `{text}`:\n{self.output()[-4000:]}")
            time.sleep(0.1)

    def wait(self):
        """Waits for the guest to power off, and returns all of its console."""
        if self.process.wait() != 0:
            status = self.process.returncode
            raise RuntimeError(f"qemu failed or timed out ({status}):\n{self.output()[-4000:]}")
        return self.output()

    def close(self):
        self.process.terminate()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Guest(Machine):
    """A booted guest that sees the host's files at the host's paths, and runs commands.

    What it writes stays in its own memory. It may not notice the host changing a file.
    """

    def __init__(
        self,
        directory,
        *,
        timeout,
        modules=(),
        memory="2G",
        cpus=1,
        kernel=guest_kernel.KERNEL_PACKAGE,
    ):
        directory = self._directory = Path(directory)
        self._kernel = kernel
        initramfs = guest_kernel.kernel(kernel).write_initramfs(
            directory / "initramfs", [*HOST_ROOT_MODULES, *modules], HOST_ROOT_SCRIPT
        )
        share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
        super().__init__(
            initramfs,
            directory / "console",
            timeout=timeout,
            memory=memory,
            cpus=cpus,
            qemu=["-virtfs", share],
            kernel=kernel,
        )
        try:
            self.wait_for("the shell is listening")
            self._set_clock()
        except BaseException:
            self.close()
            raise

    def _set_clock(self):
        """The emulated clock chip gives whole seconds only."""
        lags = []
        self.run(
            "for _ in 1 2 3; do date +%s.%N; done",
            echo=lambda line: lags.append(time.time() - float(line)),
        )
        self.run(["date", "--set", f"{min(lags):+.3f} seconds"])

    def load_modules(self, names):
        """For those that few tests need. Any that are loaded already are left alone."""
        directory = tempfile.mkdtemp(dir=self._directory)
        guest_kernel.kernel(self._kernel).write_modules(directory, names)
        script = f"""
            for file in {directory}/*.ko; do
                name=${{file##*-}}
                [ -e /sys/module/${{name%.ko}}/initstate ] || insmod $file
            done
            """
        self.run(["/run/busybox", "sh", "-ec", script])

    def _connect(self, timeout):
        deadline = time.monotonic() + timeout
        while True:
            try:
                return socket.create_connection((GUEST_ADDRESS, SHELL_PORT), timeout)
            except ConnectionRefusedError:  # the listener starts in the background
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def run(self, command, *, timeout=120, check=True, echo=None):
        """Runs shell text or an argument list as root. `stdout` holds both output streams.

        `timeout` is the longest silence. `echo` is called with each line as it arrives.
        """
        words = ["/bin/sh", "-ec", command] if isinstance(command, str) else map(str, command)
        marker = "the command's status: "
        script = (
            "export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LC_ALL=C.UTF-8\n"
            f'/usr/bin/env {shlex.join(words)} </dev/null 2>&1; echo "{marker}$?"; exit\n'
        )
        output = []
        with self._connect(timeout) as connection:
            connection.sendall(script.encode())
            for line in connection.makefile(errors="replace"):
                text, ended, status = line.partition(marker)
                output.append(text)
                if echo and text:
                    echo(text)
                if ended:
                    break
            else:
                raise RuntimeError(f"the guest went away:\n{self.output()[-4000:]}")
        done = subprocess.CompletedProcess(command, int(status), "".join(output))
        if check and done.returncode != 0:
            raise RuntimeError(f"in the guest, {command} gave {done.returncode}:\n{done.stdout}")
        return done
