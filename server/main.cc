// The tdserve program.

#include <malloc.h>
#include <pthread.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include <CLI/CLI.hpp>
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include "core/text.h"
#include "tdserve/server.h"

namespace {

// Adds --name, which is also read from TDSERVE_NAME.
template <typename T>
CLI::Option* AddFlag(CLI::App& app, const std::string& name, T& value, const std::string& help) {
  const std::string variable =
      "TDSERVE_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
  return app.add_option("--" + name, value, help)->envname(variable)->capture_default_str();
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

void TuneProcess() {
  // Keep freed memory for the next message: faulting it in again costs more than the copy.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);   // NOLINT(concurrency-mt-unsafe)
  mallopt(M_TRIM_THRESHOLD, 128 << 20);  // NOLINT(concurrency-mt-unsafe)
  // Idle OpenMP threads would spin on the cores that the network needs.
  setenv("KMP_BLOCKTIME", "0", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
}

int Main(int argc, char** argv) {
  tdserve::ServerOptions options;
  CLI::App app("Keeps named TensorDicts in device memory and serves them over gRPC.", "tdserve");
  app.set_version_flag("--version", "tdserve " TDSERVE_VERSION);
  AddFlag(app, "listen", options.listen, "HOST:PORT (port 0 picks a free one) or unix:PATH");
  AddFlag(app, "device", options.device, "auto, cpu or cuda:N");
  AddFlag(app, "max-bytes", options.max_bytes,
          "The device's memory budget, such as 8GiB; 0 follows the device's memory")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");
  AddFlag(app, "workers", options.workers, "Threads that run calls; 0 is one per core, at least 4");
  AddFlag(app, "max-queued-calls", options.max_queued_calls,
          "Calls that may wait for a worker before new ones are refused");
  AddDuration(app, "result-ttl", options.result_ttl, "How long a result outlives its last use");
  AddDuration(app, "shutdown-grace", options.shutdown_grace,
              "How long calls get to finish after SIGTERM");
  CLI11_PARSE(app, argc, argv);

  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  TuneProcess();

  const auto server = tdserve::Server::Start(options);
  if (!server.ok()) {
    std::cerr << "tdserve: " << server.status().message() << '\n';
    return EXIT_FAILURE;
  }
  std::cerr << "tdserve: using device " << (*server)->device() << " with a budget of "
            << tdserve::FormatBytes((*server)->max_bytes()) << '\n';
  std::cout << "listening on " << (*server)->address() << '\n' << std::flush;

  int signal = 0;
  sigwait(&stop_signals, &signal);
  std::cerr << "tdserve: stopping on " << (signal == SIGTERM ? "SIGTERM" : "SIGINT") << '\n';
  return EXIT_SUCCESS;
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
