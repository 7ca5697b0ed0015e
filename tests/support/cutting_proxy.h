#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <thread>

#include "proto/lane/socket.h"

namespace tdserve {

// A proxy that cuts each connection after a seeded random number of reads, in either direction, and
// drops the bytes of the last. So it loses requests, replies and parts of both.
class CuttingProxy {
 public:
  // Each address is HOST:PORT or unix:PATH.
  CuttingProxy(const std::string& address, std::string target, uint32_t seed);
  ~CuttingProxy();
  CuttingProxy(const CuttingProxy&) = delete;
  CuttingProxy& operator=(const CuttingProxy&) = delete;

  int cuts() const { return cuts_; }

 private:
  void Accept(uint32_t seed);
  void Relay(const Descriptor& client, int reads_left);

  const Descriptor listener_;
  const std::string target_;
  std::atomic<int> cuts_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread acceptor_;
};

}  // namespace tdserve
