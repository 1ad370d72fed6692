#!/bin/sh
# Schemathesis against a server of its own, on loopback, over the demo's simulated store.
# Usage: fuzz/api.sh [OPTIONS OF `st run`...], with gputally and st on PATH.
# AS=user78 asks as that user and not as an administrator. STORE names a demo store to reuse.
set -eu
folder=$(mktemp -d)
trap 'kill ${server:-} 2>/dev/null; rm -rf "$folder"' EXIT
trap 'exit 1' INT TERM
store=${STORE:-$folder/demo.db} secret=only-for-this-simulated-store
# It sees no scheduler, config or store of this machine's.
alone="env -i HOME=$folder PATH=/nonexistent $(command -v gputally)"

[ -e "$store" ] || $alone demo --no-serve --store "$store" >/dev/null
{
    cat "$store.d/config.yaml"
    echo "serve: {admins: [root], proxy-user-header: X-User, proxy-secret: $secret}"
} >"$folder/config.yaml"
$alone serve --config "$folder/config.yaml" --port 0 >"$folder/log" 2>&1 &
server=$!
until url=$(grep -o 'http://127.0.0.1:[0-9]*' "$folder/log"); do
    kill -0 "$server" || { cat "$folder/log"; exit 1; }
    sleep 1
done

# Most text that the description allows is rightly refused, a flag may be given as 1 or yes, and
# the proxy's headers stand in for the token.
skipped=positive_data_acceptance,negative_data_rejection,ignored_auth,missing_required_header
config=$(realpath "$(dirname "$0")/api.toml")
status=0
cd "$folder"
st --config-file "$config" run "$url/openapi.json" --exclude-path /api/v1/doctor \
    -H "X-User: ${AS:-root}" -H "X-Gputally-Proxy-Secret: $secret" \
    --exclude-checks "$skipped" \
    --phases coverage,fuzzing --continue-on-failure --request-timeout 60 "$@" || status=$?
cat "$folder/log"
exit "$status"
