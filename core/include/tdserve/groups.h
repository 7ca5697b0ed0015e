#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

namespace tdserve {

// The groups that GroupBy found. `Dict` is TensorDict or RemoteTensorDict.
//
// GroupBy copies the rows once, into an order in which each group's rows are consecutive. This
// class holds that reordered tensordict and the offsets at which the groups start. A group is a
// slice that is made when it is asked for, and copies no tensor data.
//
//   auto grouped = td.GroupBy("uid");
//   for (const TensorDict& group : grouped->groups) Train(group);
//
// The offsets start at 0, rise, and end at the number of rows. No method changes the object, so
// many threads may use it at once.
template <typename Dict>
class Groups {
 public:
  // Yields each group by value. It must not outlive the Groups that it came from.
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

  // `offsets` must be as the class comment describes; this is not checked.
  Groups(Dict rows, std::vector<int64_t> offsets)
      : rows_(std::move(rows)), offsets_(std::move(offsets)) {}

  // The number of groups.
  size_t size() const { return offsets_.size() - 1; }
  bool empty() const { return size() == 0; }

  // Returns the rows of one group. Throws std::out_of_range unless `group` is below size().
  Dict operator[](size_t group) const {
    return rows_.RowRange(offsets_.at(group), offsets_.at(group + 1));
  }
  Iterator begin() const { return Iterator(this, 0); }
  Iterator end() const { return Iterator(this, size()); }

  // All rows, group after group.
  const Dict& rows() const { return rows_; }

  // size() + 1 row positions. Group i starts at offsets()[i] and ends before offsets()[i + 1].
  const std::vector<int64_t>& offsets() const { return offsets_; }

 private:
  Dict rows_;
  std::vector<int64_t> offsets_;
};

}  // namespace tdserve
