"""`python -m tdserve_server` is `tdserve`, for an environment that is not on the PATH."""

from tdserve_server._launcher import tdserve

tdserve()
