"""The messages of tdserve.v1, built from a serialised descriptor.

Generated Python code would refuse to import under a protobuf older than the one that generated it.
The descriptors go into a pool of their own, so they cannot clash with a user's stubs.
"""

from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

_pool = descriptor_pool.DescriptorPool()
_pool.AddSerializedFile(descriptor_pb2.DESCRIPTOR.serialized_pb)  # For the methods' option.
_descriptor = resources.files(__name__).joinpath("descriptor.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_descriptor).file:
    _pool.AddSerializedFile(_file.SerializeToString())


class Method(NamedTuple):
    path: str
    rules: Any  # The CallRules that the protocol gives it.
    may_wait: bool  # Whether the server may hold it back.


def _methods() -> Iterator[tuple[str, Method]]:
    # A descriptor's own options are parsed in the default pool, which lacks our extension.
    options_type = message_factory.GetMessageClass(
        _pool.FindMessageTypeByName("google.protobuf.MethodOptions")
    )
    extension = _pool.FindExtensionByName("tdserve.v1.call")
    message_factory.GetMessageClass(extension.message_type)
    for kind in ["TensorDict", "Queue", "Replay", "Admin"]:
        service = f"tdserve.v1.{kind}Service"
        for method in _pool.FindServiceByName(service).methods:
            options: Any = options_type.FromString(method.GetOptions().SerializeToString())
            path, rules = f"/{service}/{method.name}", options.Extensions[extension]
            yield method.name, Method(path, rules, "timeout_ms" in method.input_type.fields_by_name)


METHODS = dict(_methods())  # By name, which no two services share.


def names_in(path: str) -> dict[str, Any]:
    """Returns what the generated module for a .proto file would define."""
    file = _pool.FindFileByName(path)
    names: dict[str, Any] = {"DESCRIPTOR": file}
    for name, message in file.message_types_by_name.items():
        names[name] = message_factory.GetMessageClass(message)
    for name, enum in file.enum_types_by_name.items():
        names[name] = EnumTypeWrapper(enum)
        names.update((value.name, value.number) for value in enum.values)
    return names
