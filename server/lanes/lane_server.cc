#include "server/lanes/lane_server.h"

#include <dlfcn.h>
#include <sys/socket.h>

#include <filesystem>

#include <ATen/Parallel.h>
#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include "core/base/names.h"
#include "core/base/text.h"
#include "proto/rpc/address.h"
#include "server/lanes/lane_call.h"

namespace tdserve {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(250);
constexpr absl::Duration kTimeForTicket = absl::Seconds(2);

// Each thread that runs a large CPU kernel would start as many helpers as there are cores. libtorch
// can set that number only for all threads, and gives each its default at the first question.
void UseNoHelperThreads() {
  static auto* const set_threads =
      reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
  at::get_num_threads();
  if (set_threads != nullptr) set_threads(1);
}

}  // namespace

absl::StatusOr<int> LaneServer::ListenFor(std::string_view kind, const std::string& address) {
  TD_ASSIGN_OR_RETURN(
      Descriptor listener,
      WithContext(Listen(address),
                  absl::StrCat("cannot listen for ", kind, " lanes (",
                               kind == "shared" ? "--shared-listen)" : "--direct-listen)")));
  const Descriptor& kept = listeners_.emplace_back(std::move(listener));
  acceptors_.emplace_back([this, &kept, is_shared = kind == "shared"] { Accept(kept, is_shared); });
  const int port = PortOf(kept);
  runtime_.log.Write(
      "serving ", kind, " lanes on ",
      Escape(port == 0 ? address : absl::StrCat(address.substr(0, address.rfind(':') + 1), port)));
  return port;
}

absl::Status LaneServer::Start(const ServerOptions& options) {
  shared_bytes_left_ = options.max_shared_bytes;
  const auto excuse = [&](const absl::Status& failure, std::string_view flag) {
    if (failure.ok() || flag != "auto") return failure;
    runtime_.log.Write("warning: ", failure.message());
    return absl::OkStatus();
  };
  absl::StatusOr<int> port = 0;
  const bool suits_auto = options.tls_cert.empty() && !options.listen.starts_with(kUnixScheme);
  if (options.direct_listen == "auto" ? suits_auto : options.direct_listen != "off") {
    const std::string any_port = options.listen.substr(0, options.listen.rfind(':')) + ":0";
    port = ListenFor("direct", options.direct_listen == "auto" ? any_port : options.direct_listen);
    TD_RETURN_IF_ERROR(excuse(port.status(), options.direct_listen));
  }
  std::string path;
  if (options.shared_listen != "off") {
    path = options.shared_listen == "auto" ? "@tdserve-" + RandomId()
                                           : options.shared_listen.substr(kUnixScheme.size());
    const bool is_file = !path.starts_with('@');
    std::error_code ignored;  // Listening says what is wrong.
    if (is_file) path = std::filesystem::absolute(path, ignored);
    const std::string address = absl::StrCat(kUnixScheme, path);
    // A server that was killed has left its socket behind.
    if (is_file && std::filesystem::is_socket(path, ignored) && !Dial(address, kTimeForTicket).ok())
      std::filesystem::remove(path, ignored);
    const absl::Status listening = ListenFor("shared", address).status();
    TD_RETURN_IF_ERROR(excuse(listening, options.shared_listen));
    if (!listening.ok()) path.clear();
    if (is_file) {
      socket_file_ = path;
      // Clients in other containers have other users. The tickets decide who gets in.
      std::filesystem::permissions(path, std::filesystem::perms::all, ignored);
    }
  }
  runtime_.context.tickets.Offer(port.value_or(0), std::move(path));
  return absl::OkStatus();
}

void LaneServer::Accept(const Descriptor& listener, bool is_shared) {
  const LimitScope limits(runtime_.limits);
  while (true) {
    Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket && errno == EINVAL) return;  // It has been shut down.
    JoinEnded();
    if (!socket) absl::SleepFor(kTick);  // Descriptors have run out, most likely.
    absl::StatusOr<Quota::Slot> slot = runtime_.context.tickets.lanes().Take();
    const absl::MutexLock lock(mu_);
    if (!socket || !slot.ok() || is_stopping_) continue;
    auto lane = std::make_unique<Lane>(std::move(socket), kTick);
    Open& open = open_.emplace_back(lane.get());
    try {
      open.thread =
          std::thread([this, is_shared, &open, lane = std::move(lane), slot = *std::move(slot)] {
            CatchErrors([&] {
              Serve(*lane, is_shared, open);
              return absl::OkStatus();
            }).IgnoreError();
            const absl::MutexLock ending(mu_);
            open.lane = nullptr;
          });
    } catch (const std::system_error&) {  // Without a thread for it, the client will use gRPC.
      open_.pop_back();
    }
  }
}

void LaneServer::Serve(Lane& lane, bool is_shared, Open& open) {
  lane.set_on_tick([deadline = absl::Now() + kTimeForTicket](int64_t) {
    return absl::Now() < deadline ? absl::OkStatus() : absl::UnavailableError("no ticket came");
  });
  const absl::StatusOr<std::string> word = lane.ReceiveHello(/*takes_memory=*/false);
  if (!word.ok() || !word->starts_with(is_shared ? "shared:" : "direct:")) return;
  const auto ticket = runtime_.context.tickets.Redeem(*word, runtime_.store.Now());
  if (!ticket) return;

  const int64_t wanted = is_shared ? SharedSlots::kBytes : 0;
  const bool has_memory = is_shared && shared_bytes_left_.fetch_sub(wanted) >= wanted;
  if (is_shared && !has_memory) shared_bytes_left_ += wanted;
  const absl::Cleanup give_back = [&] { shared_bytes_left_ += has_memory ? wanted : 0; };
  if (!lane.SendHello(ticket->countersign,
                      has_memory ? SharedSlots::Create().value_or(Descriptor()) : Descriptor())
           .ok())
    return;

  UseNoHelperThreads();
  Session(runtime_, lane, ticket->rights).Run([&](bool is_busy) {
    const absl::MutexLock lock(mu_);
    open.is_busy = is_busy;
    return !is_stopping_;
  });
}

void LaneServer::JoinEnded() {
  std::list<Open> ended;
  {
    const absl::MutexLock lock(mu_);
    for (auto next = open_.begin(); next != open_.end();) {
      const auto one = next++;
      if (one->lane == nullptr) ended.splice(ended.end(), open_, one);
    }
  }
  for (Open& one : ended) one.thread.join();
}

bool LaneServer::HaveAllEnded() const {
  return std::ranges::count(open_, nullptr, &Open::lane) == std::ssize(open_);
}

void LaneServer::RefuseCalls() {
  for (const Descriptor& listener : listeners_) shutdown(listener.get(), SHUT_RDWR);
  const absl::MutexLock lock(mu_);
  is_stopping_ = true;
  for (const Open& open : open_) {
    if (open.lane != nullptr && !open.is_busy) open.lane->HangUp();
  }
}

void LaneServer::Stop(absl::Time deadline) {
  RefuseCalls();
  acceptors_.clear();
  listeners_.clear();
  std::error_code ignored;
  if (!socket_file_.empty()) std::filesystem::remove(std::exchange(socket_file_, {}), ignored);
  {
    const absl::MutexLock lock(mu_);
    const absl::Condition have_ended(this, &LaneServer::HaveAllEnded);
    mu_.AwaitWithDeadline(have_ended, deadline);
    for (const Open& open : open_) {
      if (open.lane != nullptr) open.lane->HangUp();
    }
    mu_.Await(have_ended);
  }
  JoinEnded();
}

}  // namespace tdserve
