# Completes commands and flags from the program's own help, and anything else as a file.
# shellcheck shell=bash

_pagoda() {
    local typed=${COMP_WORDS[COMP_CWORD]} words=
    if [[ $typed == -* ]]; then
        local length=1
        [[ ${COMP_WORDS[1]} != key ]] || length=2
        words="--help $("$1" "${COMP_WORDS[@]:1:length}" --help | grep -oP '^  \K--[a-z-]+')"
    elif ((COMP_CWORD == 1)); then
        words=$("$1" --help | grep -oP '^  \K[a-z]+' | uniq)
    elif ((COMP_CWORD == 2)) && [[ $3 == key ]]; then
        words=$("$1" --help | grep -oP '^  key \K[a-z]+')
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$typed")
}

complete -o default -F _pagoda pagoda
