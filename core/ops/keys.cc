// Listing entries: Keys and Describe.

#include <algorithm>

#include "core/model/lookup.h"

namespace tdserve {
namespace {

// The kind that InfoOf would report, without the cost of merging shapes.
Kind KindOf(const Found& found) {
  const Kind kind = found.first().kind();
  if (found.entry != nullptr || IsTensor(kind)) return kind;
  return IsNonTensor(kind) ? Kind::kNonTensorStack : Kind::kLazyStack;
}

// Calls `enter` and `leave` on each entry, before and after those inside it.
template <typename Enter, typename Leave>
void Walk(const TensorDict& td, bool descend, std::vector<std::string>& path, const Enter& enter,
          const Leave& leave) {
  const auto visit = [&](const std::string& name, const Found& found) {
    path.push_back(name);
    enter(found);
    if (descend && found.All(IsTensorDict)) {
      if (const auto nested = AsTensorDict(found); nested.ok()) {
        Walk(*nested, descend, path, enter, leave);
      }
    }
    leave(found);
    path.pop_back();
  };
  for (const auto& [name, value] : EntriesOf(td).items()) visit(name, Found{.entry = &value});
  if (!td.is_lazy_stack()) return;
  for (const std::string& name : SharedNames(td)) {
    if (const std::optional<Found> found = Find(td, {&name, 1})) visit(name, *found);
  }
}

void SortByJoinedName(std::vector<NestedKey>& keys) {
  using Named = std::pair<std::string, NestedKey>;
  std::vector<Named> named;
  named.reserve(keys.size());
  for (NestedKey& key : keys) {
    std::string joined = key.Join(".");
    named.emplace_back(std::move(joined), std::move(key));
  }
  std::ranges::stable_sort(named, {}, &Named::first);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = std::move(named[i].second);
}

bool Lists(const KeysOptions& options, const Found& found) {
  if (!options.leaves_only) return true;
  return options.is_leaf ? options.is_leaf(KindOf(found)) : DefaultIsLeaf(KindOf(found));
}

}  // namespace

KeysView TensorDict::Keys(KeysOptions options) const& {
  const std::shared_ptr<const TensorDict> unowned(std::shared_ptr<void>(), this);
  return {unowned, std::move(options)};
}

KeysView TensorDict::Keys(KeysOptions options) && {
  return {std::make_shared<const TensorDict>(*this), std::move(options)};
}

std::vector<NestedKey> KeysView::List() const {
  std::vector<NestedKey> keys;
  std::vector<std::string> path;
  Walk(
      *td_, options_.include_nested, path, [](const Found&) {},
      [&](const Found& found) {
        if (Lists(options_, found)) keys.emplace_back(path);
      });
  if (options_.sort) SortByJoinedName(keys);
  return keys;
}

absl::StatusOr<bool> KeysView::Contains(const NestedKey& key) const {
  if (key.empty()) return Error(Reason::kWrongType, "a key needs at least one name");
  const bool lazy = td_->is_lazy_stack();
  if (!options_.include_nested && key.size() > (lazy && !options_.leaves_only ? 2U : 1U))
    return false;
  const std::optional<Found> found = Find(*td_, key.parts());
  return found && (!lazy || Lists(options_, *found));
}

std::vector<EntryInfo> TensorDict::Describe() const {
  std::vector<EntryInfo> entries;
  std::vector<std::string> path;
  Walk(
      *this, /*descend=*/true, path,
      [&](const Found& found) { entries.emplace_back(InfoOf(found)).key = NestedKey(path); },
      [](const Found&) {});
  return entries;
}

}  // namespace tdserve
