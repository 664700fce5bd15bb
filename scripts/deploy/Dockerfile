# From the top of the repository: docker build -f scripts/deploy/Dockerfile -t corelay .
# This image has the C compiler, make and git that the build needs; the slim one does not.
FROM rust:1-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock README.md ./
COPY benches benches
COPY perf/scenarios perf/scenarios
COPY src src
RUN cargo build --release --locked --bin corelay && strip --strip-debug target/release/corelay

FROM debian:bookworm-slim
RUN useradd --system --uid 10001 --user-group --no-create-home corelay && install -d -o corelay -g corelay /data
COPY --from=build /source/target/release/corelay /usr/local/bin/corelay
USER 10001:10001
WORKDIR /data
VOLUME /data
# The store is in the volume unless store_dir says otherwise.
ENV STATE_DIRECTORY=/data
# A published port cannot reach the container's loopback. Unlike -a, this leaves a config file's host alone.
ENV CORELAY_DEFAULT_HOST=0.0.0.0
EXPOSE 4222 8222
ENTRYPOINT ["corelay"]
