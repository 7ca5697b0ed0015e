#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/types/span.h>

#include "core/device/uploader.h"
#include "tdserve/v1/value.pb.h"
#include "tdserve/value.h"

namespace tdserve {

// Where the bytes lie in an encoded tensordict that has rows, and only dense tensors. Knowing that,
// many such values can be decoded as one, without a tensor being made for any of them. One
// DenseRows serves for all values that have the same entries.
class DenseRows {
 public:
  struct Part {
    const DenseRows* rows;
    std::string_view payload;  // Of payload_bytes().
  };

  // None unless `chunk`, whose payload comes apart, is all of a valid value of that kind.
  static std::optional<DenseRows> Of(v1::ValueChunk chunk, std::string_view payload);

  // The rows of all the parts, in order. There is at least one, and each is like the others.
  static absl::StatusOr<Value> Join(absl::Span<const Part> parts, c10::Device device);

  int64_t payload_bytes() const { return payload_bytes_; }

  // Whether the two differ at most in their numbers of rows.
  bool IsLike(const DenseRows& other) const { return this == &other || outline_ == other.outline_; }

 private:
  struct Extent {
    int64_t offset;
    int64_t length;
  };

  DenseRows() = default;
  static void CopyEntry(absl::Span<const Part> parts, int entry, const c10::Storage& column,
                        Uploader& uploader);

  std::string outline_;  // The serialised chunk, without its rows and extents.
  int64_t row_count_ = 0;
  int64_t payload_bytes_ = 0;
  std::vector<Extent> extents_;  // One for each entry.
};

}  // namespace tdserve
