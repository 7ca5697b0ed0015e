#include "tests/support/subject.h"

#include "core/base/errors.h"

namespace tdserve {
namespace {

// The two APIs share their names, and differ only in these ways.

absl::StatusOr<TensorDict> Fetch(const TensorDict& td) { return td; }
absl::StatusOr<TensorDict> Fetch(const RemoteTensorDict& td) { return td.Fetch(); }

template <typename Td>
absl::StatusOr<TensorDict> Fetch(const absl::StatusOr<Td>& td) {
  TD_RETURN_IF_ERROR(td.status());
  return Fetch(*td);
}

template <typename Tds>
absl::StatusOr<std::vector<TensorDict>> FetchEach(const absl::StatusOr<Tds>& tds) {
  TD_RETURN_IF_ERROR(tds.status());
  std::vector<TensorDict> fetched;
  for (const auto& td : *tds) {
    TD_ASSIGN_OR_RETURN(fetched.emplace_back(), Fetch(td));
  }
  return fetched;
}

template <typename Td>
class SubjectOf final : public Subject {
 public:
  static constexpr bool kRemote = std::is_same_v<Td, RemoteTensorDict>;

  explicit SubjectOf(Td td) : td_(std::move(td)) {}

  TensorDict Content() override { return Fetch(td_).value(); }
  absl::Status Lock() override {
    if constexpr (kRemote) {
      return td_.Lock();
    } else {
      td_.Lock();
      return absl::OkStatus();
    }
  }
  std::function<std::vector<NestedKey>()> KeysView(const KeysOptions& options) override {
    return [view = td_.Keys(options)] {
      return absl::StatusOr<std::vector<NestedKey>>(view.List()).value();
    };
  }
  absl::StatusOr<bool> Contains(const NestedKey& key, const KeysOptions& options) override {
    return td_.Keys(options).Contains(key);
  }
  absl::StatusOr<Value> Get(const NestedKey& key, const GetOptions& options) override {
    return td_.Get(key, options);
  }
  absl::StatusOr<Padded> Pad(const PadOptions& options) override {
    if constexpr (kRemote) {
      return td_.FetchPadded(options);
    } else {
      return td_.Pad(options);
    }
  }
  absl::Status Set(const NestedKey& key, const Value& value) override {
    return StatusOf(td_.Set(key, value));
  }
  absl::Status Update(const TensorDict& other) override { return StatusOf(td_.Update(other)); }
  absl::Status Delete(const NestedKey& key) override { return StatusOf(td_.Delete(key)); }
  absl::StatusOr<TensorDict> Index(const RowIndex& index) override {
    return Fetch(td_.Index(index));
  }
  absl::StatusOr<TensorDict> Select(const std::vector<NestedKey>& keys,
                                    SelectOptions options) override {
    return Fetch(td_.Select(keys, options));
  }
  absl::StatusOr<TensorDict> Exclude(const std::vector<NestedKey>& keys) override {
    return Fetch(td_.Exclude(keys));
  }
  absl::StatusOr<std::vector<TensorDict>> SplitKeys(const std::vector<KeySet>& sets,
                                                    const SplitKeysOptions& options) override {
    return FetchEach(td_.SplitKeys(sets, options));
  }
  absl::StatusOr<std::vector<TensorDict>> SplitKeysInPlace(
      const std::vector<KeySet>& sets, const SplitKeysOptions& options) override {
    return FetchEach(td_.SplitKeysInPlace(sets, options));
  }
  absl::StatusOr<TensorDict> UnflattenKeys(std::string_view separator) override {
    return Fetch(td_.UnflattenKeys(separator));
  }
  absl::Status UnflattenKeysInPlace(std::string_view separator) override {
    return StatusOf(td_.UnflattenKeysInPlace(separator));
  }
  absl::StatusOr<TensorDict> FlattenKeys(std::string_view separator) override {
    return Fetch(td_.FlattenKeys(separator));
  }
  absl::Status FlattenKeysInPlace(std::string_view separator) override {
    return StatusOf(td_.FlattenKeysInPlace(separator));
  }
  absl::Status WithUnflattenedKeys(const Edit& edit, std::string_view separator) override {
    return td_.WithUnflattenedKeys(EditorOf(edit), separator);
  }
  absl::Status WithFlattenedKeys(const Edit& edit, std::string_view separator) override {
    return td_.WithFlattenedKeys(EditorOf(edit), separator);
  }
  absl::StatusOr<FetchedGroups> GroupBy(const NestedKey& key) override {
    TD_ASSIGN_OR_RETURN(const auto grouped, td_.GroupBy(key));
    FetchedGroups fetched{.values = grouped.values};
    TD_ASSIGN_OR_RETURN(fetched.groups, FetchEach(absl::StatusOr<Groups<Td>>(grouped.groups)));
    if constexpr (kRemote) {
      TD_ASSIGN_OR_RETURN(fetched.indices, grouped.FetchIndices());
    } else {
      fetched.indices = grouped.indices.cpu();
    }
    return fetched;
  }

 private:
  static Td::Editor EditorOf(const Edit& edit) {
    return [&edit](auto& td) {
      SubjectOf edited(td);
      const absl::Status status = edit(edited);
      if constexpr (!kRemote) td = edited.td_;
      return status;
    };
  }

  Td td_;
};

}  // namespace

std::vector<Setting> AllSettings() {
  std::vector<Setting> settings;
  for (const std::string& device : TestDevices()) {
    settings.push_back({.device = device, .remote = false});
    settings.push_back({.device = device, .remote = true});
  }
  return settings;
}

Subjects::Subjects(const Setting& setting) : device_(setting.device) {
  if (setting.remote) server_.emplace(setting.device);
}

std::unique_ptr<Subject> Subjects::Make(const TensorDict& td) {
  if (!server_) return std::make_unique<SubjectOf<TensorDict>>(td.To(device_).value());
  return std::make_unique<SubjectOf<RemoteTensorDict>>(
      server_->Put(td, absl::StrCat("td", ++count_)));
}

}  // namespace tdserve
