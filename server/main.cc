// The tdserve program.

#include <algorithm>
#include <cstdlib>
#include <future>
#include <iostream>

#include <CLI/CLI.hpp>
#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>
#include <absl/time/clock.h>

#include "core/base/errors.h"
#include "core/base/limits.h"
#include "core/base/text.h"
#include "server/process.h"
#include "server/runtime/worker_pool.h"
#include "tdserve/server.h"

namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(250);

std::string VariableOf(std::string_view flag) {
  return "TDSERVE_" + absl::AsciiStrToUpper(absl::StrReplaceAll(flag, {{"-", "_"}}));
}

// Adds --name, which is also read from TDSERVE_NAME.
template <typename T>
CLI::Option* AddFlag(CLI::App& app, const std::string& name, T& value, const std::string& help) {
  return app.add_option("--" + name, value, help)->envname(VariableOf(name))->capture_default_str();
}

void AddDuration(CLI::App& app, const std::string& name, absl::Duration& value,
                 const std::string& help) {
  auto text = std::make_shared<std::string>(absl::FormatDuration(value));
  AddFlag(app, name, *text, help)
      ->type_name("DURATION")
      ->each([text, &value](const std::string& given) {
        if (!absl::ParseDuration(given, &value)) {
          throw CLI::ValidationError("expected a duration such as 30s or 5m, got " +
                                     tdserve::Quote(given));
        }
      });
}

void AddLimits(CLI::App& app, tdserve::Limits& limits) {
  for (const tdserve::LimitFlag& flag : tdserve::LimitFlags()) {
    CLI::Option* option =
        AddFlag(app, std::string(flag.name), limits.*flag.limit, std::string(flag.help));
    if (flag.range == tdserve::LimitFlag::kSize)
      option->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))->type_name("SIZE");
  }
  AddDuration(app, "idle-timeout", limits.idle_timeout,
              "How long a stream may wait for its client");
}

void AddFlags(CLI::App& app, tdserve::ServerOptions& options, pid_t& parent) {
  AddFlag(app, "listen", options.listen, "HOST:PORT (port 0 picks a free one) or unix:PATH");
  AddFlag(app, "health-listen", options.health_listen, "Also serve health here, without TLS");
  AddFlag(app, "metrics-listen", options.metrics_listen, "Serve Prometheus metrics on HOST:PORT");
  AddFlag(app, "device", options.device, "auto, cpu or cuda:N");
  AddDuration(app, "device-timeout", options.device_timeout,
              "How long a GPU may hang before the server ends");
  AddFlag(app, "workers", options.workers, "Threads that run calls; 0 is one per core, at least 4");
  AddDuration(app, "result-ttl", options.result_ttl, "How long a result outlives its last use");
  AddDuration(app, "shutdown-grace", options.shutdown_grace,
              "How long calls get to finish after SIGTERM");
  AddFlag(app, "parent-pid", parent, "Stop when this process ends; 0 is none")
      ->check(CLI::Range(0, std::numeric_limits<pid_t>::max()).description(""));

  app.option_defaults()->group("Transports");
  AddFlag(app, "direct-listen", options.direct_listen, "For direct lanes: HOST:PORT, auto or off");
  AddFlag(app, "shared-listen", options.shared_listen, "For shared lanes: unix:PATH, auto or off");
  AddFlag(app, "max-shared-bytes", options.max_shared_bytes,
          "Memory shared with clients, at 4 MiB for each lane")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");

  app.option_defaults()->group("Access");
  AddFlag(app, "tls-cert", options.tls_cert, "The server's certificate chain")->type_name("PEM");
  AddFlag(app, "tls-key", options.tls_key, "Its private key")->type_name("PEM");
  AddFlag(app, "tls-client-ca", options.tls_client_ca, "Demand client certificates signed by these")
      ->type_name("PEM");
  AddFlag(app, "auth-tokens", options.auth_tokens,
          "Lines of 'read-write TOKEN' or 'read-only TOKEN'")
      ->type_name("FILE");
  app.add_flag("--insecure", options.insecure, "Listen beyond loopback without authentication")
      ->envname(VariableOf("insecure"));

  app.option_defaults()->group("Durability");
  AddFlag(app, "data-dir", options.data_dir, "Restore names from this folder, and save them to it")
      ->type_name("FOLDER");
  AddDuration(app, "checkpoint-interval", options.checkpoint_interval,
              "Between checkpoints; 0 saves only on request and on SIGTERM");
  AddFlag(app, "durability", options.durability,
          "checkpoint, log (synced twice a second) or sync (before each reply)");
  AddFlag(app, "max-log-bytes", options.max_log_bytes,
          "A checkpoint starts at half of this, and writes wait at all of it")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");
  AddFlag(app, "drop-log-from", options.drop_log_from,
          "Lose a damaged log's writes from this place on")
      ->type_name("FILE:BYTE");

  app.option_defaults()->group("Limits (a SIZE is a count of bytes, or such as 8GiB)");
  AddLimits(app, options.limits);
}

void Log(std::string_view line) {
  std::cerr << absl::StrCat(
      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", absl::Now(), absl::UTCTimeZone()), line, "\n");
}

// A driver can hang at the start too, so this thread stays free to hear a request to stop. If one
// comes, the start gets the calls' grace to finish. Nothing has been written that could be lost.
absl::StatusOr<std::unique_ptr<tdserve::Server>> Start(tdserve::ServerOptions options,
                                                       const tdserve::StopRequests& requests,
                                                       std::optional<std::string>& request) {
  TD_RETURN_IF_ERROR(options.Validate());
  TD_ASSIGN_OR_RETURN(
      const int64_t lanes,
      tdserve::PlanThreads(tdserve::CountWorkers(options.workers), options.limits.max_lanes));
  if (std::exchange(options.limits.max_lanes, lanes) != lanes)
    Log(absl::StrCat("--max-lanes is lowered to ", lanes,
                     ", to fit the limits on files and threads"));
  auto starting = std::async(std::launch::async, [&] { return tdserve::Server::Start(options); });
  const auto ends_within = [&](absl::Duration time) {
    return starting.wait_for(absl::ToChronoMilliseconds(time)) == std::future_status::ready;
  };
  while (!request && !ends_within(kPollInterval)) request = requests.Wait(absl::ZeroDuration());
  if (request &&
      !ends_within(std::clamp(options.shutdown_grace, absl::Seconds(1), absl::Hours(1)))) {
    Log(absl::StrCat("stopping", *request, ", before the start has finished"));
    std::_Exit(EXIT_SUCCESS);
  }
  return starting.get();
}

int Main(int argc, char** argv) {
  tdserve::ServerOptions options{.log = Log, .on_device_failure = [](const absl::Status& cause) {
                                   Log(tdserve::Escape(cause.message()));
                                   tdserve::StopRequests::RequestForFailure();
                                 }};
  pid_t parent = 0;
  CLI::App app("Keeps named TensorDicts in device memory and serves them over gRPC.", "tdserve");
  app.set_version_flag("--version", "tdserve " TDSERVE_VERSION);
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return tdserve::Escape(error.what()) + "\nRun with --help for more information.\n";
  });
  AddFlags(app, options, parent);
  CLI11_PARSE(app, argc, argv);

  tdserve::TuneProcess();
  const tdserve::StopRequests requests(parent);
  std::optional<std::string> request;
  const auto server = Start(options, requests, request);
  if (!server.ok()) {
    std::cerr << "tdserve: " << tdserve::Escape(server.status().message()) << '\n';
    return EXIT_FAILURE;
  }
  std::cout << "listening on " << (*server)->address() << '\n' << std::flush;

  while (!request) request = requests.Wait(kPollInterval);
  Log("stopping" + *request);
  if ((*server)->Stop().ok()) return EXIT_SUCCESS;
  // The cause has been logged. Freeing a failed device's memory could hang.
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "tdserve: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
