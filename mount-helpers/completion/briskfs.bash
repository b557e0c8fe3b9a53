# shellcheck shell=bash
# Completion for briskfs: its flags, the usual mount options after -o, and otherwise directories.

_briskfs() {
    local options='ro vers=3 vers=4 port= mountport= hard soft timeo= retrans= retry= bg nconnect=
        rsize= wsize= actimeo= noac nocto lookupcache=all lookupcache=positive lookupcache=none
        nolock noresvport allow_other delete=pipelined delete=sync delete=eager create=sync
        create=eager cache_size= max_inflight= shutdown_timeout= xattr nopassthrough prefetch=on
        prefetch=off permissions=auto permissions=kernel permissions=server single_connection acl
        noacl sec=sys sec=krb5 sec=krb5i sec=krb5p xprtsec=tls xprtsec=mtls'
    local before=${COMP_LINE:0:COMP_POINT}
    local current=${before##* }
    COMPREPLY=()
    if [[ ${before% *} == *' -o' ]]; then
        mapfile -t COMPREPLY < <(compgen -P "${current%"${current##*,}"}" -W "$options" -- "${current##*,}")
        # Readline replaces only what follows the last equals sign.
        [[ $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#"${current%"${current##*=}"}"}")
        compopt -o nospace 2>/dev/null || true
    elif [[ $current == -* ]]; then
        mapfile -t COMPREPLY < <(compgen -W '-o --foreground --debug --help --version' -- "$current")
    fi
}

complete -o dirnames -F _briskfs briskfs
