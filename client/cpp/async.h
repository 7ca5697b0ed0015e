#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include <absl/types/span.h>

#include "client/cpp/fiber.h"
#include "core/base/errors.h"
#include "tdserve/call_options.h"
#include "tdserve/future.h"
#include "tdserve/tensor_dict.h"

// Makes the Async form of a blocking method, by running that on a Fiber.

namespace tdserve {

// The call's side of a Future.
template <typename Result>
struct internal::Promise {
  template <typename T>
  static Future<T> FutureFor(const absl::StatusOr<T>&);
  static Future<void> FutureFor(const absl::Status&);
  using Given = decltype(FutureFor(std::declval<Result>()));

  Given future() const { return Given(state); }

  std::shared_ptr<typename Given::State> state = std::make_shared<typename Given::State>();
};

// Gives an accelerator without an index that of this thread's current one.
c10::Device WithIndex(c10::Device device);

// A copy of an argument that refers neither to the caller's memory nor to its current device.
template <typename T>
T Own(const T& argument) {
  T own = argument;
  if constexpr (std::is_same_v<T, DownloadOptions>) {
    own.device = WithIndex(own.device);
  } else if constexpr (requires { own.download; }) {
    own.download = Own(own.download);
  }
  return own;
}
inline std::string Own(std::string_view text) { return std::string(text); }
template <typename T>
std::vector<T> Own(absl::Span<const T> items) {
  return {items.begin(), items.end()};
}

template <typename Options>
CallOptions& CallOptionsIn(Options& options) {
  if constexpr (requires { options.download; }) {
    return options.download.call;
  } else if constexpr (requires { options.call; }) {
    return options.call;
  } else {
    return options;
  }
}

// Adds this thread's current stream on each accelerator that an argument uses.
void AddStreams(c10::Device device, std::vector<c10::Stream>& streams);
void AddStreams(const Value& value, std::vector<c10::Stream>& streams);

template <typename Argument>
void AddStreamsOf(const Argument& argument, std::vector<c10::Stream>& streams) {
  if constexpr (std::is_same_v<Argument, TensorDict> || std::is_same_v<Argument, Value>) {
    AddStreams(argument, streams);
  } else if constexpr (std::is_same_v<Argument, DownloadOptions>) {
    AddStreams(argument.device, streams);
  } else if constexpr (requires { argument.download; }) {
    AddStreams(argument.download.device, streams);
  }
}

// Calls `method` with copies of `arguments`, of which the last has the CallOptions.
template <typename Method, typename... Arguments>
auto StartAsync(Method method, const Arguments&... arguments) {
  using Result = std::invoke_result_t<Method, const Arguments&...>;
  const internal::Promise<Result> promise;
  const absl::Status started = CatchErrors([&] {
    Fiber::Job job;
    job.body = [method, state = promise.state, own = std::tuple(Own(arguments)...)]() mutable {
      CallOptions& call = CallOptionsIn(std::get<sizeof...(Arguments) - 1>(own));
      const std::stop_callback on_stop(std::exchange(call.stop_token, state->stop_token()),
                                       [&state] { state->Cancel(); });
      state->result = call.stop_token.stop_requested()
                          ? absl::CancelledError("the call was cancelled")
                          : CatchErrors([&] { return std::apply(method, own); });
    };
    job.then = [state = promise.state] { state->Finish(); };
    (AddStreamsOf(arguments, job.streams), ...);
    return Fiber::Start(std::move(job));
  });
  if (!started.ok()) {
    promise.state->result = started;
    promise.state->Finish();
  }
  return promise.future();
}

}  // namespace tdserve
