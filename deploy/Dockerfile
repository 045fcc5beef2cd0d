# The agent's image. From the repository's root:
#
#   make archive && docker build -f deploy/Dockerfile -t sluice:0.1.0 .
#
# The library that pods get is the archive's, which loads in images older than this one.

FROM debian:bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    cmake g++ libcli11-dev libfmt-dev libgrpc++-dev libprotobuf-dev libspdlog-dev ninja-build \
    nlohmann-json3-dev pkgconf protobuf-compiler protobuf-compiler-grpc python3
COPY . /source
RUN cmake -S /source -B /build -G Ninja -DSLUICE_COMPILER=OFF -DSLUICE_CUDA=OFF \
    && cmake --build /build --target sluice-kubernetes \
    && tar -C /opt -xzf "/source/dist/sluice-linux-$(uname -m).tar.gz" \
    && install -D -s -t /opt/sluice/libexec /build/libexec/sluice-kubernetes

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends libgrpc++1.51 \
    && rm -rf /var/lib/apt/lists
COPY --from=build /opt/sluice /opt/sluice
ENV PATH=/opt/sluice/bin:$PATH
ENTRYPOINT ["sluice"]
