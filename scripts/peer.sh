# Sourced by the measuring scripts. Builds corelay and installs nats-server, and sets `corelay`, `peer` and `target`.
# shellcheck shell=bash

readonly PEER_VERSION=v2.15.1
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")

peer=${NATS_SERVER:-$target/peer/$PEER_VERSION/nats-server}
if [[ -z ${NATS_SERVER:-} && ! -x $peer ]]; then
    if ! command -v go >/dev/null; then
        echo "$0: installing nats-server needs Go; install Go, or set NATS_SERVER to a binary" >&2
        exit 1
    fi
    GOBIN=$(dirname "$peer") go install "github.com/nats-io/nats-server/v2@$PEER_VERSION"
fi

cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$target"
corelay=$target/release/corelay
