#!/usr/bin/env bash
# trainers/launch.sh RECIPE MODEL DATA [MORE OPTIONS], where RECIPE names a file in recipes/, such as dlite-gpu.
set -euo pipefail
[ $# -ge 3 ] || { sed -n '2s/^# /usage: /p' "$0" >&2; exit 2; }
exec accelerate launch -m hf_specprefill train "${1%%-*}" "$2" --data "$3" \
  --recipe "$(dirname "$0")/recipes/$1.json" "${@:4}"
