ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
# It needs glibc and libgcc, and nothing else.
ARG RUN_IMAGE=gcr.io/distroless/cc-debian12

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
# OpenYurt's chart runs the command `yurthub`.
RUN cargo build --release --locked \
 && install -D -t /out target/release/poolhub \
 && ln -s poolhub /out/yurthub

# `--target manager` builds this one, which charts/poolhub-manager runs.
FROM ${RUN_IMAGE} AS manager
COPY --from=build /src/target/release/poolhub-manager /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/poolhub-manager"]

# configs/static-pod.yaml runs it.
FROM ${RUN_IMAGE}
COPY --from=build /out/ /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/poolhub"]
