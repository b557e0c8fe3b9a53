# shellcheck shell=bash
# Completion for briskctl. With no path begun it offers the mount points, without touching them.

_briskctl() {
    local current=${COMP_WORDS[COMP_CWORD]} word command=
    COMPREPLY=()
    case ${COMP_WORDS[COMP_CWORD - 1]} in -t | --timeout | -i | --interval | -n | --count) return ;; esac
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        case $word in status | sync | refresh | top | metrics) command=$word ;; esac
    done
    if [[ $current == -* ]]; then
        mapfile -t COMPREPLY < <(compgen -W '--json --serving --interval --count --timeout --help
            --version' -- "$current")
    elif [[ -z $command ]]; then
        mapfile -t COMPREPLY < <(compgen -W 'status sync refresh top metrics' -- "$current")
    elif [[ -z $current ]]; then
        while IFS= read -r word; do
            printf -v word %q "$(printf %b "$word")"
            COMPREPLY+=("$word")
        done < <(findmnt --raw --noheadings --types fuse.briskfs --output TARGET)
    fi
}

complete -o default -F _briskctl briskctl
