# Sourced by the test scripts. Moves to the repository's root.
# shellcheck shell=bash

if [[ -n ${SERVER_BIN:-} ]]; then
  SERVER_BIN=$(command -v "$SERVER_BIN") || { echo "SERVER_BIN names no program" >&2; exit 1; }
  SERVER_BIN=$(realpath "$SERVER_BIN")
fi
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
venv=$target/venv
source scripts/tools.sh

step() {
  printf '\n== %s\n' "$*"
}

# Ends a script that has a `usage` function, for a mistake in its arguments.
refuse() {
  echo "$1" >&2
  usage >&2
  exit 2
}

# Sets `seconds` to the value of --duration.
read_duration() {
  local -A unit=([s]=1 [m]=60 [h]=3600)
  [[ $1 =~ ^0*([1-9][0-9]{0,8})([smh])$ ]] || refuse "--duration takes a time such as 90s, 10m or 8h"
  seconds=$((BASH_REMATCH[1] * ${unit[${BASH_REMATCH[2]}]}))
}

# Sets `broker` to SERVER_BIN, or else to a fresh debug build.
find_broker() {
  broker=${SERVER_BIN:-$target/debug/corelay}
  # Naming a test gives the dependencies the features that `cargo test` does, so that neither rebuilds after the other.
  [[ -n ${SERVER_BIN:-} ]] || cargo build --locked --bin corelay --test cli
}

# Makes the Python environment, unless it is there with today's requirements.
make_venv() {
  local python=${PYTHON:-python3} wanted
  wanted=$(echo "$venv"; "$python" -V; cat tests/requirements.txt tests/{conformance,clients/python}/requirements.txt)
  if [[ -x $venv/bin/python && -f $venv/installed && $(<"$venv/installed") == "$wanted" ]]; then
    return
  fi
  "$python" -c 'import sys; sys.exit("The tests need Python 3.10 or later." if sys.version_info < (3, 10) else 0)'
  step "Installing the Python tools in $venv"
  "$python" -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet --requirement tests/requirements.txt
  echo "$wanted" >"$venv/installed"
}
