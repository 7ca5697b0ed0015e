#include "server/monitoring/metrics.h"

#include <absl/strings/str_replace.h>
#include <absl/time/clock.h>
#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "core/base/text.h"
#include "core/device/staging.h"
#include "proto/rpc/methods.h"
#include "server/monitoring/monitor.h"

namespace tdserve {
namespace {

// What is read from the server at each scrape.
class Gauges final : public prometheus::Collectable {
 public:
  explicit Gauges(const Monitor& monitor) : monitor_(monitor) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const v1::GetStatusResponse report = monitor_.Report();
    prometheus::Registry registry;
    const auto set = [&](const std::string& name, const std::string& help, auto value,
                         const prometheus::Labels& labels = {}) {
      prometheus::BuildGauge()
          .Name("tdserve_" + name)
          .Help(help)
          .Register(registry)
          .Add(labels)
          .Set(static_cast<double>(value));
    };
    const auto set_memory = [&](const std::string& pool, int64_t used, int64_t most) {
      set("memory_used_bytes", "Memory in use, by device or for metadata.", used, {{"pool", pool}});
      set("memory_max_bytes", "The memory budget, by device or for metadata.", most,
          {{"pool", pool}});
    };
    for (const auto& memory : report.memory())
      set_memory(memory.device(), memory.used_bytes(), memory.max_bytes());
    set_memory("metadata", report.metadata_bytes(), report.max_metadata_bytes());
    if (report.memory_size() > 1) {
      set("memory_reserved_bytes", "Device memory that is in use or kept for reuse.",
          report.reserved_bytes(), {{"pool", report.memory(0).device()}});
    }
    set("names", "Stored names.", report.name_count());
    set("results", "Live results.", report.result_count());
    set("waiters", "Calls that are waiting for rows, a version or room.", report.waiter_count());
    set("uploads", "Uploads under way.", report.upload_count());
    set("downloads", "Streamed replies under way.", report.download_count());
    set("pinned_buffers", "Pinned staging buffers in use.", PinnedBuffersInUse());
    if (report.has_checkpoint_age_ms()) {
      set("checkpoint_age_seconds", "Time since the moment that the data folder reflects.",
          static_cast<double>(report.checkpoint_age_ms()) / 1000);
      set("checkpoint_failing", "1 if the last checkpoint failed.",
          report.checkpoint_error().empty() ? 0 : 1);
    }
    const auto count = [&](const std::string& name, const std::string& help, int64_t value,
                           const prometheus::Labels& labels = {}) {
      prometheus::BuildCounter()
          .Name("tdserve_" + name)
          .Help(help)
          .Register(registry)
          .Add(labels)
          .Increment(static_cast<double>(value));
    };
    if (const std::optional<WriteLog::State> log = monitor_.LogState()) {
      set("log_bytes", "The size of the write-ahead log.", log->bytes);
      set("log_failing", "1 if the write-ahead log refuses writes.", log->refusal.ok() ? 0 : 1);
      count("log_writes_total", "Writes that have been logged.", log->write_count);
      count("log_syncs_total", "Syncs of the write-ahead log.", log->sync_count);
    }
    for (const auto& [queue, counts] : monitor_.CountQueues()) {
      const prometheus::Labels of_queue = {{"queue", Escape(queue)}};
      set("queue_rows", "Rows in a queue.", counts.rows, of_queue);
      set("queue_waiting_appends", "Writes that wait for room in a queue.", counts.waiting_appends,
          of_queue);
      if (const auto& most = counts.settings.max_rows)
        set("queue_max_rows", "A queue's bound.", *most, of_queue);
      for (const ConsumerCounts& own : counts.consumers) {
        prometheus::Labels labels = of_queue;
        labels["consumer"] = Escape(own.name);
        set("queue_waiting_takers", "A consumer's takes that are waiting.", own.waiting_takers,
            labels);
        for (const auto& [state, rows] :
             {std::pair("pending", own.pending), {"leased", own.leased}, {"failed", own.failed}}) {
          labels["state"] = state;
          set("queue_consumer_rows", "Rows that a consumer has not acknowledged, by state.", rows,
              labels);
        }
      }
    }
    for (const auto& [name, counts] : monitor_.CountReplays()) {
      const prometheus::Labels labels = {{"replay", Escape(name)}};
      set("replay_rows", "Rows in a replay buffer.", counts.rows, labels);
      count("replay_inserted_rows_total", "Rows appended since it was made or cleared.",
            counts.inserted, labels);
      count("replay_sampled_rows_total", "Rows drawn since it was made or cleared.", counts.sampled,
            labels);
      set("replay_waiting_appends", "Appends that wait for samples.", counts.waiting_appends,
          labels);
      set("replay_waiting_samples", "Samples that wait for appends.", counts.waiting_samples,
          labels);
    }
    return registry.Collect();
  }

 private:
  const Monitor& monitor_;
};

}  // namespace

void Metrics::Method::CountReceived(size_t bytes) const {
  received_->Increment(static_cast<double>(bytes));
}
void Metrics::Method::CountSent(size_t bytes) const {
  sent_->Increment(static_cast<double>(bytes));
}

void Metrics::Method::CountCall(absl::StatusCode code, absl::Duration elapsed) const {
  calls_->Increment();
  seconds_->Observe(absl::ToDoubleSeconds(elapsed));
  if (code == absl::StatusCode::kOk) return;
  errors_->Add({{"method", name_}, {"code", absl::StatusCodeToString(code)}}).Increment();
  failures_->at(static_cast<size_t>(code))->Increment();
  ++error_count_;
}

Metrics::Metrics(const Monitor& monitor)
    : registry_(std::make_shared<prometheus::Registry>()),
      gauges_(std::make_shared<Gauges>(monitor)) {
  const auto counters = [&](const std::string& name, const std::string& help) {
    return &prometheus::BuildCounter().Name(name).Help(help).Register(*registry_);
  };
  auto* calls = counters("tdserve_calls_total", "Calls that have ended.");
  auto* errors = counters("tdserve_errors_total", "Calls that have failed, by gRPC status code.");
  // Prometheus sees no increase in a series' first sample, so these exist before they count.
  auto* failures = counters("tdserve_failures_total", "Failed calls of all methods, by code.");
  for (size_t code = 1; code < failures_.size(); ++code) {
    failures_.at(code) =
        &failures->Add({{"code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
  }
  prometheus::BuildGauge()
      .Name("tdserve_start_time_seconds")
      .Help("When the server started, in seconds since 1970.")
      .Register(*registry_)
      .Add({})
      .Set(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  auto* received = counters("tdserve_received_bytes_total", "The size of the requests' messages.");
  auto* sent = counters("tdserve_sent_bytes_total", "The size of the replies' messages.");
  auto& seconds = prometheus::BuildHistogram()
                      .Name("tdserve_call_duration_seconds")
                      .Help("Time from a call's arrival to its last message.")
                      .Register(*registry_);
  const prometheus::Histogram::BucketBoundaries buckets = {1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03,
                                                           0.1,  0.3,  1,    3,    10,   30};

  for (const google::protobuf::MethodDescriptor* described : AllMethods()) {
    Method& method = methods_[described->input_type()];
    method.name_ = described->name();
    const prometheus::Labels labels = {{"method", method.name_}};
    method.calls_ = &calls->Add(labels);
    method.errors_ = errors;
    method.failures_ = &failures_;
    method.seconds_ = &seconds.Add(labels, buckets);
    method.received_ = &received->Add(labels);
    method.sent_ = &sent->Add(labels);
  }
}

Metrics::~Metrics() = default;

v1::GetActivityResponse Metrics::Report() const {
  v1::GetActivityResponse report;
  report.set_uptime_us(
      absl::ToInt64Microseconds(absl::FromChrono(std::chrono::steady_clock::now() - started_)));
  for (const google::protobuf::MethodDescriptor* described : AllMethods()) {
    const Method& method = MethodOf(*described->input_type());
    if (method.calls_->Value() == 0 && method.received_->Value() == 0) continue;
    v1::GetActivityResponse::Method& totals = *report.add_methods();
    totals.set_name(method.name_);
    totals.set_call_count(static_cast<int64_t>(method.calls_->Value()));
    totals.set_error_count(method.error_count_);
    totals.set_received_bytes(static_cast<int64_t>(method.received_->Value()));
    totals.set_sent_bytes(static_cast<int64_t>(method.sent_->Value()));
    totals.set_total_us(
        absl::ToInt64Microseconds(absl::Seconds(method.seconds_->Collect().histogram.sample_sum)));
  }
  slow_calls_.AddTo(report);
  return report;
}

absl::StatusOr<int> Metrics::Listen(const std::string& address) {
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(
        absl::StrReplaceAll(address, {{"localhost:", "127.0.0.1:"}}));
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", Escape(address),
                     ": it is in use, or not an address of this machine"));
  }
  exposer_->RegisterCollectable(registry_);
  exposer_->RegisterCollectable(gauges_);
  return exposer_->GetListeningPorts().at(0);
}

}  // namespace tdserve
