#include "server/store/store.h"

#include <utility>

#include <absl/time/clock.h>

#include "core/base/check.h"
#include "core/base/limits.h"
#include "core/base/names.h"
#include "core/base/shape.h"
#include "core/model/node.h"

namespace tdserve {
namespace {

constexpr std::string_view kAfterResults = "\x7f";

absl::Status NameNotFound(std::string_view name) {
  return Error(Reason::kNameNotFound,
               IsResult(name) ? "this result has expired or was released" : "no such tensordict");
}

bool Meets(const Store::Condition& condition, uint64_t version, int64_t rows) {
  return version > condition.newer_than && rows >= condition.min_rows;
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
  if (IsResult(name)) SetExpiry(found->second, now + options_.result_ttl);
  return &found->second;
}

Store::Record* Store::FindToRead(std::string_view name) {
  Record* record = Find(name);
  for (; record != nullptr && record->is_being_overwritten; record = Find(name))
    write_ended_.Wait(&mu_);
  return record;
}

void Store::SetExpiry(Record& record, absl::Time expires) {
  record.expires = expires;
  no_expiry_before_ = std::min(no_expiry_before_, expires);
}

Version Store::VersionOf(const Record& record) {
  TD_DCHECK(!record.is_being_overwritten) << "nobody copies a table that is written in place";
  return {record.content, record.version, record.locked, record.expires};
}

absl::Status Store::CheckRoomForName(std::string_view name) {
  if (records_.contains(name)) return absl::OkStatus();
  return CheckLimit(&Limits::max_names, std::ssize(records_) - result_count_ + 1, "names");
}

absl::Status Store::CheckRoomForResults(int64_t count) {
  const absl::MutexLock lock(mu_);
  return count == 0 ? absl::OkStatus()
                    : CheckLimit(&Limits::max_results, result_count_ + count, "results");
}

absl::StatusOr<Version> Store::Read(std::string_view name) {
  const absl::MutexLock lock(mu_);
  const Record* record = FindToRead(name);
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
  return record != nullptr && record->locked ? LockedError() : CheckRoomForName(name);
}

absl::StatusOr<Store::Record*> Store::FindToUpdate(std::string_view name, Change change,
                                                   std::optional<uint64_t> expected_version) {
  Record* record = Find(name);
  if (record == nullptr) {
    if (change != Change::kAppend || IsResult(name)) return NameNotFound(name);
    TD_RETURN_IF_ERROR(CheckStoredName(name));
    TD_RETURN_IF_ERROR(CheckRoomForName(name));
  }
  TD_RETURN_IF_ERROR(CheckVersion(expected_version, record != nullptr ? record->version : 0));
  if (record != nullptr && record->locked && change != Change::kOverwriteRows) return LockedError();
  return record;
}

absl::StatusOr<std::optional<c10::Device>> Store::CheckUpdate(
    std::string_view name, Change change, std::optional<uint64_t> expected_version) {
  const absl::MutexLock lock(mu_);
  TD_ASSIGN_OR_RETURN(const Record* record, FindToUpdate(name, change, expected_version));
  if (record == nullptr) return std::nullopt;
  return record->is_being_overwritten ? record->device_meanwhile : record->content.device();
}

uint64_t Store::Commit(std::string_view name, Record& record) {
  record.version = ++last_version_;
  Wake(name, record);
  return record.version;
}

void Store::Wake(std::string_view name, const Record& record) {
  const auto found = waiting_.find(name);
  if (found == waiting_.end()) return;
  const int64_t rows = record.content.rows();
  int64_t untaken = rows;
  auto& waiters = found->second;
  for (auto next = waiters.begin(); next != waiters.end();) {
    auto& [condition, waiter] = next->second;
    const bool met = Meets(condition, record.version, condition.takes_rows ? untaken : rows);
    if (met && condition.takes_rows) untaken -= condition.min_rows;
    if (met) std::move(waiter)(VersionOf(record));
    next = met ? waiters.erase(next) : std::next(next);
  }
  if (waiters.empty()) waiting_.erase(found);
}

uint64_t Store::Await(std::string_view name, Condition condition, Waiter waiter) {
  const absl::MutexLock lock(mu_);
  const Record* record = FindToRead(name);
  ++last_wait_id_;
  if (record != nullptr && Meets(condition, record->version, record->content.rows())) {
    std::move(waiter)(VersionOf(*record));
  } else {
    waiting_[name].emplace(last_wait_id_, Waiting{condition, std::move(waiter)});
  }
  return last_wait_id_;
}

void Store::PassOn(std::string_view name) {
  const absl::MutexLock lock(mu_);
  if (const Record* record = FindToRead(name)) Wake(name, *record);
}

bool Store::CancelWait(std::string_view name, uint64_t id) {
  const absl::MutexLock lock(mu_);
  const auto found = waiting_.find(name);
  if (found == waiting_.end() || found->second.erase(id) == 0) return false;
  if (found->second.empty()) waiting_.erase(found);
  return true;
}

// In the writes below, what is replaced goes to a variable declared before the lock, so that its
// memory is freed after the lock is released.

absl::StatusOr<uint64_t> Store::Put(std::string_view name, const Table& content,
                                    const PutOptions& options) {
  Record record;
  TD_ASSIGN_OR_RETURN(record.content, content.Share());
  const WriteTurn turn(*this, name);
  TD_RETURN_IF_ERROR(CheckPut(name, options));
  const absl::MutexLock lock(mu_);
  TD_RETURN_IF_ERROR(CheckRoomForName(name));
  if (const Record* old = Find(name); old != nullptr && !options.keep_ids) {
    const int64_t next_id = old->content.first_id().value_or(0) + old->content.rows();
    // Ids start again rather than overflow, which only empty rows by the quadrillion can cause.
    if (CountElements({next_id}).ok())
      record.content.set_first_id(std::max(record.content.first_id().value_or(0), next_id));
  }
  SetExpiry(record, options_.clock() + options.ttl);
  Record& stored = records_[name];
  std::swap(stored, record);
  return Commit(name, stored);
}

absl::StatusOr<uint64_t> Store::Update(std::string_view name, Change change,
                                       std::optional<uint64_t> expected_version,
                                       absl::FunctionRef<absl::Status(Table&)> edit) {
  Record edited;
  const WriteTurn turn(*this, name);
  bool is_new = false;
  {
    const absl::MutexLock lock(mu_);
    while (change == Change::kOverwriteRows && snapshot_is_waiting_) write_ended_.Wait(&mu_);
    TD_ASSIGN_OR_RETURN(Record * record, FindToUpdate(name, change, expected_version));
    is_new = record == nullptr;
    if (!is_new) {
      edited.content = record->content;
      if (change == Change::kOverwriteRows) {
        record->is_being_overwritten = true;
        record->device_meanwhile = std::exchange(record->content, {}).device();
        ++overwrite_count_;
      }
    }
  }
  const absl::Status status = CatchErrors([&] { return edit(edited.content); });
  if (!status.ok() && change != Change::kOverwriteRows) return status;

  const absl::MutexLock lock(mu_);
  if (is_new) TD_RETURN_IF_ERROR(CheckRoomForName(name));
  Record& record = records_[name];  // Nothing removes a name that is being written.
  if (is_new) {
    std::swap(record, edited);
  } else {
    std::swap(record.content, edited.content);
    if (std::exchange(record.is_being_overwritten, false)) --overwrite_count_;
  }
  TD_RETURN_IF_ERROR(status);
  return Commit(name, record);
}

absl::StatusOr<bool> Store::SetLocked(std::string_view name, bool locked) {
  const WriteTurn turn(*this, name);
  const absl::MutexLock lock(mu_);
  Record* record = Find(name);
  if (record == nullptr) return NameNotFound(name);
  return std::exchange(record->locked, locked);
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
  if (IsResult(name)) --result_count_;
  return absl::OkStatus();
}

NamedVersions Store::List(std::string_view after, size_t limit) {
  NamedVersions page;
  const absl::MutexLock lock(mu_);
  for (auto next = records_.upper_bound(after); next != records_.end() && page.size() < limit;) {
    if (IsResult(next->first)) {
      next = records_.lower_bound(kAfterResults);
      continue;
    }
    const std::string name = next->first;
    if (const Record* record = FindToRead(name)) page.emplace_back(name, VersionOf(*record));
    next = records_.upper_bound(name);  // The lock may have been let go of.
  }
  return page;
}

Store::Snapshot Store::TakeSnapshot() {
  const absl::MutexLock one_at_a_time(snapshot_mu_);
  const absl::MutexLock lock(mu_);
  snapshot_is_waiting_ = true;
  while (overwrite_count_ > 0) write_ended_.Wait(&mu_);
  snapshot_is_waiting_ = false;
  write_ended_.SignalAll();

  Snapshot snapshot{.last_version = last_version_};
  const absl::Time now = options_.clock();
  for (const auto& [name, record] : records_) {
    if (!IsResult(name) && record.expires > now)
      snapshot.names.emplace_back(name, VersionOf(record));
  }
  return snapshot;
}

void Store::WithoutSnapshots(absl::FunctionRef<void()> writes) {
  const absl::MutexLock one_at_a_time(snapshot_mu_);
  writes();
}

void Store::Restore(Snapshot snapshot) {
  const absl::MutexLock lock(mu_);
  last_version_ = std::max(last_version_, snapshot.last_version);
  for (auto& [name, version] : snapshot.names) {
    Record& record = records_[name];
    record = {
        .content = std::move(version.content), .version = version.number, .locked = version.locked};
    SetExpiry(record, version.expires);
  }
}

absl::StatusOr<std::string> Store::AddResult(const Table& content, uint64_t version,
                                             absl::Duration unused_for) {
  TD_ASSIGN_OR_RETURN(Table shared, content.Share());
  std::string name = absl::StrCat(kResultPrefix, RandomId());
  const absl::MutexLock lock(mu_);
  Record& record = records_[name] = {std::move(shared), version};
  SetExpiry(record, options_.clock() + std::max(options_.result_ttl, unused_for));
  ++result_count_;
  return name;
}

std::vector<Table> Store::Results() {
  std::vector<Table> results;
  const absl::MutexLock lock(mu_);
  for (auto next = records_.lower_bound(kResultPrefix);
       next != records_.end() && IsResult(next->first); ++next)
    results.push_back(next->second.content);
  return results;
}

void Store::Renew(std::string_view name) {
  const absl::MutexLock lock(mu_);
  Find(name);
}

void Store::Release(std::string_view name) {
  Record removed;
  const absl::MutexLock lock(mu_);
  Record* record = IsResult(name) ? Find(name) : nullptr;
  if (record == nullptr) return;
  // Its writer still needs the record. It is absent from now on, and RemoveExpired frees it.
  if (being_written_.contains(name)) return SetExpiry(*record, absl::InfinitePast());
  std::swap(*record, removed);
  records_.erase(name);
  --result_count_;
}

void Store::RemoveExpired() {
  std::vector<Table> removed;
  const absl::MutexLock lock(mu_);
  const absl::Time now = options_.clock();
  if (now < no_expiry_before_) return;
  no_expiry_before_ = absl::InfiniteFuture();
  for (auto next = records_.begin(); next != records_.end();) {
    auto& [name, record] = *next;
    if (record.expires > now || being_written_.contains(name)) {
      SetExpiry(record, record.expires);
      ++next;
      continue;
    }
    removed.push_back(std::move(record.content));
    if (IsResult(name)) --result_count_;
    next = records_.erase(next);
  }
}

Store::Counts Store::Count() {
  const absl::MutexLock lock(mu_);
  Counts counts{.names = std::ssize(records_) - result_count_, .results = result_count_};
  for (const auto& [name, waiters] : waiting_) counts.waiters += std::ssize(waiters);
  return counts;
}

}  // namespace tdserve
