#pragma once

#include <cstdint>
#include <memory>
#include <optional>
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

  // The rest, if left empty, are read from variables: token_file is TDSERVE_TOKEN_FILE.

  // A bearer token, or a file that holds one.
  std::string token;
  std::string token_file;

  // Whether to use TLS, which naming any of the PEM files below implies.
  bool tls = false;
  // Who may have signed the server's certificate; if empty, the system's authorities.
  std::string ca_file;
  // This client's certificate and its key, for a server that demands one.
  std::string cert_file;
  std::string key_file;
};

struct Appended {
  uint64_t version = 0;
  int64_t row_count = 0;     // That the name now has.
  int64_t first_row_id = 0;  // Of the added rows; the others count up from it.
};

struct ServerStatus {
  struct Memory {
    std::string device;
    int64_t used_bytes = 0;
    int64_t max_bytes = 0;
    // With holders only: the parts of `used_bytes` that names hold, and that only results do. The
    // rest is with uploads, and with old versions that are being downloaded or saved.
    int64_t name_bytes = 0;
    int64_t result_bytes = 0;
  };
  struct Holder {
    std::string name;
    int64_t held_bytes = 0;
  };

  std::string server_version;
  std::vector<Memory> memory;  // The server's device first.
  int64_t metadata_bytes = 0;  // Keys, shapes and non-tensor data.
  int64_t max_metadata_bytes = 0;
  int64_t name_count = 0;
  int64_t result_count = 0;
  int64_t waiter_count = 0;
  int64_t upload_count = 0;
  int64_t download_count = 0;
  std::vector<Holder> largest_names;             // With holders only.
  std::optional<absl::Duration> checkpoint_age;  // Unset without a data folder.
  std::string checkpoint_error;                  // Empty unless the last one failed.
  // What the allocator holds of the accelerator: in use, or freed and kept for reuse. 0 on the CPU.
  int64_t reserved_bytes = 0;
};

struct StatusOptions {
  // Finds out what holds the memory, which takes time for every stored tensor.
  bool with_holders = false;
  CallOptions call;
};

struct Checkpointed {
  int64_t name_count = 0;
  int64_t written_bytes = 0;
};

// The serialised size of the messages of all calls so far, without renewals and releases.
struct Traffic {
  int64_t sent_bytes = 0;
  int64_t received_bytes = 0;
};

// A connection to a server, or to several, each of which then holds a share of the names.
//
//   auto client = tdserve::Client::Connect("localhost:7340");
//   auto rollouts = client->Put("rollouts", td);
//   auto grouped = rollouts->GroupBy("uid");
//   auto reward = grouped->groups[0].GetTensor({"next", "reward"});
//
// Copies share the connection, which lives as long as any of them or of its handles. Thread-safe.
class Client {
 public:
  // HOST:PORT or unix:PATH, or several with commas between, which every client must spell alike.
  // If empty, it is TDSERVE_ADDRESS, or else 127.0.0.1:7340. Connects on the first call, which
  // fails with UNAVAILABLE if that server is down, and reconnects by itself.
  static absl::StatusOr<Client> Connect(std::string_view address = {},
                                        const ClientOptions& options = {});

  // Of all its servers.
  std::string address() const;

  // A client of each server alone, and of the one that `name` belongs on. Names with the same {tag}
  // belong on the same server.
  std::vector<Client> servers() const;
  Client ServerOf(std::string_view name) const;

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

  // Of all servers, in the byte order of the names.
  absl::StatusOr<std::vector<TensorDictInfo>> List(const CallOptions& call = {}) const;

  // kNameNotFound if absent. Results made from it are not affected.
  absl::Status Delete(std::string_view name, const WriteOptions& write = {}) const;

  // kInvalidValue with several servers; ask each of servers().
  absl::StatusOr<ServerStatus> GetStatus(const StatusOptions& options = {}) const;

  // OK if every server's health service says that it is serving. Needs no token, and is not
  // retried.
  absl::Status CheckHealth(const CallOptions& call = {}) const;

  // Returns once every earlier write is durable, on every server. kCheckpointFailed if one has no
  // data folder or cannot write to it. `call.idle_timeout` does not apply.
  absl::StatusOr<Checkpointed> Checkpoint(const CallOptions& call = {}) const;

  Traffic traffic() const;

  // Dropping a result's last handle releases it in the background. A program that is about to exit
  // can wait for that here; otherwise the result stays until it expires.
  void WaitForReleases(absl::Duration timeout) const;

 private:
  using Connections = std::vector<std::shared_ptr<Connection>>;

  explicit Client(Connections connections) : connections_(std::move(connections)) {}
  const std::shared_ptr<Connection>& ConnectionOf(std::string_view name) const;

  Connections connections_;
};

}  // namespace tdserve
