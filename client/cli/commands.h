#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

namespace tdserve {
class Client;
}  // namespace tdserve

namespace tdserve::cli {

// The command line. Each command reads the fields that it has options for.
struct Arguments {
  std::string address = "127.0.0.1:7340";
  std::string token_file;
  bool tls = false;
  std::string ca_file;
  std::string cert_file;
  std::string key_file;
  bool json = false;

  std::string name;
  std::string file;
  std::string key;
  std::string save_as;
  bool inplace = false;

  // The view.
  std::vector<std::string> at;
  std::vector<std::string> select;
  std::vector<std::string> exclude;
  std::string rows;

  // put
  int batch_dims = -1;
  std::string ttl;
  bool host = false;
  bool not_durable = false;
  bool drop_metadata = false;

  // get
  std::optional<uint64_t> weights_version;

  // append, wait, sample and take
  std::optional<int64_t> max_rows;
  uint64_t newer_than = 0;
  int64_t count = 0;
  std::string timeout;
  std::optional<uint64_t> seed;
  bool without_replacement = false;

  // rm
  std::vector<std::string> names;

  // head
  int64_t head_rows = 5;

  // keys
  bool nested = false;
  bool leaves = false;
  bool sort = false;

  // split-keys
  std::vector<std::string> parts;
  bool allow_missing = false;

  std::string separator = ".";

  // queue
  std::string consumer;
  std::vector<std::string> consumers;
  bool no_consumers = false;
  std::optional<int64_t> max_deliveries;
  std::vector<std::string> row_keys;

  // top
  std::string interval = "2s";
  std::optional<int64_t> report_count;

  // rebalance
  std::string from;
  bool dry_run = false;
};

// Returns what to print.
using Command = absl::StatusOr<std::string> (*)(const Client&, const Arguments&);

absl::StatusOr<std::string> Run(Command command, const Arguments& arguments);

// A client of `address`, with the options for access in `arguments`.
absl::StatusOr<Client> Connect(const std::string& address, const Arguments& arguments);

// Infinite if the option was not given.
absl::StatusOr<absl::Duration> ParseDuration(std::string_view flag, const std::string& text);

absl::StatusOr<std::string> Put(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Get(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> List(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Show(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Head(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Keys(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> SplitKeys(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> UnflattenKeys(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> FlattenKeys(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> GroupBy(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Append(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Wait(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Sample(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Take(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Remove(const Client& client, const Arguments& arguments);

// In queue_commands.cc.
absl::StatusOr<std::string> ShowQueue(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> CreateQueue(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> ShowFailed(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> RetryFailed(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> DeleteRows(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> FinishQueue(const Client& client, const Arguments& arguments);

// In weights_commands.cc.
absl::StatusOr<std::string> Versions(const Client& client, const Arguments& arguments);

// In server_commands.cc.
absl::StatusOr<std::string> Status(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Health(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Checkpoint(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Locate(const Client& client, const Arguments& arguments);
absl::StatusOr<std::string> Rebalance(const Client& client, const Arguments& arguments);

// In top.cc. It prints as it goes.
absl::StatusOr<std::string> Top(const Client& client, const Arguments& arguments);

}  // namespace tdserve::cli
