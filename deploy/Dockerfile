# From the repository's root:
#   docker build --file deploy/Dockerfile --target cpu --tag tdserve:cpu .
# The targets are cpu, cuda and examples. Behind a proxy with its own authority, add
#   --secret id=ca,src=BUNDLE.pem

ARG MAMBA_IMAGE=mambaorg/micromamba:2.3.2
ARG BASE_IMAGE=debian:bookworm-slim

# environment.yml pins every version. Its first section is what the programs need to run, and its
# second what they need to be built.
FROM ${MAMBA_IMAGE} AS mamba
USER root
WORKDIR /src
COPY environment.yml ./
COPY --chmod=755 deploy/make-environment.sh /usr/local/bin/make-environment

FROM mamba AS build
RUN --mount=type=secret,id=ca make-environment /opt/build Tests
COPY CMakeLists.txt CMakePresets.json LICENSE ./
COPY cmake cmake
COPY core core
COPY proto proto
COPY server server
COPY client client
ENV PATH=/opt/build/bin:$PATH
RUN cmake --preset release -DCMAKE_PREFIX_PATH=/opt/build -DCMAKE_INSTALL_LIBDIR=lib \
      -DCMAKE_CXX_COMPILER=x86_64-conda-linux-gnu-g++ -DTDSERVE_BUILD_TESTS=OFF \
 && cmake --build --preset release --parallel "$(nproc)" --target tdserve tdctl \
 && cmake --install build/release --component programs --strip --prefix /programs \
 && rm -r build

FROM mamba AS cpu-libraries
RUN --mount=type=secret,id=ca make-environment /opt/tdserve Build --libraries-only

FROM mamba AS cuda-libraries
RUN --mount=type=secret,id=ca sed -i 's/=cpu_mkl/=cuda130_mkl/' environment.yml \
 && CONDA_OVERRIDE_CUDA=13.0 make-environment /opt/tdserve Build --libraries-only

# The GRPO example: actors and a learner, in Python.
FROM mamba AS examples
COPY tests/requirements.txt ./
COPY client/python client/python
COPY client/examples/*.py ./
RUN --mount=type=secret,id=ca make-environment /opt/python Libraries \
      python=3.12 'pytorch=2.10.0=cpu_mkl*' grpcio protobuf numpy packaging pip hatchling \
 && { [ ! -f /run/secrets/ca ] || export PIP_CERT=/run/secrets/ca; } \
 && /opt/python/bin/pip install --no-cache-dir --no-deps --no-build-isolation \
      --requirement requirements.txt ./client/python
# torch asks for the user's name.
ENV USER=example HOME=/tmp
USER 10001:10001
ENTRYPOINT ["/opt/python/bin/python"]
CMD ["grpo.py"]

FROM ${BASE_IMAGE} AS runtime
RUN groupadd --gid 10001 tdserve \
 && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin tdserve \
 && install -d -o tdserve -g tdserve /var/lib/tdserve /run/tdserve
# The server refuses to start like this until it is given tokens, a client authority or --insecure.
ENV PATH=/opt/tdserve/bin:$PATH \
    GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=/opt/tdserve/ssl/cacert.pem \
    TDSERVE_LISTEN=0.0.0.0:7340 \
    TDSERVE_HEALTH_LISTEN=127.0.0.1:7341 \
    TDSERVE_DATA_DIR=/var/lib/tdserve
USER 10001:10001
VOLUME /var/lib/tdserve
EXPOSE 7340
# The health port has no TLS, whatever the variables say. Restoring a large checkpoint takes a while.
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m \
  CMD ["env", "-i", "/opt/tdserve/bin/tdctl", "--address", "127.0.0.1:7341", "health"]
ENTRYPOINT ["tdserve"]

FROM runtime AS cuda
COPY --from=cuda-libraries /opt/tdserve /opt/tdserve
COPY --from=build /programs /opt/tdserve
ENV TDSERVE_DEVICE=cuda:0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM runtime AS cpu
COPY --from=cpu-libraries /opt/tdserve /opt/tdserve
COPY --from=build /programs /opt/tdserve
