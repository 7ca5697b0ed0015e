#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include "tdserve/tensor_dict.h"

namespace tdserve {

// What a name held at one moment. Later writes never change it.
struct Version {
  TensorDict content;  // Locked if the name is.
  uint64_t number = 0;
  absl::Duration expires_in = absl::InfiniteDuration();
};

// kVersionConflict if `expected` is set and is not `actual`, which is 0 for an absent name.
absl::Status CheckVersion(std::optional<uint64_t> expected, uint64_t actual);

// Named, versioned tensordicts, and the expiring results made from them. Thread-safe: writes to one
// name run one at a time, and readers never wait for them.
class Store {
 public:
  struct Options {
    absl::Duration result_ttl = absl::Minutes(1);
    std::function<absl::Time()> clock;
  };
  struct PutOptions {
    std::optional<uint64_t> expected_version;
    absl::Duration ttl = absl::InfiniteDuration();
  };
  struct Counts {
    int64_t names = 0;
    int64_t results = 0;
  };

  explicit Store(Options options);

  // kNameNotFound if absent. Renews a result.
  absl::StatusOr<Version> Read(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  // Whether Put would succeed now, so that a doomed upload can be refused early.
  absl::Status CheckPut(std::string_view name, const PutOptions& options) ABSL_LOCKS_EXCLUDED(mu_);

  // Creates or replaces, and returns the new version. kInvalidValue for a bad or reserved name.
  absl::StatusOr<uint64_t> Put(std::string_view name, TensorDict content, const PutOptions& options)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Has `change` edit a copy of the content, commits it on success, and returns the new version.
  absl::StatusOr<uint64_t> Update(std::string_view name, std::optional<uint64_t> expected_version,
                                  absl::FunctionRef<absl::Status(TensorDict&)> change)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Returns whether it was locked before.
  absl::StatusOr<bool> SetLocked(std::string_view name, bool locked) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Delete(std::string_view name, std::optional<uint64_t> expected_version)
      ABSL_LOCKS_EXCLUDED(mu_);

  // At most `limit` names that sort after `after`, without results.
  std::vector<std::pair<std::string, Version>> List(std::string_view after, size_t limit)
      ABSL_LOCKS_EXCLUDED(mu_);

  // Keeps `content` under a new reserved name, which it returns, with its source's `version`.
  std::string AddResult(TensorDict content, uint64_t version) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Duration result_ttl() const { return options_.result_ttl; }

  // These ignore a name that is not a live result's.
  void Renew(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);
  void Release(std::string_view name) ABSL_LOCKS_EXCLUDED(mu_);

  // Expired names are absent at once, but only this frees their memory.
  void RemoveExpired() ABSL_LOCKS_EXCLUDED(mu_);

  Counts Count() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  struct Record {
    TensorDict content;
    uint64_t version = 0;
    absl::Time expires = absl::InfiniteFuture();
  };
  class WriteTurn;

  // Null if absent or expired. Renews a result.
  Record* Find(std::string_view name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Version VersionOf(const Record& record) const;

  const Options options_;
  absl::Mutex mu_;
  absl::btree_map<std::string, Record> records_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_set<std::string> being_written_ ABSL_GUARDED_BY(mu_);
  absl::CondVar write_ended_;
  uint64_t last_version_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tdserve
