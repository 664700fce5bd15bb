# Finds the NATS project's own programs, and installs them under `target` unless a variable names one.
# shellcheck shell=bash

# go_program VARIABLE FOLDER PACKAGE PROGRAM VERSION
go_program() {
  local path=$target/$2/$5/$4
  if [[ -z ${!1:-} && ! -x $path ]]; then
    command -v go >/dev/null || { echo "$0: installing $4 needs Go; install Go, or set $1 to a binary" >&2; exit 1; }
    echo "Installing $path" >&2
    GOBIN=$(dirname "$path") go install "$3@$5"
  fi
  export "$1=${!1:-$path}"
}

find_peer() {
  go_program NATS_SERVER peer github.com/nats-io/nats-server/v2 nats-server v2.15.3
}

find_cli() {
  go_program NATS_CLI natscli github.com/nats-io/natscli/nats nats v0.5.1
}
