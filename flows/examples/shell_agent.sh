#!/bin/sh
# One call with curl. Usage: shell_agent.sh QUESTION
# It prints nothing, so the reply is its answer.
set -eu

# The question as the inside of a JSON string.
question=$(printf '%s' "$1" | tr '\t\r' '  ' | sed 's/[\\"]/\\&/g' | awk 'NR > 1 { printf "\\n" } { printf "%s", $0 }')

printf '{"messages": [{"role": "user", "content": "%s"}]}' "$question" |
    curl --silent --show-error --fail --output /dev/null --data-binary @- \
        --header "Authorization: Bearer ${OPENAI_API_KEY:-none}" --header 'Content-Type: application/json' \
        "$OPENAI_BASE_URL/chat/completions"
