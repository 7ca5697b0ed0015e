#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace tdserve {

// A list whose copies share their items, and never see each other's changes. A copy takes constant
// time. The first change to a copy takes time for one page of items and for the list of pages, so
// about a sixty-fourth of what copying a vector would. Copies may be used on different threads.
template <typename Item>
class SharedList {
 public:
  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const Item& operator[](int64_t index) const {
    const auto slot = static_cast<size_t>(first_ + index);
    return (*(*pages_)[slot / kPageItems])[slot % kPageItems];
  }
  const Item& front() const { return (*this)[0]; }
  const Item& back() const { return (*this)[size_ - 1]; }

  void Set(int64_t index, Item item) {
    const auto slot = static_cast<size_t>(first_ + index);
    Own(Own(pages_)[slot / kPageItems])[slot % kPageItems] = std::move(item);
  }

  void PushBack(Item item) {
    const auto slot = static_cast<size_t>(first_ + size_);
    if (slot % kPageItems == 0) Own(pages_).emplace_back();
    Own(Own(pages_).back()).push_back(std::move(item));
    ++size_;
  }

  void PopFront() {
    Set(0, {});
    --size_;
    if (++first_ < static_cast<int64_t>(kPageItems)) return;
    pages_->erase(pages_->begin());
    first_ = 0;
  }

 private:
  static constexpr size_t kPageItems = 64;

  // Makes `shared` point to something that nothing else does.
  template <typename T>
  static T& Own(std::shared_ptr<T>& shared) {
    if (shared == nullptr) shared = std::make_shared<T>();
    if (shared.use_count() > 1) shared = std::make_shared<T>(*shared);
    // use_count() orders nothing. Dropping a reference does, so this puts our writes after the
    // reads of a thread that has just let go.
    std::shared_ptr<T>(shared).reset();
    return *shared;
  }

  std::shared_ptr<std::vector<std::shared_ptr<std::vector<Item>>>> pages_;
  int64_t first_ = 0;  // In the first page.
  int64_t size_ = 0;
};

}  // namespace tdserve
