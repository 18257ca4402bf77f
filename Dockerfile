# NOT BUILT: no Docker engine has run this file. tests/install/check.sh tests the same steps.
# It makes an image for CPUs; docs/guide/install.md has the commands, and those for GPUs.
ARG BUILD_IMAGE=debian:12
ARG RUN_IMAGE=debian:12-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY launch/setup.sh launch/xgrammar.sh launch/xgrammar.patch launch/
RUN launch/setup.sh dpkg-dev file
COPY . .
RUN cmake -S . -B build -GNinja -DGRAMLINE_TESTS=OFF && cmake --build build --target package

FROM ${RUN_IMAGE}
ARG PACKAGES=
RUN --mount=from=build,source=/source/build,target=/packages \
    apt-get update && apt-get install --yes --no-install-recommends /packages/*.deb $PACKAGES && \
    rm -rf /var/lib/apt/lists/* && useradd --create-home gramline
USER gramline
EXPOSE 50051
ENTRYPOINT ["gramline"]
CMD ["--help"]
