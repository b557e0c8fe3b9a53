# shellcheck shell=bash
# What the scripts in tools/ share: installing packages, building, and counting results.
# Sourcing it leaves the working directory alone.

CHECKOUT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PYTHON=/usr/bin/python3
PATH=$PATH:/usr/sbin:/sbin

BUILD_PACKAGES=(gcc libc6-dev meson ninja-build pkgconf fuse3 libfuse3-dev libnfs-dev libsodium-dev
    libjson-c-dev libmount-dev libnfsidmap-dev libkrb5-dev libgnutls28-dev)
LAB_PACKAGES=("${BUILD_PACKAGES[@]}" python3 nfs-ganesha nfs-ganesha-vfs nfs-common rpcbind netbase
    e2fsprogs krb5-kdc krb5-admin-server krb5-user python3-cryptography)
# shellcheck disable=SC2034 # for the scripts that source this one
TEST_PACKAGES=("${LAB_PACKAGES[@]}" libcmocka-dev python3-pytest python3-pytest-xdist libnfs-utils
    acl attr bindfs git iproute2 nfs4-acl-tools procps rsync sqlite3 strace heimdal-kcm)

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "this needs root, and sudo is not installed; run it as root"
    fi
}

# Runs a command as root, in private network, mount and PID namespaces.
in_namespaces() {
    as_root "$PYTHON" "$CHECKOUT/tests/lab/namespaces.py" "$@"
}

# Installs the packages that are missing. None of their services is started or enabled.
install_packages() {
    local package missing=()
    if ! command -v apt-get >/dev/null; then
        echo "${0##*/}: no apt-get here; assuming that the equivalents are installed of: $*" >&2
        return
    fi
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) =~ (^|$'\n')installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0

    echo "Installing ${missing[*]}"
    local apt=(flock "$CHECKOUT/tools/lib" env DEBIAN_FRONTEND=noninteractive apt-get -qq
        -o DPkg::Lock::Timeout=600 -o Dpkg::Use-Pty=0
        -o "DPkg::Path=$CHECKOUT/tools/lib/no-services:/usr/sbin:/usr/bin:/sbin:/bin")
    as_root "${apt[@]}" update || echo "${0##*/}: going on with the old package lists" >&2
    quietly as_root "${apt[@]}" install -y --no-install-recommends "${missing[@]}" ||
        die "could not install ${missing[*]}"
}

# Two programs that people clean up with. Debian's package would displace one that is there.
install_cleaners() {
    command -v node >/dev/null || install_packages nodejs
    command -v systemd-tmpfiles >/dev/null || install_packages systemd-standalone-tmpfiles
}

# Shows a command's output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) && return
    echo "$output" >&2
    return 1
}

# [TARGETS=...] build DIRECTORY [MESON_OPTION...]
build() {
    local directory=$1 again=() targets
    shift
    read -ra targets <<<"${TARGETS-}"
    echo "Building in $directory"
    # Set up afresh each time, since a library may have been installed meanwhile.
    [[ -f $directory/build.ninja ]] && again=(--reconfigure)
    mkdir -p "$directory"
    # Stages of CI share a build, and meson gives up if another is at work there.
    quietly flock "$directory" meson setup "${again[@]}" "$@" "$directory" "$CHECKOUT" &&
        quietly flock "$directory" ninja -C "$directory" -k 0 "${targets[@]}"
}

# Prints "PASSED FAILED SKIPPED" for a command, given its exit status and the file of its output,
# from the last summary there: meson's, pytest's or ours. Without one it counts as one check.
# A command that failed always has a failure counted.
count_results() {
    awk -v status="$1" '
        /^Ok: +[0-9]+ *$/ { seen = 1; passed = $2; failed = skipped = 0 }
        /^(Fail|Timeout|Unexpected Pass): +[0-9]+ *$/ { failed += $NF }
        /^Skipped: +[0-9]+ *$/ { skipped = $2 }
        /^(=+ )?[0-9]+ (passed|failed|skipped|errors?)(,| in |$)/ {
            seen = 1; passed = failed = skipped = 0
            for (i = 2; i <= NF; i++) {
                if ($i ~ /^passed/) passed += $(i - 1)
                if ($i ~ /^(failed|error)/) failed += $(i - 1)
                if ($i ~ /^(skipped|xfailed)/) skipped += $(i - 1)
            }
        }
        END {
            if (status != 0 && !failed) failed = 1
            if (status == 0 && !seen) passed = 1
            print passed + 0, failed + 0, skipped + 0
        }' "$2"
}

# Adds up lines of count_results, prints the total, and fails if anything did.
summarize() {
    awk '{ passed += $1; failed += $2; skipped += $3 }
        END {
            printf "%d passed, %d failed%s\n", passed, failed, skipped ? ", " skipped " skipped" : ""
            exit failed > 0
        }'
}

RESULTS=

# Runs a command, and keeps its results for finish.
counted() {
    local log status=0
    log=$(mktemp)
    "$@" 2>&1 | tee "$log" || status=$?
    RESULTS+=$(count_results "$status" "$log")$'\n'
    rm -f "$log"
}

finish() {
    summarize <<<"$RESULTS"
}
