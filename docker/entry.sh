#!/bin/sh
# The first process in a test container. Any image with sh, cp, sleep and timeout will do.
# Its arguments are carried out in order, in this one shell, so an export lasts:
#
#   --do COMMAND                      a set-up command
#   --copy SOURCE WORKSPACE           copy the read-only checkout: what the toolkit's list names,
#                                     or else all of it
#   --cache FOLDER                    note the folder if this user cannot write there
#   --cd FOLDER
#   --keep PATTERN                    afterwards, save the new files that match this `find -path`
#   --run LIMIT GRACE COMMAND...      the tests: stacks after LIMIT seconds, then TERM, and KILL
#                                     GRACE seconds later
#   --shell                           wait for a person's shell to come and go
set -e
ci_out=/tmp/ci-out ci_patterns=
mkdir -p "$ci_out"

ci_do() {
    eval "$1"
}

ci_copy() {
    mkdir -p "$2"
    if [ -f "$ci_out/copy" ]; then
        ci_workspace=$2
        cd "$1"
        . "$ci_out/copy"
        return
    fi
    for ci_entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        [ -e "$ci_entry" ] || [ -L "$ci_entry" ] || continue
        # That folder holds the logs of this very run.
        [ "${ci_entry##*/}" = .ci-toolkit ] || cp -RP "$ci_entry" "$2/"
    done
}

# The list is made of these four.
ci_folder() {
    ci_into=$ci_workspace/$1
    mkdir -p "$ci_into"
}

ci_take() {
    cp -RP "$@" "$ci_into/"
}

ci_try() {
    ci_take "$@" || echo "ci-toolkit: going on without that, as git ignores it"
}

# A worktree's .git points to the host, so it gets a copy of the repository with its own HEAD.
ci_repository() {
    cp -RP "$1" "$ci_workspace/.git"
    for ci_file in HEAD index; do
        [ ! -f "$1/$2/$ci_file" ] || cp "$1/$2/$ci_file" "$ci_workspace/.git/"
    done
    printf '[core]\n\tbare = false\n\tworktree = ..\n' >>"$ci_workspace/.git/config"
}

ci_save() {
    printf '%s' "$ci_patterns" | while IFS= read -r ci_pattern; do
        find . -type f -newer "$ci_out/ready" \( -path "$ci_pattern" -o -path "$ci_pattern/*" \) \
            -exec sh -c 'for f; do mkdir -p "$0/${f%/*}" && cp "$f" "$0/$f"; done' "$ci_out/found" {} +
    done
    # So that the caller can read and remove them, whoever we are.
    chmod -R a+rwX "$ci_out/found" "$ci_out/artifacts" 2>/dev/null
}

ci_run() {
    ci_limit=$1 ci_grace=$2
    shift 2
    set +e
    timeout -k "$ci_grace" $((ci_limit + 1)) "$@" &
    ci_tests=$!
    # The probe answers URG with its stacks, and CONT by preparing to unwind on TERM. Other
    # processes of the container ignore both.
    (sleep "$ci_limit" && : >"$ci_out/timed-out" && kill -s URG -- -1 && kill -s CONT -- -1) \
        >/dev/null 2>&1 &
    ci_clock=$!
    trap 'kill -s CONT -- -1; sleep 0.2; kill -TERM "$ci_tests"; wait "$ci_tests"; exit 143' TERM INT
    wait "$ci_tests"
    ci_status=$?
    kill "$ci_clock" 2>/dev/null
    ci_save
    exit "$ci_status"
}

ci_shell() {
    export -p >"$ci_out/environment"
    pwd >"$ci_out/shell"
    while [ -e "$ci_out/shell" ]; do sleep 1; done
    exit 0
}

while :; do
    case $1 in
    --do) ci_do "$2"; shift 2 ;;
    --copy) ci_copy "$2" "$3"; shift 3 ;;
    --keep) ci_patterns="$ci_patterns$2
"; shift 2 ;;
    --cache) [ -w "$2" ] || printf '%s\n' "$2" >>"$ci_out/unwritable"; shift 2 ;;
    --cd) cd "$2"; shift 2 ;;
    --run) shift; : >"$ci_out/ready"; ci_run "$@" ;;
    --shell) : >"$ci_out/ready"; ci_shell ;;
    *) echo "entry.sh: unknown argument '$1'" >&2; exit 2 ;;
    esac
done
