# Everything needed to build, test and lint tdserve. `./run` installs it in .conda.
name: tdserve
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Libraries. A CUDA build of the same libtorch version can replace this one at run time.
  - libtorch=2.10.0=cpu_mkl*
  - libgrpc=1.78.1
  - libprotobuf=6.33.5
  - libabseil=20260107.1
  - cli11=2.7
  - nlohmann_json=3.12
  - xxhash=0.8
  - prometheus-cpp=1.3
  # Build
  - gxx_linux-64=15
  - cmake=4
  - ninja=1
  - ccache=4
  # Tests
  - gtest=1.17
  - gmock=1.17
  - grpcurl=1.9
  - python=3.12
  - pytorch=2.10.0=cpu_mkl*
  - numpy=2
  - safetensors=0.8
  - grpcio=1.78.1
  - protobuf=6.33.5
  - pytest=9
  - hypothesis=6
  - pip
  - openssl=3
  # Sanitizers and fuzzing
  - clang-22=22.1
  - compiler-rt22=22.1
  # Lint
  - clang-tools=22.1
  - buf=1.66
  - shellcheck=0.11
  - ruff=0.16
  - mypy=1.20
