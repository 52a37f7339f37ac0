#!/bin/sh
# One scheduled refresh: publish what changed, then drop old snapshots.
#   refresh.sh OUTPUT key=value ...
# TOKENMILL names the command if it is not on PATH. The exit code is tokenmill's.
set -u
output=${1:?usage: refresh.sh OUTPUT key=value ...}
shift
tokenmill=${TOKENMILL:-tokenmill}

"$tokenmill" run "output.dir=$output" "$@"
status=$?
# 75: the previous run is still going. That is no failure, and the next one catches up.
[ "$status" -eq 75 ] && exit 0
[ "$status" -eq 0 ] || exit "$status"
exec "$tokenmill" gc "output.dir=$output" "gc.keep=${KEEP:-3}"
