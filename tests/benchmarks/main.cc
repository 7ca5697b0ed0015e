// The C++ benchmarks, which __main__.py runs. docs/benchmarks.md describes the method.

#include <cstdlib>
#include <iostream>
#include <map>

#include <ATen/CPUGeneratorImpl.h>

#include "tests/benchmarks/raw_socket.h"

namespace tdserve::bench {
namespace {

int Main(int argc, char** argv) {
  const std::map<std::string_view, void (*)(const std::string&)> benchmarks = {
      {"transfer", Transfer},
      {"group", GroupBy},
      {"sample", Sampling},
      {"padded", PaddedGet},
      {"tiny", TinyCalls},
      {"redis", TinyCallsBesideRedis},
      {"clients", ManyClients},
      {"writers", BusyName},
      {"row_writes", RowWrites},
      {"waiters", Waiters},
      {"queues", Queues},
      {"keys", Keys},
      {"buffers", Buffers},
      {"ragged", Ragged},
      {"leaves", Leaves},
      {"large", Large},
      {"check", [](const std::string& device) { const ServerProcess starts(device); }}};
  const std::string_view choice = argc > 1 ? argv[1] : "";
  if (choice == RawSocket::kServeFlag) {
    RawSocket::Serve();
  } else if (choice == kServeEmptyFlag) {
    ServeEmptyCalls();
  } else {
    Require(argc == 3 && benchmarks.contains(choice), "expected BENCHMARK DEVICE; use ./run bench");
    at::Generator(at::detail::getDefaultCPUGenerator()).set_current_seed(0);
    benchmarks.at(choice)(argv[2]);
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace tdserve::bench

int main(int argc, char** argv) {
  try {
    return tdserve::bench::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
