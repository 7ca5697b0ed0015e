#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

namespace tdserve {

// The groups that GroupBy found: consecutive row ranges of one gathered TensorDict or
// RemoteTensorDict. A group is made when it is asked for, and shares the gather's storage.
template <typename Dict>
class Groups {
 public:
  class Iterator {
   public:
    using iterator_category = std::input_iterator_tag;
    using value_type = Dict;
    using difference_type = std::ptrdiff_t;
    using pointer = void;
    using reference = Dict;

    Iterator() = default;
    Iterator(const Groups* groups, size_t position) : groups_(groups), position_(position) {}

    Dict operator*() const { return (*groups_)[position_]; }
    Iterator& operator++() {
      ++position_;
      return *this;
    }
    Iterator operator++(int) { return Iterator(groups_, position_++); }
    friend bool operator==(const Iterator&, const Iterator&) = default;

   private:
    const Groups* groups_ = nullptr;
    size_t position_ = 0;
  };

  Groups(Dict rows, std::vector<int64_t> offsets)
      : rows_(std::move(rows)), offsets_(std::move(offsets)) {}

  size_t size() const { return offsets_.size() - 1; }
  bool empty() const { return size() == 0; }

  // `group` must be below size().
  Dict operator[](size_t group) const {
    return rows_.RowRange(offsets_.at(group), offsets_.at(group + 1));
  }
  Iterator begin() const { return Iterator(this, 0); }
  Iterator end() const { return Iterator(this, size()); }

  // All rows, group after group.
  const Dict& rows() const { return rows_; }

  // Group i is rows offsets()[i] up to offsets()[i + 1].
  const std::vector<int64_t>& offsets() const { return offsets_; }

 private:
  Dict rows_;
  std::vector<int64_t> offsets_;
};

}  // namespace tdserve
