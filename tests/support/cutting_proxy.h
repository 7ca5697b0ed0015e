#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <thread>

namespace tdserve {

// A loopback TCP proxy that cuts each connection after a seeded random number of reads, in either
// direction, and drops the bytes of the last. So it loses requests, replies and parts of both.
class CuttingProxy {
 public:
  CuttingProxy(const std::string& server_address, uint32_t seed);
  ~CuttingProxy();
  CuttingProxy(const CuttingProxy&) = delete;
  CuttingProxy& operator=(const CuttingProxy&) = delete;

  const std::string& address() const { return address_; }
  int cuts() const { return cuts_; }

 private:
  void Accept(uint32_t seed);
  void Relay(int client, int reads_left);

  int listener_;
  uint16_t server_port_;
  std::string address_;
  std::atomic<int> cuts_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread acceptor_;
};

}  // namespace tdserve
