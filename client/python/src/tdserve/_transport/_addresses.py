"""Tells the addresses of this machine from those that a proxy could reach."""

import ipaddress


def is_local(address: str) -> bool:
    """Whether a gRPC target is a Unix socket or a loopback address. No name is looked up."""
    scheme, _, rest = address.partition(":")
    if scheme in ("unix", "unix-abstract"):
        return True
    if scheme in ("dns", "ipv4", "ipv6") and not rest.isdigit():
        address = rest.rpartition("/")[2]
    host = address[1:].partition("]")[0] if address.startswith("[") else address.partition(":")[0]
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"
    number = getattr(number, "ipv4_mapped", None) or number
    return number.is_loopback or number.is_unspecified
