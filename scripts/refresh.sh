#!/bin/sh
# Refresh an output from a scheduler: tokenize what has changed, and then delete old snapshots.
# tokenmill.cron shows how to call this from cron, and tokenmill.service and tokenmill.timer from systemd.
#
#   refresh.sh OUTPUT key=value ...
#
# The keys are passed to `tokenmill run`, and the exit code is tokenmill's. Two environment variables are read:
#   TOKENMILL  the path of the command, if it is not on PATH
#   KEEP       the number of snapshots to keep (default: 3)
set -u
output=${1:?usage: refresh.sh OUTPUT key=value ...}
shift
tokenmill=${TOKENMILL:-tokenmill}

"$tokenmill" run "output.dir=$output" "$@"
status=$?
# Exit code 75 means that the previous run is still going. That is no failure, since the next refresh catches up.
[ "$status" -eq 75 ] && exit 0
[ "$status" -eq 0 ] || exit "$status"
exec "$tokenmill" gc "output.dir=$output" "gc.keep=${KEEP:-3}"
