// Handing rows out, and getting them back.

#include <algorithm>

#include "core/base/check.h"
#include "core/queue/queue.h"

namespace tdserve {
namespace {

// A batch is kept until every rank has finished its share, which one that has left never does.
constexpr size_t kMaxOpenSteps = 64;

bool HasExpired(const Queue::Terms& terms, absl::Time now) {
  return now >= terms.held_until || absl::ToUnixMicros(now) >= *terms.end;
}

}  // namespace

void Queue::AddLease(const Leased& lease) {
  for (const RowId id : lease.rows) {
    if (store_.Find(id) == nullptr) continue;  // Only a restored lease has such rows.
    QueueRow& row = *store_.Find(id);
    TD_DCHECK(row.progress[lease.consumer].stage == Progress::kPending) << "a row has one lease";
    ++row.progress[lease.consumer].deliveries;
    SetStage(lease.consumer, id, row, Progress::kLeased);
  }
  leases_.emplace(lease.terms.id, lease);
}

void Queue::Lease(const Taker& taker, Picked picked, Terms terms) {
  const std::optional<WorkQuery::Part>& part = taker.query.part;
  if (part) {
    auto& batches = consumers_[taker.consumer].batches;
    if (!batches.contains(part->step) && batches.size() == kMaxOpenSteps)
      batches.erase(batches.begin());
    if (!picked.shares.empty()) batches[part->step] = {taker.count, taker.shape};
    std::vector<Share>& shares = batches[part->step].shares;
    const auto reserved_until = std::make_shared<const LeaseEnd>(terms.end->load());
    for (std::vector<Unit>& dealt : picked.shares) {
      const int64_t rank = std::ssize(shares);
      Share& share = shares.emplace_back(Share{std::move(dealt)});
      if (rank == part->rank) continue;
      share.lease_id = absl::StrCat(terms.id, "/", rank);
      AddLease({.terms = {share.lease_id, reserved_until, terms.held_until},
                .consumer = taker.consumer,
                .rows = RowsOf(share.units),
                .is_reservation = true});
    }
    Share& own = shares[part->rank];
    if (const auto reservation = leases_.extract(own.lease_id))
      End(reservation.mapped(), Ending::kRelease);
    own.units = std::move(picked.units);
    own.lease_id = terms.id;
    own.is_done = false;
  }
  AddLease({std::move(terms), taker.consumer, std::move(picked.rows), part});
  Refile();
}

absl::StatusOr<std::vector<RowId>> Queue::RowsOfLease(std::string_view id, absl::Time now) const {
  const auto found = leases_.find(id);
  if (found != leases_.end() && !found->second.is_reservation &&
      !HasExpired(found->second.terms, now))
    return found->second.rows;
  return Error(Reason::kLeaseLost,
               "the lease has ended: it was not renewed in time, passed its max_hold, was given "
               "back already, or the server has restarted");
}

void Queue::End(const Leased& lease, Ending ending) {
  for (const RowId id : lease.rows) {
    QueueRow* row = store_.Find(id);
    if (row == nullptr) continue;
    int32_t& deliveries = row->progress[lease.consumer].deliveries;
    if (lease.is_reservation || ending == Ending::kUndelivered) --deliveries;
    const bool is_spent = deliveries >= settings_.max_deliveries;
    Progress::Stage stage =
        ending == Ending::kReject || is_spent ? Progress::kFailed : Progress::kPending;
    if (ending == Ending::kAcknowledge) stage = Progress::kDone;
    SetStage(lease.consumer, id, *row, stage);
    if (std::ranges::count(row->progress, Progress::kDone, &Progress::stage) ==
        std::ssize(consumers_)) {
      Unlist(id, *row);
      store_.Remove(id);
    }
  }
  if (!lease.part || ending == Ending::kRelease || ending == Ending::kUndelivered) return;
  auto& batches = consumers_[lease.consumer].batches;
  const auto batch = batches.find(lease.part->step);
  if (batch == batches.end()) return;
  for (Share& share : batch->second.shares) share.is_done |= share.lease_id == lease.terms.id;
  if (std::ranges::all_of(batch->second.shares, &Share::is_done)) batches.erase(batch);
}

void Queue::EndLease(std::string_view id, Ending ending) {
  End(leases_.extract(id).mapped(), ending);
  Refile();
}

bool Queue::HasExpiredLease(absl::Time now) const {
  return std::ranges::any_of(leases_,
                             [&](const auto& one) { return HasExpired(one.second.terms, now); });
}

bool Queue::EndExpiredReservations(absl::Time now) {
  const size_t count = absl::erase_if(leases_, [&](const auto& one) {
    if (!one.second.is_reservation || !HasExpired(one.second.terms, now)) return false;
    End(one.second, Ending::kRelease);
    return true;
  });
  Refile();
  return count > 0;
}

Queue::Held Queue::HeldBy(std::string_view id) const {
  const Leased& lease = leases_.at(id);
  return {lease.terms.id, lease.consumer, lease.rows};
}

std::vector<std::string> Queue::ListExpired(absl::Time now) const {
  std::vector<std::string> expired;
  for (const auto& [id, lease] : leases_) {
    if (!lease.is_reservation && HasExpired(lease.terms, now)) expired.push_back(id);
  }
  return expired;
}

absl::Status Queue::RestoreLease(Held held) {
  absl::flat_hash_set<RowId> seen;
  const auto is_free = [&](RowId id) {
    const QueueRow* row = store_.Find(id);
    return seen.insert(id).second &&
           (row == nullptr || row->progress[held.consumer].stage == Progress::kPending);
  };
  if (held.consumer >= consumers_.size() || leases_.contains(held.lease_id) ||
      !std::ranges::all_of(held.rows, is_free))
    return Malformed("its lease does not fit the queue");
  AddLease({{std::move(held.lease_id), std::make_shared<const LeaseEnd>(INT64_MAX),
             absl::InfiniteFuture()},
            held.consumer,
            std::move(held.rows)});
  Refile();
  return absl::OkStatus();
}

}  // namespace tdserve
