#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "tdserve/client.h"

namespace tdserve {

struct SmallCall;

// A call in a Pipeline. It is cheap to copy, and may outlive the pipeline.
template <typename T>
class PendingCall {
 public:
  // The call's outcome. Until Pipeline::Run has made the call, it is FAILED_PRECONDITION.
  const absl::StatusOr<T>& result() const { return *result_; }

 private:
  friend class Pipeline;

  std::shared_ptr<absl::StatusOr<T>> result_ = std::make_shared<absl::StatusOr<T>>(NotRun());

  static const absl::Status& NotRun() {
    static const auto* const status =
        new absl::Status(absl::FailedPreconditionError("the pipeline has not been run"));
    return *status;
  }
};

// Collects small calls, and sends many in each round trip.
//
//   tdserve::Pipeline calls(client);
//   calls.Append("log", row);
//   auto reward = calls.Get(client["batch"], "reward");
//   if (absl::Status status = calls.Run(); !status.ok()) return status;
//   Use(*reward.result());
//
// The calls to one server run in order. Each is atomic and applies once, but a pipeline is no
// transaction: a call that fails does not stop the rest, and other clients' calls may come between.
//
// Each method means what its namesake in Client or RemoteTensorDict does, and fails as that does.
// The `call` of its options is not used, since Run has one for all. Data is copied when its call is
// added, and the call fails with kLimitExceeded if that has more than 2 MiB or 4,096 entries.
// Downloads go to the host. A Pipeline is for one thread.
class Pipeline {
 public:
  explicit Pipeline(Client client);
  // Calls that have not been run are dropped.
  ~Pipeline();
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  PendingCall<Value> Get(const RemoteTensorDict& source, const NestedKey& key,
                         const GetOptions& options = {});
  PendingCall<TensorDict> Fetch(const RemoteTensorDict& source);

  // The result of these two is the name's new version.
  PendingCall<uint64_t> Put(std::string_view name, const TensorDict& td,
                            const PutOptions& options = {});
  PendingCall<uint64_t> Set(std::string_view name, const NestedKey& key, const Value& value,
                            const WriteOptions& write = {});

  PendingCall<Appended> Append(std::string_view name, const TensorDict& td,
                               const AppendOptions& options = {});
  PendingCall<std::monostate> Delete(std::string_view name, const WriteOptions& write = {});

  // Makes the calls that have been added since the last Run, and returns the status of the first
  // that failed. If a server cannot be reached, or `call` ends the run, its later calls fail
  // unsent.
  absl::Status Run(const CallOptions& call = {});

 private:
  Client client_;
  std::vector<std::unique_ptr<SmallCall>> calls_;
};

}  // namespace tdserve
