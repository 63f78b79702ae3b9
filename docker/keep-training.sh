#!/usr/bin/env bash
# The entry point under Compose. The one restart policy that outlives a reboot also restarts whatever
# has ended, so this tries a job three times and then waits, until the container is stopped.
[ "${1:-}" = train ] || exec slotstack "$@"

trap 'kill -TERM $!; wait $!; exit' TERM INT
for _ in 1 2 3; do
    slotstack "$@" &
    wait $!
    code=$?
    case $code in 0 | 2) break ;; esac # done, stopped, or a mistake that another try would repeat
done
echo "slotstack ended with $code. Stop this container, or restart it to try again."
sleep infinity &
wait $!
