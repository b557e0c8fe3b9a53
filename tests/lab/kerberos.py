"""A private Kerberos realm: its KDC, its principals and their tickets. See Lab.realm."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

from . import namespaces, ticket_caches
from .kdc_front import KdcFront
from .processes import ALICE, BOB, User, run, wait_until

NAME, DOMAIN = "LAB.TEST", "lab.test"
SERVER_NAME = f"server.{DOMAIN}"
FAR_REALM = "FAR.TEST"  # nothing listens where its KDC should
ROOT = User(0, 0)
USERS = {ALICE.uid: "alice", BOB.uid: "bob"}
STRANGER = "stranger"  # a principal for whom the servers have no account
FRONT, KDC = ("127.0.0.88", 88), ("127.0.0.89", 88)
LIFETIME = 8  # of a ticket that is to end during a test; at least six seconds can be used

# A server honours a context for this many seconds after its ticket has expired. It also refuses
# a request for a context that took longer than this to arrive.
SERVER_CLOCK_SKEW = 3

COMMON_SETTINGS = f"""
[libdefaults]
default_realm = {NAME}
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
rdns = false
qualify_shortname = ""
"""

# The front speaks only TCP. A reply that it held must not pass for a difference of clocks.
CLIENT_SETTINGS = f"""{COMMON_SETTINGS}
udp_preference_limit = 1
kdc_timesync = 0
default_ccache_name = {{default_cache}}
default_client_keytab_name = FILE:/run/user/%{{{{uid}}}}/client.keytab
[realms]
{FAR_REALM} = {{{{
    kdc = 127.0.0.90
}}}}
{NAME} = {{{{
    kdc = {FRONT[0]}
}}}}
"""

# Each server has a /run of its own.
SERVER_SETTINGS = f"""{COMMON_SETTINGS}
clockskew = {SERVER_CLOCK_SKEW}
default_rcache_name = file2:/run/replays
"""

KDC_SETTINGS = f"""
[kdcdefaults]
kdc_listen = ""
kdc_tcp_listen = {KDC[0]}:{KDC[1]}
kdc_tcp_listen_backlog = 128
[realms]
{NAME} = {{{{
    database_name = {{directory}}/database
    key_stash_file = {{directory}}/stash
}}}}
[logging]
default = FILE:{{directory}}/log
"""

ID_MAPPING = f"""
[General]
Domain = {DOMAIN}
Local-Realms = {NAME}
[Translation]
Method = nsswitch
GSS-Methods = static,nsswitch
[Static]
"""


def environment(directory):
    """Keeps Kerberos programs off the host's files, whether or not the realm has been started."""
    return {"KRB5_CONFIG": f"{directory}/krb5.conf", "KRB5_KTNAME": f"FILE:{directory}/keytab"}


def _is_listening(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


class Realm:
    """Servers map alice and bob to ALICE and BOB, and each of `machine_principals` to root.

    `keytab` is the client machine's, and holds host/HOSTNAME. The lab's daemons see `tmp` as
    their /tmp. What a test changes, there or through any method, lasts until clean_up().
    """

    def __init__(self, directory):
        self.directory = directory
        self.keytab = directory / "keytab"
        self.tmp = directory / "tmp"
        self.server_keytab = directory / "server.keytab"
        self.id_mapping = directory / "idmapd.conf"
        self.server_environment = {
            "KRB5_CONFIG": str(directory / "server.conf"),
            "KRB5_KTNAME": f"FILE:{self.server_keytab}",
        }
        self.hostname = socket.gethostname().lower()
        self.machine_principals = [f"{kind}/{self.hostname}" for kind in ("host", "root", "nfs")]
        self.machine_principals.append(f"{self.hostname.partition('.')[0].upper()}$")
        self.is_in_use = False
        self._undo, self._cache = contextlib.ExitStack(), contextlib.ExitStack()
        self._cache_kind = None
        self._kdc_environment = {
            **os.environ,
            "KRB5_CONFIG": str(directory / "kdc.conf"),
            "KRB5_KDC_PROFILE": str(directory / "kdc.conf"),
        }

        directory.mkdir()
        (directory / "server.conf").write_text(SERVER_SETTINGS)
        (directory / "kdc.conf").write_text(
            COMMON_SETTINGS + KDC_SETTINGS.format(directory=directory)
        )
        self.id_mapping.write_text(
            ID_MAPPING + "".join(f"{each}@{NAME} = root\n" for each in self.machine_principals)
        )
        self._create_principals()
        self._start_kdc()
        self._front = KdcFront(FRONT, KDC)

    def _administer(self, *commands):
        run("kadmin.local", input="\n".join(commands), env=self._kdc_environment)

    def _create_principals(self):
        run("kdb5_util", "create", "-s", "-P", "lab", env=self._kdc_environment)
        people, service = [*USERS.values(), STRANGER], f"nfs/{SERVER_NAME}"
        self._administer(
            *(f"addprinc -randkey {each}" for each in [*people, service, *self.machine_principals]),
            f"ktadd -norandkey -k {self.directory}/people.keytab {' '.join(people)}",
            f"ktadd -norandkey -k {self.directory}/host.keytab {self.machine_principals[0]}",
            f"ktadd -norandkey -k {self.server_keytab} {service}",
        )
        (self.directory / "people.keytab").chmod(0o644)

    def _start_kdc(self):
        self._kdc = subprocess.Popen(
            ["krb5kdc", "-n"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=self._kdc_environment,
            start_new_session=True,
        )

        def serving():
            assert self._kdc.poll() is None, f"the KDC did not start:\n{self.log()}"
            return _is_listening(KDC)

        wait_until(serving, "the KDC")

    def begin_use(self):
        """Puts the keytab, the settings and the host names in place, with no tickets."""
        self.is_in_use = True
        (self.directory / "log").write_bytes(b"")
        shutil.copy(self.directory / "host.keytab", self.keytab)
        self._undo.callback(self.keytab.unlink, missing_ok=True)
        self._undo.callback((self.directory / "krb5.conf").unlink, missing_ok=True)
        self._undo.callback(self._front.release_all)
        self._undo.enter_context(ticket_caches.runtime_directories([ROOT, ALICE, BOB]))
        self._undo.enter_context(ticket_caches.directory_for_all(self.tmp))
        self._undo.callback(self._cache.close)
        self.use_cache("FILE")
        (self.directory / "hosts").write_text(f"127.0.1.1 {self.hostname}\n127.0.0.1 localhost\n")
        namespaces.mount(self.directory / "hosts", "/etc/hosts", flags=namespaces.MS_BIND)
        self._undo.callback(namespaces.unmount, "/etc/hosts", namespaces.MNT_DETACH)

    def clean_up(self):
        self.is_in_use = False
        self._undo.close()

    def close(self):
        self._front.close()
        self._kdc.kill()
        self._kdc.wait()

    def log(self):
        """The KDC's, since this use began. It has a line for each AS_REQ and TGS_REQ."""
        path = self.directory / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def name_address(self, address, name=SERVER_NAME):
        """Adds a line to /etc/hosts. The lab does so for each link. An address's first one wins."""
        with open(self.directory / "hosts", "a") as hosts:
            print(address, name, file=hosts)

    def set_machine_principals(self, *principals):
        """The keytab then holds only these of `machine_principals`. With none, there is none."""
        self.keytab.unlink(missing_ok=True)
        self._administer(*(f"ktadd -norandkey -k {self.keytab} {each}" for each in principals))

    def give_client_keytab(self, user, principal=None):
        """Puts a key, by default their own, where the library looks for that user's."""
        path = f"/run/user/{user.uid}/client.keytab"
        self._administer(f"ktadd -norandkey -k {path} {principal or USERS[user.uid]}")
        os.chown(path, user.uid, user.gid)

    def use_cache(self, kind):
        """Makes one of ticket_caches.KINDS the default. Call it before kinit() and mounting."""
        self._cache.close()
        name = self._cache.enter_context(ticket_caches.KINDS[kind]([ALICE, BOB]))
        (self.directory / "krb5.conf").write_text(CLIENT_SETTINGS.format(default_cache=name))
        self._cache_kind = kind

    def _run_on_cache(self, user, cache, *command):
        is_shared = self._cache_kind == "KEYRING" and not cache
        assert not is_shared or user.uid in USERS, "that keyring is not the lab's"
        run(*command, *(["-c", cache] if cache else []), user=user)

    def kinit(self, user, lifetime=None, cache=None, principal=None):
        """Gives the user a ticket, by default their own for a day in their default cache.

        It lasts between `lifetime` - 1 and `lifetime` seconds. Returns when it ends at the latest.
        """
        lifetime = lifetime or 24 * 3600
        command = ["kinit", "-k", "-t", self.directory / "people.keytab", "-l", f"{lifetime}s"]
        self._run_on_cache(user, cache, *command, principal or USERS[user.uid])
        return int(time.time()) + lifetime

    def kdestroy(self, user, cache=None):
        self._run_on_cache(user, cache, "kdestroy", *([] if cache else ["-A"]))

    @staticmethod
    def wait_until_expired(end, for_servers=True):
        """Takes what kinit() returned. Servers go on for a while longer than the library."""
        end += 1 + (SERVER_CLOCK_SKEW if for_servers else 0)
        wait_until(lambda: time.time() > end, "the ticket to expire", end - time.time() + 1)

    def hold_requests(self, user=None):
        """The KDC is silent to this user's processes, or to all, until the Hold is released."""
        return self._front.hold(user and user.uid)
