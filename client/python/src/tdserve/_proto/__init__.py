"""The messages of tdserve.v1, built from a serialised descriptor.

Generated Python code would refuse to import under a protobuf older than the one that generated it.
The descriptors go into a pool of their own, so they cannot clash with a user's stubs.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

_pool = descriptor_pool.DescriptorPool()
_pool.AddSerializedFile(descriptor_pb2.DESCRIPTOR.serialized_pb)  # For the methods' option.
_descriptor = resources.files(__name__).joinpath("descriptor.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_descriptor).file:
    _pool.AddSerializedFile(_file.SerializeToString())


def rules_by_method() -> dict[str, Any]:
    """Returns the CallRules that service.proto gives each method."""
    # A descriptor's own options are parsed in the default pool, which lacks our extension.
    options_type = message_factory.GetMessageClass(
        _pool.FindMessageTypeByName("google.protobuf.MethodOptions")
    )
    extension = _pool.FindExtensionByName("tdserve.v1.call")
    message_factory.GetMessageClass(extension.message_type)
    rules = {}
    for method in _pool.FindServiceByName("tdserve.v1.TensorDictService").methods:
        options: Any = options_type.FromString(method.GetOptions().SerializeToString())
        rules[method.name] = options.Extensions[extension]
    return rules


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
