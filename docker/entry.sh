#!/bin/sh
# The first process in a test container. Any image with sh, cp, sleep and timeout will do.
# Its arguments are carried out in order, in this one shell, so an export lasts:
#
#   --do COMMAND                      a set-up command
#   --copy SOURCE WORKSPACE           copy the read-only checkout, dot-files too
#   --cd FOLDER
#   --run LIMIT GRACE COMMAND...      the tests: stacks after LIMIT seconds, then TERM, and KILL
#                                     GRACE seconds later
#   --shell                           wait for a person's shell to come and go
set -e
ci_out=/tmp/ci-out
mkdir -p "$ci_out"

ci_do() {
    eval "$1"
}

ci_copy() {
    mkdir -p "$2"
    for ci_entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        [ -e "$ci_entry" ] || [ -L "$ci_entry" ] || continue
        # That folder holds the logs of this very run.
        [ "${ci_entry##*/}" = .ci-toolkit ] || cp -RP "$ci_entry" "$2/"
    done
}

ci_run() {
    ci_limit=$1 ci_grace=$2
    shift 2
    set +e
    timeout -k "$ci_grace" $((ci_limit + 1)) "$@" &
    ci_tests=$!
    # The probe answers URG with its stacks. Other processes of the container ignore it.
    (sleep "$ci_limit" && : >"$ci_out/timed-out" && kill -s URG -- -1) >/dev/null 2>&1 &
    ci_clock=$!
    trap 'kill -TERM "$ci_tests"; wait "$ci_tests"; exit 143' TERM INT
    wait "$ci_tests"
    ci_status=$?
    kill "$ci_clock" 2>/dev/null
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
    --cd) cd "$2"; shift 2 ;;
    --run) shift; : >"$ci_out/ready"; ci_run "$@" ;;
    --shell) : >"$ci_out/ready"; ci_shell ;;
    *) echo "entry.sh: unknown argument '$1'" >&2; exit 2 ;;
    esac
done
