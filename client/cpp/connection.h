#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include <absl/container/flat_hash_set.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/alarm.h>

#include "client/cpp/credentials.h"
#include "client/cpp/lane_pool.h"
#include "tdserve/v1/admin.grpc.pb.h"
#include "tdserve/v1/queue.grpc.pb.h"
#include "tdserve/v1/replay.grpc.pb.h"
#include "tdserve/v1/service.grpc.pb.h"

namespace tdserve {

using Stub = v1::TensorDictService::Stub;
using QueueStub = v1::QueueService::Stub;
using ReplayStub = v1::ReplayService::Stub;
using AdminStub = v1::AdminService::Stub;

// A channel to one server, and the results that are kept alive through it. Thread-safe.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  // Keeps a result alive until it is destroyed, and then releases it without waiting.
  using Lease = std::shared_ptr<void>;

  // `servers` are all those of the client that makes it, with this one.
  Connection(std::string address, std::vector<std::string> servers, const Credentials& credentials,
             absl::Duration retry_for, Transport transport);

  const std::string& address() const { return address_; }
  const std::vector<std::string>& servers() const { return servers_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  template <typename AnyStub = Stub>
  AnyStub& stub() const {
    return *std::get<std::unique_ptr<AnyStub>>(stubs_);
  }

  LanePool& lanes() { return lanes_; }

  absl::Duration retry_for() const { return retry_for_; }

  // Adds the token, if there is one.
  void Authorize(grpc::ClientContext& context) const;

  // The server instance that was last seen; empty if none.
  std::string instance_id() ABSL_LOCKS_EXCLUDED(mu_);
  void set_instance_id(std::string id) ABSL_LOCKS_EXCLUDED(mu_);

  // For the header `tdserve-caller`: a name that no other call is using, and its next number.
  struct Caller {
    std::string name;
    uint64_t call_number = 0;
  };
  Caller TakeCaller() ABSL_LOCKS_EXCLUDED(mu_);
  void ReturnCaller(Caller caller) ABSL_LOCKS_EXCLUDED(mu_);

  Lease Keep(const v1::Result& result) ABSL_LOCKS_EXCLUDED(mu_);

  // Tells the server, without waiting, that a result has arrived and need not wait for a retry.
  void Acknowledge(const v1::Result& result);

  void WaitForBackground(absl::Duration timeout) ABSL_LOCKS_EXCLUDED(mu_);

  void CountSent(size_t bytes) { sent_bytes_ += static_cast<int64_t>(bytes); }
  void CountReceived(size_t bytes) { received_bytes_ += static_cast<int64_t>(bytes); }
  Traffic traffic() const { return {sent_bytes_, received_bytes_}; }

 private:
  template <typename Response, typename Request, typename Start>
  void CallInBackground(Request request, const Start& start) ABSL_LOCKS_EXCLUDED(mu_);
  void ScheduleRenewal() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Renew() ABSL_LOCKS_EXCLUDED(mu_);
  void SendRenewal(v1::RenewRequest request) ABSL_LOCKS_EXCLUDED(mu_);
  void Release(const std::string& name) ABSL_LOCKS_EXCLUDED(mu_);

  const std::string address_;
  const std::vector<std::string> servers_;
  const std::string authorization_;
  const absl::Duration retry_for_;
  const std::shared_ptr<grpc::Channel> channel_;
  const std::tuple<std::unique_ptr<Stub>, std::unique_ptr<QueueStub>, std::unique_ptr<ReplayStub>,
                   std::unique_ptr<AdminStub>>
      stubs_;
  LanePool lanes_;
  std::atomic<int64_t> sent_bytes_ = 0;
  std::atomic<int64_t> received_bytes_ = 0;

  absl::Mutex mu_;
  absl::flat_hash_set<std::string> kept_ ABSL_GUARDED_BY(mu_);
  std::string instance_id_ ABSL_GUARDED_BY(mu_);
  std::vector<Caller> idle_callers_ ABSL_GUARDED_BY(mu_);
  int background_calls_ ABSL_GUARDED_BY(mu_) = 0;
  // All that is kept is renewed together, at the pace of the shortest life that a result has had.
  absl::Duration shortest_ttl_ ABSL_GUARDED_BY(mu_) = absl::InfiniteDuration();
  std::unique_ptr<grpc::Alarm> renewal_ ABSL_GUARDED_BY(mu_);  // Null while nothing is kept.
};

}  // namespace tdserve
