#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tdserve/remote_tensor_dict.h"

namespace tdserve {

class Connection;

struct ClientOptions {
  // A call that finds the server unavailable, or loses its connection, is tried again for this
  // long; at most a minute. A write applies once however often it is tried.
  absl::Duration retry_for = absl::Seconds(8);
};

struct Appended {
  uint64_t version = 0;
  int64_t row_count = 0;  // That the name now has.
  int64_t first_id = 0;   // Of the added rows; the others count up from it.
};

struct ServerStatus {
  struct Memory {
    std::string device;
    int64_t used_bytes = 0;
    int64_t max_bytes = 0;
  };

  std::string server_version;
  std::vector<Memory> memory;  // The server's device first.
  int64_t name_count = 0;
  int64_t result_count = 0;
  int64_t waiter_count = 0;
};

// The serialised size of the messages of all calls so far, without renewals and releases.
struct Traffic {
  int64_t sent_bytes = 0;
  int64_t received_bytes = 0;
};

// A connection to a server.
//
//   auto client = tdserve::Client::Connect("localhost:7340");
//   auto rollouts = client->Put("rollouts", td);
//   auto grouped = rollouts->GroupBy("uid");
//   auto reward = grouped->groups[0].GetTensor({"next", "reward"});
//
// Copies share the connection, which lives as long as any of them or of its handles. Thread-safe.
class Client {
 public:
  // HOST:PORT or unix:PATH. Connects on the first call, which fails with UNAVAILABLE if the server
  // is down, and reconnects by itself.
  static absl::StatusOr<Client> Connect(std::string_view address,
                                        const ClientOptions& options = {});

  // Uploads `td`, from any device, and replaces what `name` held. Its tensors must not be written
  // to until this returns. A local lock is not uploaded.
  absl::StatusOr<RemoteTensorDict> Put(std::string_view name, const TensorDict& td,
                                       const PutOptions& options = {}) const;

  // Adds the rows of `td`, or the members of a lazy stack, creating the name if need be.
  // kIncompatible, naming the key, unless they have the stored keys, dtypes and trailing shapes.
  absl::StatusOr<Appended> Append(std::string_view name, const TensorDict& td,
                                  const AppendOptions& options = {}) const;

  // Waits for `name` to reach a state, and returns that very version, pinned.
  absl::StatusOr<RemoteTensorDict> Wait(std::string_view name,
                                        const WaitOptions& options = {}) const;

  // A handle to `name`, which need not exist yet. Makes no call.
  RemoteTensorDict operator[](std::string_view name) const;

  absl::StatusOr<bool> Contains(std::string_view name, const CallOptions& call = {}) const;

  // In the byte order of the names.
  absl::StatusOr<std::vector<TensorDictInfo>> List(const CallOptions& call = {}) const;

  // kNameNotFound if absent. Results made from it are not affected.
  absl::Status Delete(std::string_view name, const WriteOptions& write = {}) const;

  absl::StatusOr<ServerStatus> GetStatus(const CallOptions& call = {}) const;

  Traffic traffic() const;

  // Dropping a result's last handle releases it in the background. A program that is about to exit
  // can wait for that here; otherwise the result stays until it expires.
  void WaitForReleases(absl::Duration timeout) const;

 private:
  explicit Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<Connection> connection_;
};

}  // namespace tdserve
