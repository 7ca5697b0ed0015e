#pragma once

#include <memory>
#include <string>

#include "server/store/store.h"
#include "tdserve/v1/admin.pb.h"

// What a name has beside its entries, in the form that the log keeps and that Export sends. What
// is read from that form is checked.

namespace tdserve {

v1::NameProperties PropertiesOf(const Version& version);

// kMalformed if they are out of range, or the table has too many rows.
absl::Status SetIdsAndBound(const v1::NameProperties& properties, Table& table);

absl::Time ExpiryOf(const v1::NameProperties& properties);

// As NameMetadata::Of, or kLimitExceeded.
absl::StatusOr<std::shared_ptr<const NameMetadata>> MetadataOf(
    const google::protobuf::Map<std::string, std::string>& items);

}  // namespace tdserve
