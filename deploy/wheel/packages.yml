  # What `./run wheel` adds to the libraries and build tools in environment.yml. It leaves out
  # libtorch, so that no header or library of that one can stand in for PyPI's.
  - sysroot_linux-64=2.28 # The oldest glibc that the wheel runs on; see bundle.py.
  - binutils
  - patchelf
  - hatchling
