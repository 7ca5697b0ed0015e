#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/test_server.h"

namespace tdserve {

struct FetchedGroups {
  Value values;
  std::vector<TensorDict> groups;
  at::Tensor indices;
};

// A tensordict under test, local or on a server, so that one test covers both. Handles that a call
// returns are fetched.
class Subject {
 public:
  using Edit = std::function<absl::Status(Subject&)>;

  virtual ~Subject() = default;

  virtual TensorDict Content() = 0;
  virtual absl::Status Lock() = 0;
  // Takes a view of the keys now; the function lists it each time it is called.
  virtual std::function<std::vector<NestedKey>()> KeysView(const KeysOptions& options) = 0;
  virtual absl::StatusOr<bool> Contains(const NestedKey& key, const KeysOptions& options) = 0;
  virtual absl::StatusOr<Value> Get(const NestedKey& key, const GetOptions& options) = 0;
  virtual absl::StatusOr<Padded> Pad(const PadOptions& options) = 0;
  virtual absl::Status Set(const NestedKey& key, const Value& value) = 0;
  virtual absl::Status Update(const TensorDict& other) = 0;
  virtual absl::Status Delete(const NestedKey& key) = 0;
  virtual absl::StatusOr<TensorDict> Index(const RowIndex& index) = 0;
  virtual absl::StatusOr<TensorDict> Select(const std::vector<NestedKey>& keys,
                                            SelectOptions options) = 0;
  virtual absl::StatusOr<TensorDict> Exclude(const std::vector<NestedKey>& keys) = 0;
  virtual absl::StatusOr<std::vector<TensorDict>> SplitKeys(const std::vector<KeySet>& sets,
                                                            const SplitKeysOptions& options) = 0;
  virtual absl::StatusOr<std::vector<TensorDict>> SplitKeysInPlace(
      const std::vector<KeySet>& sets, const SplitKeysOptions& options) = 0;
  virtual absl::StatusOr<TensorDict> UnflattenKeys(std::string_view separator) = 0;
  virtual absl::Status UnflattenKeysInPlace(std::string_view separator) = 0;
  virtual absl::StatusOr<TensorDict> FlattenKeys(std::string_view separator) = 0;
  virtual absl::Status FlattenKeysInPlace(std::string_view separator) = 0;
  virtual absl::Status WithUnflattenedKeys(const Edit& edit, std::string_view separator) = 0;
  virtual absl::Status WithFlattenedKeys(const Edit& edit, std::string_view separator) = 0;
  virtual absl::StatusOr<FetchedGroups> GroupBy(const NestedKey& key) = 0;
};

struct Setting {
  std::string device;
  bool remote = false;

  std::string Name() const {
    return (remote ? "remote_" : "local_") + device.substr(0, device.find(':'));
  }
  friend std::ostream& operator<<(std::ostream& out, const Setting& setting) {
    return out << setting.Name();
  }
};

// Each of TestDevices(), locally and through a server.
std::vector<Setting> AllSettings();

// Makes subjects in one setting, starting a server if that needs one.
class Subjects {
 public:
  explicit Subjects(const Setting& setting);
  std::unique_ptr<Subject> Make(const TensorDict& td);

 private:
  c10::Device device_;
  std::optional<TestServer> server_;
  int count_ = 0;
};

// A suite that runs in each of AllSettings().
class ContractTest : public testing::TestWithParam<Setting> {
 protected:
  std::unique_ptr<Subject> Make(const TensorDict& td) { return subjects_.Make(td); }

 private:
  Subjects subjects_{GetParam()};
};

#define IN_EACH_SETTING(Suite)                                        \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(AllSettings()), \
                           [](const auto& test) { return test.param.Name(); })

}  // namespace tdserve
