# From the top of the repository: docker build -f scripts/deploy/Dockerfile -t corelay .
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
EXPOSE 4222 8222
ENTRYPOINT ["corelay"]
