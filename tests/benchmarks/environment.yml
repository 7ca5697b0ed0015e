# The peers' programs. `./run bench` installs them in build/peers.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - redis-server=8.8
