#!/bin/bash
# Plays sums through a gateway and scores each session, for as long as a trainer is there. Usage: sums.sh GATEWAY_URL
set -eu
gateway=$1

# The agent. It knows only OPENAI_BASE_URL, and prints the last number in the model's reply.
add() {
    curl --silent --fail "$OPENAI_BASE_URL/chat/completions" --data '{"messages": [
            {"role": "system", "content": "Answer with the number."},
            {"role": "user", "content": "What is '"$1 + $2"'?"}]}' |
        sed -nE 's/.*"content":"(([^"\\]|\\.)*)".*/\1/p' | grep -oE '[0-9]+' | tail -n 1
}

play() {
    local session=$gateway/sessions/$1 answer reward=0
    answer=$(OPENAI_BASE_URL=$session/v1 add "$2" "$3")
    [ "$answer" = $(($2 + $3)) ] && reward=1
    curl --silent --fail --output /dev/null "$session/reward" --data "{\"reward\": $reward, \"task_id\": \"$2+$3\"}"
}

has_trainer() { curl --silent "$gateway/health/workers" | grep -q '"kind":"policy"'; }

until has_trainer; do sleep 1; done
count=0
while has_trainer; do
    for _ in {1..8}; do
        a=$((RANDOM % 20 + 1)) b=$((RANDOM % 20 + 1))
        for _ in {1..8}; do
            count=$((count + 1))
            play "sums-$$-$count" $a $b &
        done
    done
    wait
done
