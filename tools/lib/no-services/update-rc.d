#!/bin/sh
# Registers an init script as disabled.
[ "${2-}" = defaults ] && set -- "$1" defaults-disabled
exec /usr/sbin/update-rc.d "$@"
