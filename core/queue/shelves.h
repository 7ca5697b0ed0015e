#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/functional/function_ref.h>

#include "core/queue/matcher.h"

namespace tdserve {

// How many rows of a group give each set of answers. It decides whether a condition accepts it.
using Signature = std::vector<std::pair<Facts, int64_t>>;

// Items in order, on a shelf for each signature. Finding the first ones that a condition accepts
// then tests it once for each shelf, and passes over a million stale rows in one step.
template <typename Item>
class Shelves {
 public:
  using Place = std::pair<int64_t, RowId>;  // Unique, and lower for what comes first.
  using Items = absl::btree_map<Place, Item>;
  using Shelf = std::map<Signature, Items>::iterator;  // Good while it has items.
  using Accepts = absl::FunctionRef<bool(const Signature&)>;

  Shelf ShelfOf(Signature signature) { return shelves_.try_emplace(std::move(signature)).first; }

  void Insert(Shelf shelf, Place place, Item item) {
    Items& items = shelf->second;
    if (items.empty() || place < items.begin()->first) {
      if (!items.empty()) by_first_.erase(items.begin()->first);
      by_first_.emplace(place, shelf);
    }
    items.emplace(place, item);
  }

  void Erase(Shelf shelf, Place place) {
    Items& items = shelf->second;
    items.erase(place);
    if (by_first_.erase(place) == 0) return;
    if (items.empty()) {
      shelves_.erase(shelf);
    } else {
      by_first_.emplace(items.begin()->first, shelf);
    }
  }

  // At most `count`, which is positive, and none whose place starts above `highest`.
  Items First(int64_t count, Accepts accepts, int64_t highest = INT64_MAX) const {
    Items best;
    const auto is_too_late = [&](const Place& place) {
      return place.first > highest || (std::ssize(best) == count && best.rbegin()->first < place);
    };
    for (const auto& [first, shelf] : by_first_) {
      if (is_too_late(first)) break;
      if (!accepts(shelf->first)) continue;
      for (const auto& item : shelf->second) {
        if (is_too_late(item.first)) break;
        best.insert(item);
        if (std::ssize(best) > count) best.erase(std::prev(best.end()));
      }
    }
    return best;
  }

  int64_t Count(Accepts accepts) const {
    int64_t count = 0;
    for (const auto& [signature, items] : shelves_) count += accepts(signature) ? items.size() : 0;
    return count;
  }

 private:
  std::map<Signature, Items> shelves_;
  absl::btree_map<Place, Shelf> by_first_;
};

}  // namespace tdserve
