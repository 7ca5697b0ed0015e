// libFuzzer's entry points. It leaves alone the flags that start with two dashes:
//   --target=wire|frames|handlers|safetensors|log
//   --seed-into=FOLDER   writes the target's seeds there first

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>

#include <absl/strings/strip.h>

#include "tdserve/status.h"
#include "tests/fuzz/targets.h"

namespace tdserve::fuzz {
namespace {

constexpr uint32_t kSeeds = 100;

struct Target {
  void (*run)(std::string_view);
  std::string (*seed)(uint32_t);
};

Target chosen;

}  // namespace

void Require(bool holds, std::string_view what) {
  if (holds) return;
  std::cerr << "broken: " << what << '\n';
  std::abort();
}

void RequireExpected(const absl::Status& status) {
  Require(status.ok() || ReasonOf(status).value_or(Reason::kInternal) != Reason::kInternal,
          status.message());
}

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::map<std::string_view, Target> targets = {
      {"wire", {Wire, WireSeed}},
      {"frames", {Frames, FramesSeed}},
      {"handlers", {Requests, RequestsSeed}},
      {"log", {LogFile, LogFileSeed}},
      {"safetensors", {Safetensors, SafetensorsSeed}}};
  for (std::string_view flag : absl::MakeSpan(*argv, *argc)) {
    if (absl::ConsumePrefix(&flag, "--target=") && targets.contains(flag))
      chosen = targets.at(flag);
    if (!absl::ConsumePrefix(&flag, "--seed-into=") || chosen.seed == nullptr) continue;
    for (uint32_t seed = 0; seed < kSeeds; ++seed)
      std::ofstream(absl::StrCat(flag, "/seed-", seed)) << chosen.seed(seed);
  }
  Require(chosen.run != nullptr, "give --target=wire, frames, handlers, safetensors or log");
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  chosen.run({data, size});
  return 0;
}

}  // namespace tdserve::fuzz
