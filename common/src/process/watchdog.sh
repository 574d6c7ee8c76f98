# Ends the programs of a process that has died. watchdog.rs sets VARIABLE, OWNER, FOLDERS and GRACE_S.
trap '' HUP INT QUIT TERM

while read -r group state; do
    if [ "$state" = gone ]; then
        unset "state_$group"
    else
        eval "state_$group=$state"
    fi
done

# The time is that at which `cut` starts, in hundredths of a second.
now() {
    cut -d ' ' -f 22 /proc/self/stat
}

# Prints ID:GROUP:START for each living process.
processes() {
    cat /proc/[0-9]*/stat | sed -n 's/ (.*) \([^ZX]\) / \1 /p' | cut -d ' ' -f 1,4,21 | tr ' ' :
}

# Prints the groups in which a process of ours is alive. An id that was ours may since have gone to
# another group, so it counts only with a member from before the death, or with one that is tagged.
our_groups() {
    for id in $(grep -lF "$VARIABLE=$OWNER" /proc/[0-9]*/environ | cut -d / -f 3); do
        eval "tagged_$id=yes"
    done
    for process in $(processes | grep -x '[0-9]*:[0-9]*:[0-9]*'); do
        start=${process##*:}
        group=${process#*:}
        group=${group%:*}
        eval "tagged=\$tagged_${process%%:*} state=\$state_$group"
        [ "$group" -gt 1 ] || continue
        if [ "$tagged" ] || { [ "$state" ] && [ "$start" -le "$died" ]; }; then
            echo "$group"
        fi
    done | sort -u
}

died=$(now)
for group in $(our_groups); do
    eval "state=\$state_$group"
    [ "$state" = asked ] || kill -s TERM -- "-$group"
done

kill_at=$(($(now) + GRACE_S * 100))
give_up_at=$((kill_at + 200))
while groups=$(our_groups) && [ "$groups" ] && [ "$(now)" -lt "$give_up_at" ]; do
    if [ "$(now)" -ge "$kill_at" ]; then
        for group in $groups; do
            kill -s KILL -- "-$group"
        done
    fi
    sleep 0.2
done

# A program may have locked a folder.
rm -rf -- "${FOLDERS:?}"* || { chmod -R u+rwx -- "$FOLDERS"*; rm -rf -- "$FOLDERS"*; }
