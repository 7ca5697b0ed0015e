#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tdserve/admin.h"
#include "tdserve/remote_queue.h"
#include "tdserve/remote_replay.h"
#include "tdserve/remote_tensor_dict.h"
#include "tdserve/weights.h"

namespace tdserve {

class Connection;

// How calls travel; see docs/transports.md.
enum class Transport : uint8_t {
  kAuto,    // The first of the next three that works.
  kShared,  // A Unix socket and shared memory, on the server's host.
  kDirect,  // A plain TCP socket.
  kGrpc,
};

// How a Client retries and authenticates. A text field that is left empty is read from the
// environment variable named in its comment.
struct ClientOptions {
  // How long to keep retrying a call that finds the server unavailable or loses its connection. At
  // most one minute. However often a write is retried, it is applied at most once.
  absl::Duration retry_for = absl::Seconds(8);

  // A bearer token (TDSERVE_TOKEN), or the path of a file that holds one (TDSERVE_TOKEN_FILE). Give
  // at most one of them. The variables are read only if both fields are empty.
  std::string token;
  std::string token_file;

  // Whether to use TLS. Giving any of the PEM files below also turns it on, and so does TDSERVE_TLS
  // with a value other than "0" or "false".
  bool tls = false;
  // A PEM file of the authorities that may have signed the server's certificate (TDSERVE_CA_FILE).
  // Without one, the system's authorities are trusted.
  std::string ca_file;
  // PEM files with this client's certificate (TDSERVE_CERT_FILE) and its unencrypted key
  // (TDSERVE_KEY_FILE), for a server that requires client certificates. Give both or neither.
  std::string cert_file;
  std::string key_file;

  // With kShared or kDirect, a call fails with UNAVAILABLE if there is no such lane. If unset, it
  // is "auto", "shared", "direct" or "grpc" from TDSERVE_TRANSPORT, and otherwise kAuto.
  std::optional<Transport> transport;
};

// The state of one server, from Client::GetStatus.
struct ServerStatus {
  // The use of one device's budget for tensors.
  struct Memory {
    std::string device;  // As torch names it, such as "cpu" or "cuda:0".
    int64_t used_bytes = 0;
    int64_t max_bytes = 0;  // The budget.
    // The part of `used_bytes` that names hold, and the part that results hold and no name does.
    // The rest belongs to uploads, and to old versions that are still being downloaded or
    // checkpointed. Both are 0 without StatusOptions::with_holders.
    int64_t name_bytes = 0;
    int64_t result_bytes = 0;
  };
  // A stored name and the memory that it keeps in use.
  struct Holder {
    std::string name;
    // The size of its tensors' storages and its non-tensor values, even if other names share them.
    int64_t held_bytes = 0;
  };

  // The release of tdserve that the server runs.
  std::string server_version;
  // The server's device and then, if that is an accelerator, the host.
  std::vector<Memory> memory;
  // An estimate of the host memory that keys, shapes and non-tensor data take, and its budget.
  int64_t metadata_bytes = 0;
  int64_t max_metadata_bytes = 0;
  int64_t name_count = 0;      // Stored names.
  int64_t result_count = 0;    // Results that are alive.
  int64_t waiter_count = 0;    // Calls that wait for rows, a version or room.
  int64_t upload_count = 0;    // Uploads under way.
  int64_t download_count = 0;  // Streamed replies under way.
  // The ten names that hold the most, largest first. Empty without StatusOptions::with_holders.
  std::vector<Holder> largest_names;
  // The age of the state that the data folder holds. Unset if the server has no data folder.
  std::optional<absl::Duration> checkpoint_age;
  // Why the last checkpoint failed. Empty if it did not.
  std::string checkpoint_error;
  // The accelerator memory that libtorch's allocator holds, whether it is in use or has been freed
  // and kept for reuse. 0 if the server's device is the CPU.
  int64_t reserved_bytes = 0;
  // The server's --durability: "checkpoint", "log" or "sync". Empty without a data folder.
  std::string durability;
  int64_t log_bytes = 0;  // The size of the write-ahead log's files.
  // Why the log has refused the last write, or refuses all. Empty if it has not.
  std::string log_error;
};

// For Client::GetStatus.
struct StatusOptions {
  // Whether to report which names and results hold the memory. The server has to visit every stored
  // tensor to find out.
  bool with_holders = false;
  CallOptions call;
};

// The result of Client::Checkpoint, summed over the client's servers.
struct Checkpointed {
  int64_t name_count = 0;     // The names that the checkpoint holds.
  int64_t written_bytes = 0;  // The size of the files that had to be written.
};

// The serialised size of the messages that a client and its handles have exchanged so far. Health
// checks, and the renewals and releases of results, are not counted.
struct Traffic {
  int64_t sent_bytes = 0;
  int64_t received_bytes = 0;
};

// The entry point of the SDK. A Client stores tensordicts under names on a tdserve server, and
// returns RemoteTensorDict handles through which they are read and changed.
//
//   auto client = tdserve::Client::Connect("localhost:7340");
//   if (!client.ok()) return client.status();
//   auto rollouts = client->Put("rollouts", td);
//   if (!rollouts.ok()) return rollouts.status();
//   auto reward = rollouts->GetTensor({"next", "reward"});
//
// A client may have several servers. Each name is then stored whole on one of them, which the
// client picks by hashing the name with the addresses; see docs/many-servers.md.
//
// A Client is cheap to copy. Its copies and its handles share the connections, which stay open
// until the last of them is destroyed. Many threads may use one Client at once.
//
// Methods block until the server has answered, but for the Async ones, which Future describes.
// Besides the failures in its own comment, a method
// that calls a server may fail with:
//  - UNAVAILABLE, if the server cannot be reached for ClientOptions::retry_for.
//  - DEADLINE_EXCEEDED or CANCELLED, as its CallOptions say.
//  - kUnauthenticated, or kPermissionDenied for a write with a read-only token.
//  - kLimitExceeded or kOutOfMemory, if it would pass one of the server's Limits.
//  - kVersionConflict, if it was given an `expected_version` that the name does not have.
//  - kUnknownOutcome, if a write had to be retried and the server cannot tell whether the earlier
//    attempt was applied, as after a restart without a write-ahead log.
//  - kLogFailed, if the server's write-ahead log cannot take a write, as on a full disk.
class Client {
 public:
  // Makes a client for `address`, which is HOST:PORT or unix:PATH, or several of these separated by
  // commas. All clients of a set of servers must spell each address the same way, because the
  // spelling decides where names are stored. An empty `address` means the variable TDSERVE_ADDRESS
  // or, without that, 127.0.0.1:7340.
  //
  // This does not contact the server, and so succeeds even if the server is down. The first call
  // opens the connection, and a lost connection is reopened automatically.
  //
  // Fails with kInvalidValue for an invalid or repeated address, an invalid token or invalid
  // options, and with kMalformed for an invalid PEM file. If a file cannot be read, the message
  // names it.
  static absl::StatusOr<Client> Connect(std::string_view address = {},
                                        const ClientOptions& options = {});

  // The addresses of this client's servers, separated by commas.
  std::string address() const;

  // Returns one client per server. Each sends every call to its own server, whatever the name.
  std::vector<Client> servers() const;

  // Returns the client, as from servers(), of the server that `name` belongs on. Names that contain
  // the same tag in braces, such as "{run7}rollouts" and "{run7}batch", belong on the same server.
  Client ServerOf(std::string_view name) const;

  // Uploads `td` and stores it under `name`, atomically replacing whatever the name held. Returns a
  // handle to the name. The tensors may be on any device, and must not be written to until the call
  // returns. The stored tensordict is unlocked even if `td` is locked.
  //
  // Fails with kInvalidValue if the name is empty, is not UTF-8 or starts with "~", which is
  // reserved for results, or if the time to live is not positive. Fails with kLocked if the name is
  // locked.
  absl::StatusOr<RemoteTensorDict> Put(std::string_view name, const TensorDict& td,
                                       const PutOptions& options = {}) const;

  // Adds the rows of `td` after those of `name`, and creates the name if it does not exist. The
  // rows of a lazy stack are its members. The tensors must not be written to until the call
  // returns.
  //
  // Fails with:
  //  - kIncompatible if the new rows do not have the stored keys, dtypes and shapes after the first
  //    dimension; the message names the key. Members of a lazy stack may differ in size, a
  //    tensor and a jagged tensor join as a jagged one, and non-tensor stacks join as lists.
  //  - kIncompatible if either tensordict has no batch dimension, or is a lazy stack whose
  //    stack_dim() is not 0.
  //  - kInvalidValue if `max_rows` is below 1, or for a name that Put would refuse.
  //  - kLocked if the name is locked.
  absl::StatusOr<Appended> Append(std::string_view name, const TensorDict& td,
                                  const AppendOptions& options = {}) const;

  // As Append, with the content of `source`. If that lies on the server of `name` and came from
  // this client, it is copied there. Otherwise it passes through this process.
  absl::StatusOr<Appended> AppendFrom(std::string_view name, const RemoteTensorDict& source,
                                      const AppendOptions& options = {}) const;

  // Blocks until `name` exists and meets the conditions in `options`. Returns a snapshot of the
  // version that met them, which later writes to the name do not affect. Fails with
  // DEADLINE_EXCEEDED after `options.timeout`, and with kInvalidValue if `options.min_rows` is
  // above the name's `max_rows`.
  //
  //   auto weights = client.Wait("policy", {.newer_than = seen, .timeout = absl::Seconds(30)});
  absl::StatusOr<RemoteTensorDict> Wait(std::string_view name,
                                        const WaitOptions& options = {}) const;

  // Creates the queue `name` if it does not exist and `options` has a key, and returns a handle to
  // it. List, Contains and Delete work on a queue as on a tensordict.
  //
  // Fails with kInvalidValue if a setting in `options` differs from the existing queue's, with
  // kNameNotFound if there is no such queue and no key, and with kWrongType for a tensordict.
  absl::StatusOr<RemoteQueue> OpenQueue(std::string_view name,
                                        const QueueOptions& options = {}) const;

  // Makes `name` a replay buffer, with any rows that it has, unless it is one. Returns a handle.
  //
  // Fails with kInvalidValue if a setting in `options` is out of range or differs from the existing
  // buffer's. Without `max_rows`, fails with kNameNotFound or kWrongType unless it is one already.
  absl::StatusOr<RemoteReplay> OpenReplay(std::string_view name,
                                          const ReplayOptions& options = {}) const;

  // Lists the versions of the weights that were published as `name`, oldest first. Fails with
  // kNameNotFound, and with kWrongType for any other kind of name.
  absl::StatusOr<std::vector<WeightsVersion>> Versions(std::string_view name,
                                                       const CallOptions& call = {}) const;

  // Downloads one version of those weights, which stays pinned meanwhile. Fails with kNameNotFound
  // if `options.version` is not kept or a server has lost its part, and with kWrongType for any
  // other kind of name.
  //
  //   auto policy = client.Load("policy", {.newer_than = seen, .timeout = absl::Seconds(30)});
  absl::StatusOr<LoadedWeights> Load(std::string_view name, const LoadOptions& options = {}) const;

  // Returns a handle to `name`, which need not exist yet. Does not call the server.
  RemoteTensorDict operator[](std::string_view name) const;

  // Whether `name` exists now.
  absl::StatusOr<bool> Contains(std::string_view name, const CallOptions& call = {}) const;

  // Lists the stored names of all servers, in byte order. Results are not listed. Fails if any
  // server does.
  absl::StatusOr<std::vector<TensorDictInfo>> List(const CallOptions& call = {}) const;

  // Removes `name`, even if it is locked. Results that were made from it keep their content. Fails
  // with kNameNotFound if it does not exist. Published weights go with all their versions.
  absl::Status Delete(std::string_view name, const WriteOptions& write = {}) const;

  // Reports the server's memory use and counts. Fails with kInvalidValue if this client has several
  // servers; call it on each of servers() instead.
  absl::StatusOr<ServerStatus> GetStatus(const StatusOptions& options = {}) const;

  // Reports the totals of the server's calls, its latest slow ones, and its fullest queues. Fails
  // as GetStatus does.
  absl::StatusOr<ServerActivity> GetActivity(const CallOptions& call = {}) const;

  // Moves each name that lies on a server of `from` or of this client to the one of this client's
  // servers that it belongs on, with its version, ids and settings. Each passes through this
  // process's memory. It loses nothing if it is interrupted, and the next call goes on from there;
  // see docs/many-servers.md.
  //
  // Returns those names. One that cannot move stays where it is, and has the cause as its status.
  // The whole call fails if a server cannot be reached, restarts or cannot save a checkpoint.
  absl::StatusOr<std::vector<NameMove>> Rebalance(const Client& from,
                                                  const RebalanceOptions& options = {}) const;

  // Returns OK if every server's health service reports that it is serving, and UNAVAILABLE if one
  // is not serving or cannot be reached. Needs no token, and is not retried.
  absl::Status CheckHealth(const CallOptions& call = {}) const;

  // Has every server save its names to its data folder, and returns once all writes that finished
  // before this call are durable. Fails with kCheckpointFailed if a server has no data folder or
  // cannot write to it; the other servers still save theirs.
  absl::StatusOr<Checkpointed> Checkpoint(const CallOptions& call = {}) const;

  // The slowest way by which this client's calls travel to any of its servers; never kAuto. It
  // opens a lane if none is open.
  absl::StatusOr<Transport> FindTransport(const CallOptions& call = {}) const;

  // The totals over this client's connections. Does not call the server.
  Traffic traffic() const;

  // Waits, for at most `timeout`, until the releases of results that are under way have finished.
  //
  // Destroying the last handle to a result releases it on the server in the background. If the
  // program exits before that is done, the result takes up memory until it expires. Call this just
  // before exiting to avoid that.
  void WaitForReleases(absl::Duration timeout) const;

  // The same calls without blocking; see Future.
  Future<RemoteTensorDict> PutAsync(std::string_view name, const TensorDict& td,
                                    const PutOptions& options = {}) const;
  Future<Appended> AppendAsync(std::string_view name, const TensorDict& td,
                               const AppendOptions& options = {}) const;
  Future<Appended> AppendFromAsync(std::string_view name, const RemoteTensorDict& source,
                                   const AppendOptions& options = {}) const;
  Future<RemoteTensorDict> WaitAsync(std::string_view name, const WaitOptions& options = {}) const;
  Future<RemoteQueue> OpenQueueAsync(std::string_view name, const QueueOptions& options = {}) const;
  Future<RemoteReplay> OpenReplayAsync(std::string_view name,
                                       const ReplayOptions& options = {}) const;
  Future<std::vector<WeightsVersion>> VersionsAsync(std::string_view name,
                                                    const CallOptions& call = {}) const;
  Future<LoadedWeights> LoadAsync(std::string_view name, const LoadOptions& options = {}) const;
  Future<bool> ContainsAsync(std::string_view name, const CallOptions& call = {}) const;
  Future<std::vector<TensorDictInfo>> ListAsync(const CallOptions& call = {}) const;
  Future<void> DeleteAsync(std::string_view name, const WriteOptions& write = {}) const;
  Future<ServerStatus> GetStatusAsync(const StatusOptions& options = {}) const;
  Future<ServerActivity> GetActivityAsync(const CallOptions& call = {}) const;
  Future<void> CheckHealthAsync(const CallOptions& call = {}) const;
  Future<Checkpointed> CheckpointAsync(const CallOptions& call = {}) const;

 private:
  friend class Pipeline;

  using Connections = std::vector<std::shared_ptr<Connection>>;

  explicit Client(Connections connections) : connections_(std::move(connections)) {}
  const std::shared_ptr<Connection>& ConnectionOf(std::string_view name) const;
  // Removes the parts of the weights `name`, whose manifest was deleted at `last_version`.
  absl::Status DeleteParts(std::string_view name, uint64_t last_version,
                           const CallOptions& call) const;

  Connections connections_;
};

}  // namespace tdserve
