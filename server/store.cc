#include "server/store.h"

#include <random>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "core/names.h"
#include "core/node.h"

namespace tdserve {
namespace {

constexpr std::string_view kAfterResults = "\x7f";

absl::Status NameNotFound(std::string_view name) {
  return Error(Reason::kNameNotFound,
               IsResult(name) ? "this result has expired or was released" : "no such tensordict");
}

std::string NewResultName() {
  thread_local std::random_device random;
  return absl::StrFormat("%s%08x%08x%08x%08x", kResultPrefix, random(), random(), random(),
                         random());
}

Store::Options WithClock(Store::Options options) {
  if (!options.clock) options.clock = absl::Now;
  return options;
}

}  // namespace

absl::Status CheckVersion(std::optional<uint64_t> expected, uint64_t actual) {
  if (!expected || *expected == actual) return absl::OkStatus();
  const auto describe = [](uint64_t version) {
    return version == 0 ? std::string("no such name") : absl::StrCat("version ", version);
  };
  return Error(Reason::kVersionConflict, "expected ", describe(*expected), ", found ",
               describe(actual));
}

// The right to write one name, held while the new content is made outside the table's lock.
class Store::WriteTurn {
 public:
  WriteTurn(Store& store, std::string_view name) : store_(store), name_(name) {
    const absl::MutexLock lock(store_.mu_);
    while (!store_.being_written_.emplace(name_).second) store_.write_ended_.Wait(&store_.mu_);
  }
  ~WriteTurn() {
    const absl::MutexLock lock(store_.mu_);
    store_.being_written_.erase(name_);
    store_.write_ended_.SignalAll();
  }
  WriteTurn(const WriteTurn&) = delete;
  WriteTurn& operator=(const WriteTurn&) = delete;

 private:
  Store& store_;
  std::string_view name_;
};

// Starting from the clock keeps versions from repeating after a restart.
Store::Store(Options options)
    : options_(WithClock(std::move(options))),
      last_version_(absl::ToUnixMicros(options_.clock())) {}

Store::Record* Store::Find(std::string_view name) {
  const auto found = records_.find(name);
  const absl::Time now = options_.clock();
  if (found == records_.end() || found->second.expires <= now) return nullptr;
  if (IsResult(name)) found->second.expires = now + options_.result_ttl;
  return &found->second;
}

Version Store::VersionOf(const Record& record) const {
  return {record.content, record.version, record.expires - options_.clock()};
}

absl::StatusOr<Version> Store::Read(std::string_view name) {
  const absl::MutexLock lock(mu_);
  const Record* record = Find(name);
  if (record == nullptr) return NameNotFound(name);
  return VersionOf(*record);
}

absl::Status Store::CheckPut(std::string_view name, const PutOptions& options) {
  TD_RETURN_IF_ERROR(CheckStoredName(name));
  if (options.ttl <= absl::ZeroDuration()) {
    return Error(Reason::kInvalidValue, "the time to live must be positive");
  }
  const absl::MutexLock lock(mu_);
  const Record* record = Find(name);
  TD_RETURN_IF_ERROR(
      CheckVersion(options.expected_version, record != nullptr ? record->version : 0));
  return record != nullptr ? CheckUnlocked(record->content) : absl::OkStatus();
}

// In the writes below, what is replaced goes to a variable declared before the lock, so that its
// memory is freed after the lock is released.

absl::StatusOr<uint64_t> Store::Put(std::string_view name, TensorDict content,
                                    const PutOptions& options) {
  content.Unlock();
  Record record{.content = std::move(content)};
  const WriteTurn turn(*this, name);
  TD_RETURN_IF_ERROR(CheckPut(name, options));
  const absl::MutexLock lock(mu_);
  record.version = ++last_version_;
  record.expires = options_.clock() + options.ttl;
  std::swap(records_[name], record);
  return last_version_;
}

absl::StatusOr<uint64_t> Store::Update(std::string_view name,
                                       std::optional<uint64_t> expected_version,
                                       absl::FunctionRef<absl::Status(TensorDict&)> change) {
  const WriteTurn turn(*this, name);
  TD_ASSIGN_OR_RETURN(Version version, Read(name));
  TD_RETURN_IF_ERROR(CheckVersion(expected_version, version.number));
  TD_RETURN_IF_ERROR(change(version.content));
  const absl::MutexLock lock(mu_);
  Record* record = Find(name);
  if (record == nullptr) return NameNotFound(name);
  std::swap(record->content, version.content);
  return record->version = ++last_version_;
}

absl::StatusOr<bool> Store::SetLocked(std::string_view name, bool locked) {
  const WriteTurn turn(*this, name);
  const absl::MutexLock lock(mu_);
  Record* record = Find(name);
  if (record == nullptr) return NameNotFound(name);
  const bool was_locked = record->content.is_locked();
  locked ? record->content.Lock() : record->content.Unlock();
  return was_locked;
}

absl::Status Store::Delete(std::string_view name, std::optional<uint64_t> expected_version) {
  Record removed;
  const WriteTurn turn(*this, name);
  const absl::MutexLock lock(mu_);
  Record* record = Find(name);
  if (record == nullptr) return NameNotFound(name);
  TD_RETURN_IF_ERROR(CheckVersion(expected_version, record->version));
  std::swap(*record, removed);
  records_.erase(name);
  return absl::OkStatus();
}

std::vector<std::pair<std::string, Version>> Store::List(std::string_view after, size_t limit) {
  std::vector<std::pair<std::string, Version>> page;
  const absl::MutexLock lock(mu_);
  const absl::Time now = options_.clock();
  for (auto next = records_.upper_bound(after); next != records_.end() && page.size() < limit;) {
    if (IsResult(next->first)) {
      next = records_.lower_bound(kAfterResults);
      continue;
    }
    if (next->second.expires > now) page.emplace_back(next->first, VersionOf(next->second));
    ++next;
  }
  return page;
}

std::string Store::AddResult(TensorDict content, uint64_t version) {
  content.Unlock();
  std::string name = NewResultName();
  const absl::MutexLock lock(mu_);
  records_[name] = {std::move(content), version, options_.clock() + options_.result_ttl};
  return name;
}

void Store::Renew(std::string_view name) {
  const absl::MutexLock lock(mu_);
  Find(name);
}

void Store::Release(std::string_view name) {
  if (IsResult(name)) Delete(name, std::nullopt).IgnoreError();
}

void Store::RemoveExpired() {
  std::vector<TensorDict> removed;
  const absl::MutexLock lock(mu_);
  const absl::Time now = options_.clock();
  absl::erase_if(records_, [&](const auto& named) {
    if (named.second.expires <= now) removed.push_back(named.second.content);
    return named.second.expires <= now;
  });
}

Store::Counts Store::Count() {
  Counts counts;
  const absl::MutexLock lock(mu_);
  const absl::Time now = options_.clock();
  for (const auto& [name, record] : records_) {
    if (record.expires > now) ++(IsResult(name) ? counts.results : counts.names);
  }
  return counts;
}

}  // namespace tdserve
