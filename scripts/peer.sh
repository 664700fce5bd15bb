# Sourced by the measuring scripts. Builds corelay and installs nats-server, and sets `corelay`, `peer` and `target`.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")

source "$root/scripts/tools.sh"
find_peer
peer=$NATS_SERVER

cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$target"
corelay=$target/release/corelay
