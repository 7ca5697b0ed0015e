#include "server/durability/name_properties.h"

#include "core/base/shape.h"
#include "core/base/text.h"

namespace tdserve {

v1::NameProperties PropertiesOf(const Version& version) {
  v1::NameProperties properties;
  const RowIds ids = version.content.ids().value_or(RowIds());
  properties.set_first_row_id(ids.first);
  properties.set_min_next_row_id(ids.min_next);
  for (const RowIds::Earlier& range : ids.earlier) {
    v1::NameProperties::EarlierIds& earlier = *properties.add_earlier_row_ids();
    earlier.set_first(range.first);
    earlier.set_count(range.count);
    earlier.set_first_now(range.first_now);
  }
  if (const auto max_rows = version.content.max_rows()) properties.set_max_rows(*max_rows);
  if (version.expires != absl::InfiniteFuture())
    properties.set_expires_unix_us(absl::ToUnixMicros(version.expires));
  if (const auto& metadata = version.metadata)
    properties.mutable_metadata()->insert(metadata->items.begin(), metadata->items.end());
  return properties;
}

absl::Status SetIdsAndBound(const v1::NameProperties& properties, Table& table) {
  RowIds ids{.first = properties.first_row_id(), .min_next = properties.min_next_row_id()};
  std::vector<int64_t> numbers = {ids.first, ids.min_next};
  for (const auto& range : properties.earlier_row_ids()) {
    ids.earlier.push_back({range.first(), range.count(), range.first_now()});
    numbers.insert(numbers.end(), {range.first(), range.count(), range.first_now()});
  }
  for (const int64_t number : numbers) {
    if (number < 0 || !CountElements({number}).ok()) return Malformed("a row id is out of range");
  }
  table.set_ids(std::move(ids));
  if (!properties.has_max_rows()) return absl::OkStatus();
  if (properties.max_rows() < std::max<int64_t>(table.rows(), 1))
    return Malformed("it has more rows than its bound");
  table.set_max_rows(properties.max_rows());
  return absl::OkStatus();
}

absl::Time ExpiryOf(const v1::NameProperties& properties) {
  return properties.has_expires_unix_us() ? absl::FromUnixMicros(properties.expires_unix_us())
                                          : absl::InfiniteFuture();
}

absl::StatusOr<std::shared_ptr<const NameMetadata>> MetadataOf(
    const google::protobuf::Map<std::string, std::string>& items) {
  // It must fit in the first reply of Describe, beside a megabyte of entries.
  constexpr int64_t kMaxBytes = int64_t{2} << 20;
  int64_t bytes = 0;
  for (const auto& [key, text] : items) bytes += std::ssize(key) + std::ssize(text) + 16;
  if (bytes <= kMaxBytes) return NameMetadata::Of({items.begin(), items.end()});
  return Error(Reason::kLimitExceeded, "the metadata has ", FormatBytes(bytes), "; the limit is ",
               FormatBytes(kMaxBytes));
}

}  // namespace tdserve
