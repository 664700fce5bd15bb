# Sourced by the measuring scripts. Builds corelay and installs nats-server, and sets `corelay`, `peer` and `target`.
# SERVER_BIN and NATS_SERVER name binaries to use instead.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")

source "$root/scripts/tools.sh"
find_peer
peer=$NATS_SERVER

[[ -n ${SERVER_BIN:-} ]] || cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$target"
corelay=${SERVER_BIN:-$target/release/corelay}
