ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG RUN_IMAGE=gcr.io/distroless/cc-debian12

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin poolhub

# Run it on the host's network, with the kubeconfig, --root-dir and --disk-cache-path mounted.
FROM ${RUN_IMAGE}
COPY --from=build /src/target/release/poolhub /usr/local/bin/poolhub
ENTRYPOINT ["/usr/local/bin/poolhub"]
