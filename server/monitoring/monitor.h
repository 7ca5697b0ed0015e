#pragma once

#include <c10/core/Device.h>

#include "core/memory/memory.h"
#include "server/durability/checkpointer.h"
#include "server/runtime/quota.h"
#include "server/store/store.h"
#include "tdserve/v1/service.pb.h"

namespace tdserve {

// The state of a server, for GetStatus and for the metrics. Thread-safe.
class Monitor {
 public:
  Monitor(Store& store, const MemoryBudget& budget, c10::Device device, const Quotas& quotas,
          Checkpointer& checkpointer)
      : store_(store),
        budget_(budget),
        device_(device),
        quotas_(quotas),
        checkpointer_(checkpointer) {}

  v1::GetStatusResponse Report() const;

  // Unset without a write-ahead log.
  std::optional<WriteLog::State> LogState() const;

  // The first thousand by name, because each is up to a dozen series of metrics.
  std::vector<std::pair<std::string, QueueCounts>> CountQueues() const;
  std::vector<std::pair<std::string, ReplayCounts>> CountReplays() const;

  // Visits every stored tensor to say what holds the memory of a report.
  void AddHolders(v1::GetStatusResponse& report) const;

 private:
  Store& store_;
  const MemoryBudget& budget_;
  const c10::Device device_;
  const Quotas& quotas_;
  Checkpointer& checkpointer_;
};

}  // namespace tdserve
