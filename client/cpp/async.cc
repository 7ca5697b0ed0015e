// The Async forms of Client's methods, and what all Async forms share.

#include "client/cpp/async.h"

#include <algorithm>

#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/table/table.h"
#include "tdserve/client.h"

namespace tdserve {

c10::Device WithIndex(c10::Device device) {
  if (device.is_cpu() || device.is_meta() || device.has_index()) return device;
  return c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

void AddStreams(c10::Device device, std::vector<c10::Stream>& streams) {
  if (device.is_cpu() || device.is_meta()) return;
  device = WithIndex(device);
  if (std::ranges::count(streams, device, &c10::Stream::device) == 0)
    streams.push_back(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

void AddStreams(const Value& value, std::vector<c10::Stream>& streams) {
  if (IsTensor(value.kind())) AddStreams(DataOf(value).device(), streams);
  if (const auto* td = value.get_if<TensorDict>()) {
    Table(*td).VisitStorages(
        [&](const c10::Storage& storage) { AddStreams(storage.device(), streams); });
  }
}

Future<RemoteTensorDict> Client::PutAsync(std::string_view name, const TensorDict& td,
                                          const PutOptions& options) const {
  return StartAsync(&Client::Put, *this, name, td, options);
}

Future<Appended> Client::AppendAsync(std::string_view name, const TensorDict& td,
                                     const AppendOptions& options) const {
  return StartAsync(&Client::Append, *this, name, td, options);
}

Future<Appended> Client::AppendFromAsync(std::string_view name, const RemoteTensorDict& source,
                                         const AppendOptions& options) const {
  return StartAsync(&Client::AppendFrom, *this, name, source, options);
}

Future<RemoteTensorDict> Client::WaitAsync(std::string_view name,
                                           const WaitOptions& options) const {
  return StartAsync(&Client::Wait, *this, name, options);
}

Future<RemoteQueue> Client::OpenQueueAsync(std::string_view name,
                                           const QueueOptions& options) const {
  return StartAsync(&Client::OpenQueue, *this, name, options);
}

Future<RemoteReplay> Client::OpenReplayAsync(std::string_view name,
                                             const ReplayOptions& options) const {
  return StartAsync(&Client::OpenReplay, *this, name, options);
}

Future<std::vector<WeightsVersion>> Client::VersionsAsync(std::string_view name,
                                                          const CallOptions& call) const {
  return StartAsync(&Client::Versions, *this, name, call);
}

Future<LoadedWeights> Client::LoadAsync(std::string_view name, const LoadOptions& options) const {
  return StartAsync(&Client::Load, *this, name, options);
}

Future<bool> Client::ContainsAsync(std::string_view name, const CallOptions& call) const {
  return StartAsync(&Client::Contains, *this, name, call);
}

Future<std::vector<TensorDictInfo>> Client::ListAsync(const CallOptions& call) const {
  return StartAsync(&Client::List, *this, call);
}

Future<void> Client::DeleteAsync(std::string_view name, const WriteOptions& write) const {
  return StartAsync(&Client::Delete, *this, name, write);
}

Future<ServerStatus> Client::GetStatusAsync(const StatusOptions& options) const {
  return StartAsync(&Client::GetStatus, *this, options);
}

Future<ServerActivity> Client::GetActivityAsync(const CallOptions& call) const {
  return StartAsync(&Client::GetActivity, *this, call);
}

Future<void> Client::CheckHealthAsync(const CallOptions& call) const {
  return StartAsync(&Client::CheckHealth, *this, call);
}

Future<Checkpointed> Client::CheckpointAsync(const CallOptions& call) const {
  return StartAsync(&Client::Checkpoint, *this, call);
}

}  // namespace tdserve
