#pragma once

#include <memory>
#include <string>

#include "server/handlers/messages.h"

// What the handlers of queues share.

namespace tdserve::handlers {

// One queue, for the length of a call that has its name's turn whenever it changes it.
class OpenedQueue {
 public:
  // kNameNotFound, or kWrongType for a tensordict.
  static absl::StatusOr<OpenedQueue> Open(const Context& context, std::string name);

  LiveQueue* operator->() const { return queue_.get(); }
  Store& store() const { return *store_; }
  absl::Time Now() const { return store_->Now(); }

  // kNameNotFound if the queue has been deleted, as it may be while a call uploads or waits.
  absl::StatusOr<uint64_t> VersionNumber() const;
  absl::Status CheckStillThere() const { return VersionNumber().status(); }

  // Has the calls that wait tried again, although no row has changed.
  void WakeWaiters() const { store_->waitlists().NoteChange(name_); }

  // Logs a change, applies it, and has the calls that wait for one tried again. Returns the new
  // version. A change that ends a lease names it.
  absl::StatusOr<uint64_t> Commit(absl::FunctionRef<void(Queue&)> change,
                                  std::string_view lease = {}) const;
  // Likewise without the log, for a change that a restart undoes.
  void CommitUnlogged(absl::FunctionRef<void(Queue&)> change) const;

  // Offers the rows of leases that have run out again. One whose end the log refuses stays for now.
  void EndExpiredLeases() const;

 private:
  OpenedQueue(const Context& context, std::string name, std::shared_ptr<LiveQueue> queue)
      : store_(&context.store),
        journal_(context.checkpointer.journal()),
        name_(std::move(name)),
        queue_(std::move(queue)) {}

  void Compact() const;

  Store* store_;
  Journal* journal_;  // Null without a log.
  std::string name_;
  std::shared_ptr<LiveQueue> queue_;
};

// An uploaded value as columns of `row_count` rows or, if that is unset, of its own.
absl::StatusOr<Incoming> IncomingOf(const OpenedQueue& queue, const Value& value,
                                    std::optional<int64_t> row_count, const InferredKeys& inferred);

}  // namespace tdserve::handlers
