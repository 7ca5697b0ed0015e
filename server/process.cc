#include "server/process.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <latch>
#include <thread>
#include <tuple>
#include <vector>

#include <ATen/Parallel.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

namespace tdserve {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): no thread has started.

// By default libtorch cuts small tensors out of a large freed block, which can then neither be
// given back nor hold a larger one: a put fails with half of the GPU free. Expandable segments are
// mapped page by page instead.
void UseExpandableSegments() {
  // libtorch reads only the first of these that is set.
  constexpr std::array kVariables = {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF",
                                     "PYTORCH_ALLOC_CONF"};
  const auto* variable = std::ranges::find_if(kVariables, std::getenv);
  if (variable == kVariables.end()) --variable;
  const char* given = std::getenv(*variable);
  const std::string settings = given == nullptr ? "" : given;
  if (absl::StrContains(settings, "expandable_segments")) return;
  setenv(*variable,
         absl::StrCat(settings, settings.empty() ? "" : ",", "expandable_segments:True").c_str(),
         /*replace=*/1);
}

// How many of `count` more threads can run at once. The limit may be the user's, the container's or
// one on memory, so trying is the only way to know.
int CountStartableThreads(int count) {
  std::latch all_tried(1);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  try {
    while (std::ssize(threads) < count) threads.emplace_back([&] { all_tried.wait(); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the count says so.
  }
  all_tried.count_down();
  return static_cast<int>(threads.size());
}

}  // namespace

absl::StatusOr<int64_t> PlanThreads(int workers, int64_t lanes) {
  const int cores = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  // gRPC has one or two for each core up to 16, and timers; the server has a few for its upkeep.
  const int others = (2 * std::clamp(cores, 4, 16)) + 16;
  // Copies are bound by memory, which more than four threads do not make faster.
  const int team = std::getenv("OMP_NUM_THREADS") != nullptr
                       ? at::get_num_threads()
                       : std::min({cores, 4, 1 + (2 * cores / workers)});
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  const int most_lanes = static_cast<int>(std::min<rlim_t>(lanes, files.rlim_cur / 2));
  const int needed = (workers * team) + others;
  const int started = CountStartableThreads(needed + most_lanes);
  const int startable = std::min(started, needed);
  if (startable < workers + others) {
    return absl::ResourceExhaustedError(absl::StrCat(
        workers, " workers need ", workers + others, " threads in all, but only ", startable,
        " can be started; lower --workers, or raise the limit on processes or memory"));
  }
  // libtorch sizes its pool for quantised kernels, which we never run, by the first number that it
  // is given. Those threads would spin on the cores while the log is read.
  at::set_num_threads(1);
  at::set_num_threads((startable - others) / workers);
  // A limit that was met may be one on memory, so half of what it leaves stays free.
  const int spare = started - startable;
  return std::max(1, spare == most_lanes ? spare : spare / 2);
}

void TuneProcess() {
  // Keep freed memory for the next message: faulting it in again costs more than the copy.
  const char* tunables = std::getenv("GLIBC_TUNABLES");
  if (tunables == nullptr || !absl::StrContains(tunables, "glibc.malloc.")) {
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
    // Without fast bins, small blocks merge as they are freed. With them, a call on many keys
    // leaves its blocks scattered, and the next one misses the cache for each.
    mallopt(M_MXFAST, 0);
  }
  // Idle OpenMP threads would spin on the cores that the network needs.
  setenv("KMP_BLOCKTIME", "0", /*replace=*/0);
  UseExpandableSegments();
  // The usual soft limit of 1,024 is there for programs that call select.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  // A closed log, or a limit on the size of files, must fail a write and not end the process.
  for (const int ignored : {SIGPIPE, SIGXFSZ}) std::ignore = std::signal(ignored, SIG_IGN);
}

// NOLINTEND(concurrency-mt-unsafe)

StopRequests::StopRequests(pid_t parent) : parent_(parent), is_direct_child_(getppid() == parent) {
  sigemptyset(&signals_);
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) sigaddset(&signals_, signal);
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
}

void StopRequests::RequestForFailure() { kill(getpid(), SIGUSR1); }

std::optional<std::string> StopRequests::Wait(absl::Duration timeout) const {
  const timespec limit = absl::ToTimespec(timeout);
  const int signal = sigtimedwait(&signals_, nullptr, &limit);
  if (signal == SIGTERM) return " on SIGTERM";
  if (signal == SIGINT) return " on SIGINT";
  if (signal == SIGUSR1) return "";
  if (ParentHasEnded()) return absl::StrCat(" because process ", parent_, " has ended");
  return std::nullopt;
}

// PR_SET_PDEATHSIG would not do: it fires when the thread that started this process ends.
bool StopRequests::ParentHasEnded() const {
  if (parent_ == 0) return false;
  // A process that has ended still answers to kill until its own parent has collected it.
  if (is_direct_child_) return getppid() != parent_;
  return kill(parent_, 0) != 0 && errno == ESRCH;
}

}  // namespace tdserve
