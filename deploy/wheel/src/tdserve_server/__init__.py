"""The programs tdserve and tdctl. For the Python API, install the package tdserve."""
