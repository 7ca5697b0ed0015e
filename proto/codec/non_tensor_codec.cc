#include "proto/codec/non_tensor_codec.h"

#include <limits>

#include <ATen/ops/empty.h>
#include <google/protobuf/arena.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "core/base/errors.h"
#include "core/base/limits.h"
#include "core/base/text.h"
#include "core/model/node.h"
#include "proto/codec/convert.h"

namespace tdserve {
namespace {

constexpr size_t kMaxBytes = std::numeric_limits<int32_t>::max();

absl::Status TooLarge() {
  return Error(Reason::kLimitExceeded, "a non-tensor entry exceeds 2 GiB");
}

absl::Status CheckText(const std::string& text) {
  if (IsUtf8(text)) return absl::OkStatus();
  return Error(Reason::kInvalidValue, "text ", Quote(text), " is not UTF-8; send it as bytes");
}

absl::Status Encode(const NonTensorValue& value, v1::NonTensorValue& message, int level) {
  TD_RETURN_IF_ERROR(CheckNonTensorLevel(level));
  message.set_tag(static_cast<v1::NonTensorValue::Tag>(value.tag()));
  if (const auto* text = value.get_if<std::string>()) {
    TD_RETURN_IF_ERROR(CheckText(*text));
    message.set_string_value(*text);
  } else if (const auto* flag = value.get_if<bool>()) {
    message.set_bool_value(*flag);
  } else if (const auto* integer = value.get_if<int64_t>()) {
    message.set_int_value(*integer);
  } else if (const auto* number = value.get_if<double>()) {
    message.set_double_value(*number);
  } else if (const auto* bytes = value.get_if<NonTensorValue::Bytes>()) {
    message.set_bytes_value(bytes->data);
  } else if (const auto* list = value.get_if<NonTensorValue::List>()) {
    v1::NonTensorList& items = *message.mutable_list_value();
    for (const NonTensorValue& item : *list) {
      TD_RETURN_IF_ERROR(Encode(item, *items.add_items(), level + 1));
    }
  } else if (const auto* map = value.get_if<NonTensorValue::Map>()) {
    v1::NonTensorMap& items = *message.mutable_map_value();
    for (const auto& [key, item] : *map) {
      TD_RETURN_IF_ERROR(CheckText(key));
      items.add_keys(key);
      TD_RETURN_IF_ERROR(Encode(item, *items.add_values(), level + 1));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<NonTensorValue> Decode(const v1::NonTensorValue& message, int level);

absl::StatusOr<NonTensorValue::List> DecodeList(const v1::NonTensorList& message, int level) {
  NonTensorValue::List list;
  list.reserve(message.items_size());
  for (const v1::NonTensorValue& item : message.items()) {
    TD_ASSIGN_OR_RETURN(list.emplace_back(), Decode(item, level));
  }
  return list;
}

absl::StatusOr<NonTensorValue::Map> DecodeMap(const v1::NonTensorMap& message, int level) {
  if (message.keys_size() != message.values_size()) {
    return Malformed("a non-tensor map has ", message.keys_size(), " keys but ",
                     message.values_size(), " values");
  }
  NonTensorValue::Map map;
  map.reserve(message.keys_size());
  for (int i = 0; i < message.keys_size(); ++i) {
    TD_ASSIGN_OR_RETURN(NonTensorValue value, Decode(message.values(i), level));
    map.emplace_back(message.keys(i), std::move(value));
  }
  return map;
}

absl::StatusOr<NonTensorValue> WithTag(const v1::NonTensorValue& message,
                                       absl::StatusOr<NonTensorValue> value) {
  TD_RETURN_IF_ERROR(value.status());
  return NonTensorValue(FromProto(message.tag()), *std::move(value));
}

absl::StatusOr<NonTensorValue> Decode(const v1::NonTensorValue& message, int level) {
  TD_RETURN_IF_ERROR(CheckNonTensorLevel(level));
  switch (message.value_case()) {
    case v1::NonTensorValue::kBoolValue:
      return NonTensorValue(message.bool_value());
    case v1::NonTensorValue::kIntValue:
      return NonTensorValue(message.int_value());
    case v1::NonTensorValue::kDoubleValue:
      return NonTensorValue(message.double_value());
    case v1::NonTensorValue::kStringValue:
      return NonTensorValue(message.string_value());
    case v1::NonTensorValue::kBytesValue:
      return NonTensorValue(NonTensorValue::Bytes{message.bytes_value()});
    case v1::NonTensorValue::kListValue:
      return WithTag(message, DecodeList(message.list_value(), level + 1));
    case v1::NonTensorValue::kMapValue:
      return WithTag(message, DecodeMap(message.map_value(), level + 1));
    case v1::NonTensorValue::VALUE_NOT_SET:
      break;
  }
  if (message.unknown_fields().empty()) return NonTensorValue();
  return Malformed("a non-tensor value is of an unknown type");
}

// The fields of a serialised message and of those in it, as far as it is valid. Two bytes can
// become a hundred when they are parsed, so this comes first.
int64_t CountFields(google::protobuf::io::CodedInputStream& input,
                    const google::protobuf::Descriptor& type) {
  using Wire = google::protobuf::internal::WireFormatLite;
  int64_t count = 0;
  for (uint32_t tag = input.ReadTag(); tag != 0; tag = input.ReadTag(), ++count) {
    const auto* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    if (field == nullptr || field->message_type() == nullptr ||
        Wire::GetTagWireType(tag) != Wire::WIRETYPE_LENGTH_DELIMITED) {
      const int start = input.CurrentPosition();
      if (!Wire::SkipField(&input, tag)) break;
      if (field == nullptr || Wire::GetTagWireType(tag) == Wire::WIRETYPE_START_GROUP)
        count += input.CurrentPosition() - start;
      continue;
    }
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length) || !input.IncrementRecursionDepth()) break;
    const auto outer = input.PushLimit(length);
    count += CountFields(input, *field->message_type());
    input.PopLimit(outer);
    input.DecrementRecursionDepth();
  }
  return count;
}

absl::Status CheckRoomToDecode(const at::Tensor& bytes) {
  constexpr double kBytesPerField = sizeof(NonTensorValue);
  const auto size = static_cast<double>(bytes.nbytes());
  if (CheckMetadataRoom(size * kBytesPerField).ok()) return absl::OkStatus();
  google::protobuf::io::CodedInputStream input(bytes.const_data_ptr<uint8_t>(),
                                               static_cast<int>(bytes.nbytes()));
  return CheckMetadataRoom(size + (kBytesPerField * static_cast<double>(CountFields(
                                                        input, *v1::NonTensorList::descriptor()))));
}

}  // namespace

absl::StatusOr<at::Tensor> EncodeNonTensors(absl::Span<const NonTensor* const> column) {
  // Members that were picked many times share their values until here.
  double copied = 0;
  for (const NonTensor* instance : column) {
    copied += CopiedBytes(*instance, 0, std::ssize(instance->values()));
    if (column.size() > 1) TD_RETURN_IF_ERROR(CheckMetadataRoom(copied));
  }
  google::protobuf::Arena arena;
  auto& list = *google::protobuf::Arena::Create<v1::NonTensorList>(&arena);
  for (const NonTensor* instance : column) {
    for (const NonTensorValue& value : instance->values()) {
      TD_RETURN_IF_ERROR(Encode(value, *list.add_items(), 0));
    }
  }
  const size_t size = list.ByteSizeLong();
  if (size > kMaxBytes) return TooLarge();
  // Outside the budget, so that a full store can still send them.
  at::Tensor bytes = at::empty({static_cast<int64_t>(size)}, at::kByte);
  if (size > 0) list.SerializeWithCachedSizesToArray(bytes.mutable_data_ptr<uint8_t>());
  return bytes;
}

absl::StatusOr<std::vector<NonTensorValue>> DecodeNonTensors(const at::Tensor& bytes) {
  if (bytes.nbytes() > kMaxBytes) return TooLarge();
  TD_RETURN_IF_ERROR(CheckRoomToDecode(bytes));
  google::protobuf::Arena arena;
  auto& list = *google::protobuf::Arena::Create<v1::NonTensorList>(&arena);
  if (!list.ParseFromArray(bytes.const_data_ptr(), static_cast<int>(bytes.nbytes()))) {
    return Malformed("the non-tensor data is not a valid NonTensorList");
  }
  TD_RETURN_IF_ERROR(
      CheckLimit(&Limits::max_non_tensor_values, list.items_size(), "non-tensor values"));
  return DecodeList(list, 0);
}

}  // namespace tdserve
