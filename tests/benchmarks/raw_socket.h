#pragma once

#include <ATen/core/Tensor.h>

#include "tests/benchmarks/harness.h"

namespace tdserve::bench {

// The least that a put and a get could do: one tensor's bytes over a plain TCP connection to
// another process, into memory that is allocated as tdserve allocates it.
class RawSocket {
 public:
  // The flag on which this program should call Serve.
  static constexpr std::string_view kServeFlag = "--serve-raw-socket";
  static void Serve();

  // Each system call moves at most `piece_bytes`. Which size is best depends on the caches.
  explicit RawSocket(size_t piece_bytes);
  ~RawSocket();
  RawSocket(const RawSocket&) = delete;
  RawSocket& operator=(const RawSocket&) = delete;

  void Put(const at::Tensor& bytes) const;
  at::Tensor Get() const;

 private:
  Listener peer_;
  int socket_;
  size_t piece_bytes_;
};

}  // namespace tdserve::bench
