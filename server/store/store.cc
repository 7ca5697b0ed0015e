#include "server/store/store.h"

#include <algorithm>
#include <array>
#include <utility>

#include <absl/container/inlined_vector.h>
#include <absl/time/clock.h>

#include "core/base/limits.h"
#include "core/base/names.h"
#include "core/base/shape.h"
#include "core/base/text.h"
#include "core/model/node.h"
#include "server/store/write_turn.h"

namespace tdserve {
namespace {

constexpr std::string_view kAfterResults = "\x7f";

// Follows the prefix of results in the name of one that is a lease.
constexpr std::string_view kLeaseMark = "work-";

absl::Status NameNotFound(std::string_view name) {
  if (IsResult(name) && name.substr(kResultPrefix.size()).starts_with(kLeaseMark))
    return Error(Reason::kLeaseLost,
                 "the lease has ended: it was not renewed in time, or the server has restarted");
  return Error(Reason::kNameNotFound,
               IsResult(name) ? "this result has expired or was released" : "no such tensordict");
}

absl::Status IsAQueue() {
  return Error(Reason::kWrongType, "it is a queue, and this call needs a tensordict");
}

absl::Status HoldsWeights() {
  return Error(Reason::kWrongType, "it holds published weights, which only publish can change");
}

bool Meets(const Store::Condition& condition, uint64_t version, int64_t rows) {
  return version > condition.newer_than && rows >= condition.min_rows;
}

Store::Options WithClock(Store::Options options) {
  if (!options.clock) options.clock = absl::Now;
  return options;
}

}  // namespace

std::shared_ptr<const NameMetadata> NameMetadata::Of(std::map<std::string, std::string> items) {
  constexpr size_t kItemBytes = 128;
  if (items.empty()) return nullptr;
  auto metadata = std::make_shared<NameMetadata>(std::move(items));
  for (const auto& [key, text] : metadata->items)
    metadata->charge.Add(static_cast<int64_t>(kItemBytes + key.size() + text.size()));
  return metadata;
}

bool MarksWeights(const std::shared_ptr<const NameMetadata>& metadata) {
  return metadata != nullptr && metadata->items.contains("tdserve.weights");
}

absl::Status CheckVersion(std::optional<uint64_t> expected, uint64_t actual) {
  if (!expected || *expected == actual) return absl::OkStatus();
  const auto describe = [](uint64_t version) {
    return version == 0 ? std::string("no such name") : absl::StrCat("version ", version);
  };
  return Error(Reason::kVersionConflict, "expected ", describe(*expected), ", found ",
               describe(actual));
}

absl::Status CheckDurable(std::optional<bool> durable, const Version& version) {
  if (durable.value_or(version.is_durable) == version.is_durable) return absl::OkStatus();
  return Error(Reason::kInvalidValue, "it exists, and is ", version.is_durable ? "" : "not ",
               "durable");
}

// Starting from the clock keeps versions from repeating after a restart.
Store::Store(Options options)
    : options_(WithClock(std::move(options))),
      last_version_(absl::ToUnixMicros(options_.clock())) {}

Store::Record* Store::Find(std::string_view name) {
  const auto found = records_.find(name);
  const absl::Time now = options_.clock();
  if (found == records_.end() || (found->second.expires <= now && !is_redoing_)) return nullptr;
  if (IsResult(name)) SetExpiry(found->second, now + found->second.ttl);
  return &found->second;
}

void Store::SetExpiry(Record& record, absl::Time expires) {
  record.expires = expires;
  if (record.lease_end != nullptr) *record.lease_end = absl::ToUnixMicros(expires);
  no_expiry_before_ = std::min(no_expiry_before_, expires);
}

Version Store::VersionOf(const Record& record) {
  return {record.content,  record.version, record.locked, record.expires,
          record.metadata, record.queue,   record.replay, record.is_durable};
}

Store::Record Store::RecordOf(Version version) {
  return {std::move(version.content),
          version.number,
          version.expires,
          version.locked,
          std::move(version.metadata),
          std::move(version.queue),
          std::move(version.replay),
          version.is_durable};
}

Store::Record Store::Install(std::string_view name, Record record) {
  if (record.replay != nullptr) replay_names_.emplace(name);
  if (record.queue != nullptr) queue_names_.emplace(name);
  SetExpiry(record, record.expires);
  return std::exchange(records_[name], std::move(record));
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
  const Record* record = Find(name);
  if (record == nullptr) return NameNotFound(name);
  if (record->queue != nullptr) return IsAQueue();
  return VersionOf(*record);
}

absl::StatusOr<Version> Store::ReadQueue(std::string_view name) {
  const absl::MutexLock lock(mu_);
  const Record* record = Find(name);
  if (record == nullptr) return Error(Reason::kNameNotFound, "no such queue");
  if (record->queue == nullptr)
    return Error(Reason::kWrongType, "it is a tensordict, and not a queue");
  return VersionOf(*record);
}

NamedVersions Store::ListQueues() {
  NamedVersions queues;
  const absl::MutexLock lock(mu_);
  for (const std::string& name : queue_names_)
    queues.emplace_back(name, VersionOf(records_.at(name)));
  return queues;
}

absl::Status Store::AddQueue(std::string_view name, std::shared_ptr<LiveQueue> queue,
                             bool is_durable) {
  Record expired;
  const WriteTurn turn(*this, {name});
  const auto record = [&](uint64_t version) {
    return is_durable
               ? CommitRecorder::Record({.name = name, .version = version, .new_names = {name}})
               : absl::OkStatus();
  };
  TD_ASSIGN_OR_RETURN(const uint64_t version, Admit({name}, record));
  const absl::MutexLock lock(mu_);
  expired =
      Install(name, {.version = version, .queue = std::move(queue), .is_durable = is_durable});
  return absl::OkStatus();
}

void Store::NoteQueueChange(std::string_view name, std::optional<uint64_t> version) {
  waitlists_.NoteChange(name);
  const absl::MutexLock lock(mu_);
  records_.at(name).version = version ? *version : ++last_version_;
}

absl::Status Store::CheckPut(std::string_view name, const PutOptions& options) {
  TD_RETURN_IF_ERROR(CheckStoredName(name));
  if (options.ttl <= absl::ZeroDuration()) {
    return Error(Reason::kInvalidValue, "the time to live must be positive");
  }
  const absl::MutexLock lock(mu_);
  const Record* record = Find(name);
  if (record != nullptr && record->queue != nullptr) return IsAQueue();
  if (record != nullptr && MarksWeights(record->metadata) && !MarksWeights(options.metadata))
    return HoldsWeights();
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
  } else if (record->queue != nullptr) {
    return IsAQueue();
  } else if (MarksWeights(record->metadata)) {
    return HoldsWeights();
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
  return record->content.device();
}

void Store::Wake(std::string_view name, const Record& record) {
  const auto found = waiting_.find(name);
  if (found == waiting_.end() || record.queue != nullptr) return;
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
  const Record* record = Find(name);
  ++last_wait_id_;
  if (record != nullptr && record->queue == nullptr &&
      Meets(condition, record->version, record->content.rows())) {
    std::move(waiter)(VersionOf(*record));
  } else {
    waiting_[name].emplace(last_wait_id_, Waiting{condition, std::move(waiter)});
  }
  return last_wait_id_;
}

std::string Store::DescribeShortfall(std::string_view name, const Condition& condition) {
  const absl::StatusOr<Version> version = Read(name);
  if (!version.ok()) return std::string(version.status().message());
  if (version->number <= condition.newer_than)
    return absl::StrCat("it is at version ", version->number);
  const int64_t rows = version->content.rows();
  if (rows >= condition.min_rows) return "other calls were ahead of this one";
  return absl::StrCat("it has ", rows, " of ", condition.min_rows, " rows");
}

void Store::PassOn(std::string_view name) {
  const absl::MutexLock lock(mu_);
  if (const Record* record = Find(name)) Wake(name, *record);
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

absl::StatusOr<uint64_t> Store::Commit(absl::Span<PreparedWrite> writes) {
  std::vector<Table> replaced;
  replaced.reserve(writes.size());
  std::vector<std::shared_ptr<LiveReplay>> ended;
  absl::InlinedVector<std::string_view, 2> names;
  for (const PreparedWrite& write : writes) names.push_back(write.name);
  TD_ASSIGN_OR_RETURN(const uint64_t first_version,
                      Admit(names, [&](uint64_t first) { return RecordWrites(writes, first); }));
  uint64_t version = first_version;
  const absl::MutexLock lock(mu_);
  for (PreparedWrite& write : writes) {
    Record& record = records_[write.name];  // Nothing removes a name that is being written.
    replaced.push_back(std::exchange(record.content, std::move(write.content)));
    record.version = version++;
    if (record.replay != nullptr) waitlists_.NoteChange(write.name);
    if (write.replaces_until) {
      if (replay_names_.erase(write.name) > 0)
        ended.push_back(std::exchange(record.replay, nullptr));
      record.locked = false;
      record.is_durable = write.is_durable;
      record.metadata = std::move(write.metadata);
      SetExpiry(record, *write.replaces_until);
    }
    Wake(write.name, record);
  }
  return first_version;
}

// Each step's table replaces the last at the same version, since its rows are the same.
void Store::Compact(std::string_view name) {
  for (bool may_free_more = true; may_free_more;) {
    Table table;
    {
      const absl::MutexLock lock(mu_);
      table = records_[name].content;
    }
    const absl::StatusOr<bool> step =
        CatchErrors([&]() -> absl::StatusOr<bool> { return table.Compact(); });
    if (!step.ok() || table.is_whole()) return;
    may_free_more = *step;
    const absl::MutexLock lock(mu_);
    std::swap(records_[name].content, table);
  }
}

absl::StatusOr<uint64_t> Store::Put(std::string_view name, const Table& content,
                                    const PutOptions& options) {
  const WriteTurn turn(*this, {name});
  TD_RETURN_IF_ERROR(CheckPut(name, options));
  using Source = CommitRecorder::Source;
  PreparedWrite write{.name = name,
                      .content = content.Share(),
                      .replaces_until = options.expires.value_or(options_.clock() + options.ttl),
                      .metadata = options.metadata,
                      .is_durable = options.is_durable,
                      .source = Source::kContent};
  if (const absl::StatusOr<Version> old = Read(name); old.ok()) {
    if (old->is_durable && options.is_own_content) write.source = Source::kOwnContent;
    if (old->is_durable && !options.is_durable) write.source = Source::kRemoval;
    const int64_t next_id = old->content.next_id();
    // Ids start again rather than overflow, which only empty rows by the quadrillion can cause.
    if (CountElements({next_id}).ok())
      write.content.set_ids({.first = std::max(content.ids().value_or(RowIds()).first, next_id)});
  }
  return Commit({&write, 1});
}

absl::StatusOr<Store::PreparedWrite> Store::StartUpdate(std::string_view name, Change change,
                                                        std::optional<uint64_t> expected_version) {
  const absl::MutexLock lock(mu_);
  TD_ASSIGN_OR_RETURN(const Record* record, FindToUpdate(name, change, expected_version));
  if (record == nullptr) return PreparedWrite{name, Table(), absl::InfiniteFuture()};
  return PreparedWrite{.name = name,
                       .content = record->content,
                       .replay = record->replay,
                       .is_durable = record->is_durable,
                       .source = change == Change::kWriteBack ? CommitRecorder::Source::kContent
                                                              : CommitRecorder::Source::kRequest};
}

absl::StatusOr<uint64_t> Store::Update(std::string_view name, Change change,
                                       std::optional<uint64_t> expected_version,
                                       absl::FunctionRef<absl::Status(Table&)> edit,
                                       absl::Span<const double> priorities) {
  const WriteTurn turn(*this, {name});
  TD_ASSIGN_OR_RETURN(PreparedWrite write, StartUpdate(name, change, expected_version));
  TD_RETURN_IF_ERROR(CatchErrors([&] { return edit(write.content); }));
  TD_ASSIGN_OR_RETURN(const uint64_t version, CommitEdited({&write, 1}, priorities));
  Compact(name);
  return version;
}

absl::StatusOr<uint64_t> Store::Move(std::string_view from, std::string_view to,
                                     absl::FunctionRef<absl::StatusOr<Table>(Table&)> take) {
  const WriteTurn turn(*this, {from, to});
  TD_RETURN_IF_ERROR(WithContext(CheckPut(to, {}), "saving as " + Quote(to)));
  TD_ASSIGN_OR_RETURN(PreparedWrite left, StartUpdate(from, Change::kKeys, std::nullopt));
  TD_ASSIGN_OR_RETURN(const Table taken, CatchErrors([&] { return take(left.content); }));
  std::array writes = {std::move(left), PreparedWrite{.name = to,
                                                      .content = taken.Share(),
                                                      .replaces_until = absl::InfiniteFuture(),
                                                      .source = CommitRecorder::Source::kContent}};
  TD_ASSIGN_OR_RETURN(const uint64_t version, CommitEdited(absl::MakeSpan(writes), {}));
  Compact(from);
  return version;
}

absl::StatusOr<bool> Store::SetLocked(std::string_view name, bool locked) {
  const WriteTurn turn(*this, {name});
  TD_ASSIGN_OR_RETURN(const Version version, Read(name));
  if (MarksWeights(version.metadata)) return HoldsWeights();
  TD_RETURN_IF_ERROR(RecordChange({.name = name}));
  const absl::MutexLock lock(mu_);
  return std::exchange(records_.at(name).locked, locked);
}

absl::Status Store::Delete(std::string_view name, std::optional<uint64_t> expected_version) {
  Record removed;
  const WriteTurn turn(*this, {name});
  {
    const absl::MutexLock lock(mu_);
    const Record* record = Find(name);
    if (record == nullptr) return NameNotFound(name);
    TD_RETURN_IF_ERROR(CheckVersion(expected_version, record->version));
  }
  TD_RETURN_IF_ERROR(RecordChange({.name = name}));
  const absl::MutexLock lock(mu_);
  std::swap(records_.at(name), removed);
  if (removed.lease_end != nullptr) *removed.lease_end = INT64_MIN;
  records_.erase(name);
  if (queue_names_.erase(name) + replay_names_.erase(name) > 0) waitlists_.NoteChange(name);
  if (IsResult(name)) --result_count_;
  return absl::OkStatus();
}

NamedVersions Store::List(std::string_view after, size_t limit) {
  NamedVersions page;
  const absl::MutexLock lock(mu_);
  const absl::Time now = options_.clock();
  for (auto next = records_.upper_bound(after); next != records_.end() && page.size() < limit;) {
    if (IsResult(next->first)) {
      next = records_.lower_bound(kAfterResults);
      continue;
    }
    const auto& [name, record] = *next++;
    if (record.expires > now) page.emplace_back(name, VersionOf(record));
  }
  return page;
}

absl::StatusOr<std::string> Store::AddResult(const Table& content, uint64_t version,
                                             absl::Duration unused_for) {
  Table shared = content.Share();
  std::string name = absl::StrCat(kResultPrefix, RandomId());
  const absl::MutexLock lock(mu_);
  Record& record = records_[name] = {.content = std::move(shared),
                                     .version = version,
                                     .is_durable = false,
                                     .ttl = options_.result_ttl};
  SetExpiry(record, options_.clock() + std::max(options_.result_ttl, unused_for));
  ++result_count_;
  return name;
}

Store::LeasedResult Store::AddLeasedResult(const Table& content, uint64_t version,
                                           absl::Duration ttl) {
  Record made{.content = content.Share(),
              .version = version,
              .is_durable = false,
              .ttl = ttl,
              .lease_end = std::make_shared<LeaseEnd>()};
  const LeasedResult result{absl::StrCat(kResultPrefix, kLeaseMark, RandomId()), made.lease_end};
  const absl::MutexLock lock(mu_);
  SetExpiry(records_[result.name] = std::move(made), options_.clock() + ttl);
  ++result_count_;
  return result;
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
  if (record->lease_end != nullptr) *record->lease_end = INT64_MIN;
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
  const int64_t blocked = waitlists_.size();
  const absl::MutexLock lock(mu_);
  Counts counts{
      .names = std::ssize(records_) - result_count_, .results = result_count_, .waiters = blocked};
  for (const auto& [name, waiters] : waiting_) counts.waiters += std::ssize(waiters);
  return counts;
}

}  // namespace tdserve
